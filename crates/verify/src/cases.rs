//! A file of prompts: JSON lines, a JSON list, CSV with a header, or plain text with a prompt on each line.

use aloft_types::{Message, Role};
use serde_json::{Map, Value};

const MAX_CASES: usize = 10_000;
const PROMPT_KEYS: [&str; 4] = ["prompt", "question", "input", "query"];
const EXPECTED_KEYS: [&str; 5] = ["expected", "answer", "expected_answer", "documents", "document"];

#[derive(Debug, Clone, PartialEq)]
pub struct Case {
    /// Such as "line 3".
    pub place: String,
    /// A bare prompt is one message from the user.
    pub messages: Vec<Message>,
    /// Any one of these will do. To a reranker they are documents.
    pub expected: Vec<String>,
}

/// For when the user has none.
pub fn sample_cases() -> Vec<Case> {
    parse_cases(include_bytes!("sample.jsonl"), "jsonl").expect("the sample is valid")
}

/// `extension` is that of the file's name. An error completes a sentence that starts with that name.
pub fn parse_cases(bytes: &[u8], extension: &str) -> Result<Vec<Case>, String> {
    let text = decode(bytes)?.replace("\r\n", "\n").replace('\r', "\n");
    let text = unfenced(&text);
    let lines = || (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty());
    let cases: Vec<Case> = match (&*extension.to_lowercase(), text.trim_start().chars().next()) {
        ("csv" | "tsv", _) => table(text)?,
        ("json" | "jsonl" | "ndjson", _) | (_, Some('{')) => json(text)?,
        _ => lines().map(|(number, line)| case(format!("line {number}"), &line.into())).collect::<Result<_, _>>()?,
    };
    match cases.len() {
        1..=MAX_CASES => Ok(cases),
        count => Err(format!("has {count} prompts, and must have from 1 to {MAX_CASES}")),
    }
}

fn decode(bytes: &[u8]) -> Result<String, String> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&rest.as_chunks().0.iter().map(|&pair| unit(pair)).collect::<Vec<_>>())
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => Ok(utf16(rest, u16::from_le_bytes)),
        [0xfe, 0xff, rest @ ..] => Ok(utf16(rest, u16::from_be_bytes)),
        _ if bytes.contains(&0) => Err("is not text; save it as UTF-8".into()),
        _ => str::from_utf8(bytes).map(|text| text.trim_start_matches('\u{feff}').into()).map_err(|error| {
            format!(
                "is not UTF-8 on line {}; save it as UTF-8",
                bytes[..error.valid_up_to()].split(|&byte| byte == b'\n').count()
            )
        }),
    }
}

/// Less the Markdown fence that comes with a copy from a chat or a page. Its lines keep their numbers.
fn unfenced(text: &str) -> &str {
    let inside = text.trim_end().strip_prefix("```").and_then(|rest| rest[rest.find('\n')?..].strip_suffix("```"));
    inside.unwrap_or(text)
}

fn json(text: &str) -> Result<Vec<Case>, String> {
    let (mut values, mut cases) = (serde_json::Deserializer::from_str(text).into_iter::<Value>(), Vec::new());
    let (mut line, mut counted) = (1, 0);
    while let Some(value) = values.next() {
        line += text[std::mem::replace(&mut counted, values.byte_offset())..counted].matches('\n').count();
        match value.map_err(|error| format!("is not valid JSON: {error}"))? {
            Value::Array(items) => cases.extend(
                (1..)
                    .zip(&items)
                    .map(|(number, item)| case(format!("item {number}"), item))
                    .collect::<Result<Vec<_>, _>>()?,
            ),
            value => cases.push(case(format!("line {line}"), &value)?),
        }
    }
    Ok(cases)
}

/// The header is the first row that names a column of prompts, whichever of the usual separators it has.
fn table(text: &str) -> Result<Vec<Case>, String> {
    let names_prompts = |cell: &str| PROMPT_KEYS.contains(&&*cell.trim().trim_matches('"').to_lowercase());
    let header = text.split_inclusive('\n').enumerate().find_map(|(skipped, line)| {
        let separators =
            [',', ';', '\t', '|'].into_iter().filter(|&separator| line.split(separator).any(names_prompts));
        Some((skipped, separators.min_by_key(|&separator| !line.contains(separator))?))
    });
    let (skipped, separator) = header.ok_or("has no header with a `prompt` column")?;
    let rest: String = text.split_inclusive('\n').skip(skipped).collect();
    let mut reader = csv::ReaderBuilder::new()
        .delimiter(separator as u8)
        .flexible(true)
        .trim(csv::Trim::All)
        .from_reader(rest.as_bytes());
    let (names, mut cases) = (reader.headers().map_err(|error| error.to_string())?.clone(), Vec::new());
    for row in reader.records() {
        let row = row.map_err(|error| format!("is not valid CSV: {error}"))?;
        let place = format!("line {}", skipped as u64 + row.position().map_or(0, csv::Position::line));
        if row.iter().skip(names.len()).any(|cell| !cell.is_empty()) {
            return Err(format!(
                "has more cells on {place} than its header has; quote text that holds a `{separator}`"
            ));
        } else if row.iter().any(|cell| !cell.is_empty()) && row != names {
            cases.push(case(place, &names.iter().zip(&row).collect())?);
        }
    }
    Ok(cases)
}

fn case(place: String, value: &Value) -> Result<Case, String> {
    let fields = plain_keys(value);
    let first = |keys: &[&str]| keys.iter().find_map(|key| fields.get(*key)).unwrap_or(&Value::Null);
    let messages = match (first(&["messages"]), value.as_str().or(first(&PROMPT_KEYS).as_str())) {
        (Value::Array(messages), _) => {
            messages.iter().map(message).collect::<Option<Vec<_>>>().filter(|messages| !messages.is_empty())
        }
        (_, prompt) => {
            prompt.filter(|prompt| !prompt.trim().is_empty()).map(|prompt| vec![Message::new(Role::User, prompt)])
        }
    };
    let mut messages = messages
        .ok_or(format!("has no `prompt` text on {place}, and no `messages` with a `role` and `content` each"))?;
    // A file for fine-tuning ends each conversation with the answer that is wanted.
    let last_answer = messages.pop_if(|last| last.role == Role::Assistant).map(|last| last.content.trim().to_owned());
    if messages.is_empty() {
        return Err(format!("has an answer on {place}, and no message before it"));
    }
    let answers = first(&EXPECTED_KEYS).as_array().map_or(std::slice::from_ref(first(&EXPECTED_KEYS)), Vec::as_slice);
    let spelt = answers
        .iter()
        .filter(|answer| !answer.is_null())
        .map(|answer| answer.as_str().map_or(answer.to_string(), |text| text.trim().into()));
    Ok(Case { place, messages, expected: spelt.chain(last_answer).filter(|answer| !answer.is_empty()).collect() })
}

fn message(value: &Value) -> Option<Message> {
    let fields = plain_keys(value);
    let role = match &*fields.get("role")?.as_str()?.trim().to_lowercase() {
        "system" | "developer" => Role::System,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        _ => return None,
    };
    Some(Message::new(role, fields.get("content")?.as_str()?))
}

fn plain_keys(value: &Value) -> Map<String, Value> {
    value.as_object().into_iter().flatten().map(|(key, value)| (key.trim().to_lowercase(), value.clone())).collect()
}

/// What a reranker is given: each prompt with each of its expected texts, or else with the next prompt.
pub fn pairs(cases: &[Case]) -> impl Iterator<Item = (&Case, String)> {
    cases.iter().enumerate().flat_map(|(index, case)| match &case.expected[..] {
        [] => vec![(case, cases[(index + 1) % cases.len()].text())],
        documents => documents.iter().map(|document| (case, document.clone())).collect(),
    })
}

impl Case {
    pub fn of_prompt(prompt: &str) -> Self {
        Self { place: String::new(), messages: vec![Message::new(Role::User, prompt)], expected: Vec::new() }
    }

    /// For a model that does not chat.
    pub fn text(&self) -> String {
        self.messages.iter().map(|message| &*message.content).collect::<Vec<_>>().join("\n")
    }

    /// Whether `answer` has an expected text in it, as whole words, in any letter case. `None` if none is expected.
    pub fn is_met_by(&self, answer: &str) -> Option<bool> {
        let words = |text: &str| {
            text.to_lowercase()
                .split(|letter: char| !letter.is_alphanumeric())
                .filter(|word| !word.is_empty())
                .map(String::from)
                .collect::<Vec<_>>()
        };
        let holds = |expected: &String| match words(expected) {
            // Symbols alone, or a script that puts no spaces between its words.
            wanted
                if wanted.is_empty()
                    || expected.chars().any(|letter| letter >= '\u{e00}' && letter.is_alphabetic()) =>
            {
                answer.contains(expected)
            }
            wanted => words(answer).windows(wanted.len()).any(|run| run == wanted),
        };
        (!self.expected.is_empty()).then(|| self.expected.iter().any(holds))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str, extension: &str) -> Result<Vec<(String, Vec<String>)>, String> {
        Ok(parse_cases(text.as_bytes(), extension)?
            .into_iter()
            .map(|case| (case.messages[0].content.clone(), case.expected))
            .collect())
    }

    #[test]
    fn every_form_gives_the_same_cases() {
        let expected = vec![("a, é".to_owned(), vec!["4".to_owned()]), ("b".to_owned(), vec![])];
        for (text, extension) in [
            ("{\"prompt\": \"a, é\", \"expected\": 4}\n{\"prompt\": \"b\"}", "jsonl"),
            (
                "\u{feff}\r\n{\"Prompt\": \"a, é\", \"ANSWER\": [\"4\"]}\r\n\r\n{\"messages\": [{\"Role\": \"User\", \"content\": \"b\"}]}\r\n",
                "txt",
            ),
            ("[{\"question\": \"a, é\",\n\"expected\": \"4\"}, \"b\"]", "JSON"),
            (
                r#"{"messages": [{"role": "user", "content": "a, é"}, {"role": "assistant", "content": "4"}]} "b""#,
                "jsonl",
            ),
            ("id,prompt,expected\n1,\"a, é\",4\n,,\n2,b", "csv"),
            ("My prompts\r\r Expected ; PROMPT\r4;a, é\r;b\r", "csv"),
            ("```csv\nprompt,expected\n\"a, é\",4\nb\n```\n", "csv"),
            ("prompt\texpected\na, é\t4\nb\t\n", "tsv"),
        ] {
            assert_eq!(read(text, extension), Ok(expected.clone()), "{text}");
        }
        let utf16: Vec<u8> = "\u{feff}é\r\n\r\n b ".encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(parse_cases(&utf16, "txt"), parse_cases("é\n\nb".as_bytes(), ""));
    }

    #[test]
    fn a_fault_is_named_with_its_line() {
        for (text, extension, complaint) in [
            ("{\"prompt\": \"a\"}\n\n{\"text\": \"b\"}", "jsonl", "no `prompt` text on line 3"),
            ("{\"prompt\": \"a\"}\n{prompt}", "jsonl", "at line 2"),
            ("prompt,expected\na, b,c", "csv", "more cells on line 2"),
            ("a,b", "csv", "no header with a `prompt` column"),
            ("\n \n", "txt", "has 0 prompts"),
        ] {
            assert!(read(text, extension).unwrap_err().contains(complaint), "{:?}", read(text, extension));
        }
        assert_eq!(parse_cases(b"a\ncaf\xe9", "txt"), Err("is not UTF-8 on line 2; save it as UTF-8".into()));
    }

    #[test]
    fn an_expected_answer_is_found_as_whole_words() {
        let is_met = |expected: &str, answer| {
            Case { expected: vec![expected.into()], ..sample_cases().remove(0) }.is_met_by(answer).unwrap()
        };
        assert!(is_met("new york", "It is New York.") && is_met("東京", "首都は東京です") && is_met("+", "a+b"));
        assert!(!is_met("4", "It is 42") && !is_met("no", "I know"));
    }
}
