//! The text of a call to a custom tool. A model writes it as a JSON string, in the one argument of a function.

use serde_json::{Value, json};

const KEY: &str = "input";

pub fn parameters() -> Value {
    json!({ "type": "object", "properties": { KEY: { "type": "string" } }, "required": [KEY], "additionalProperties": false })
}

pub fn to_arguments(input: &str) -> String {
    json!({ KEY: input }).to_string()
}

/// Arguments of another shape are passed on, so that the tool can say what is wrong with them.
pub fn from_arguments(arguments: &str) -> String {
    Decoder::default().finish(arguments)
}

/// Decodes the text while the arguments grow.
#[derive(Default)]
pub struct Decoder {
    /// The bytes of the arguments that have been read. `None` until the string opens.
    position: Option<usize>,
}

impl Decoder {
    /// The text that is new since the last call. An escape that is not yet whole waits for the next.
    pub fn advance(&mut self, arguments: &str) -> String {
        let mut text = String::new();
        let Some(position) = self.position.or_else(|| string_start(arguments)) else { return text };
        let mut rest = &arguments[position..];
        loop {
            let plain;
            (plain, rest) = rest.split_at(rest.find(['\\', '"']).unwrap_or(rest.len()));
            text += plain;
            let Some(escape) = leading_escape(rest) else { break };
            text += &serde_json::from_str::<String>(&format!("\"{escape}\"")).unwrap_or_else(|_| escape.into());
            rest = &rest[escape.len()..];
        }
        self.position = Some(arguments.len() - rest.len());
        text
    }

    /// The rest of the text, once the arguments have ended.
    pub fn finish(mut self, arguments: &str) -> String {
        let text = self.advance(arguments);
        if self.position.is_some() {
            return text;
        }
        let parsed: Value = serde_json::from_str(arguments).unwrap_or_default();
        parsed[KEY].as_str().unwrap_or(arguments).into()
    }
}

fn string_start(arguments: &str) -> Option<usize> {
    let head = ["{", "\"", KEY, "\"", ":", "\""];
    let rest = head.into_iter().try_fold(arguments, |rest, token| rest.trim_start().strip_prefix(token))?;
    Some(arguments.len() - rest.len())
}

/// The two escapes of a surrogate pair count as one. An ill-formed escape is its backslash and one character.
fn leading_escape(text: &str) -> Option<&str> {
    let kind = text.strip_prefix('\\')?.chars().next()?;
    let short = &text[..1 + kind.len_utf8()];
    if kind != 'u' {
        return Some(short);
    }
    let is_pair = matches!(text.as_bytes()[2..], [b'd' | b'D', b'8' | b'9' | b'a' | b'b' | b'A' | b'B', ..]);
    let shape = if is_pair { r"\u0000\u0000" } else { r"\u0000" };
    let fits = |(byte, wanted): (u8, u8)| if wanted == b'0' { byte.is_ascii_hexdigit() } else { byte == wanted };
    if text.bytes().zip(shape.bytes()).all(fits) { text.get(..shape.len()) } else { Some(short) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_text_is_the_same_wherever_the_arguments_are_cut() {
        for (arguments, input) in [
            (r#"{"input": "a\n\"b\" \\ é\u00e9\ud83d\ude00"}"#, "a\n\"b\" \\ éé😀"),
            ("{ \"input\" :\n\"raw\nline\", \"other\": \"x\"}", "raw\nline"),
            (r#"{"input": "\d \uzz \é \ud83d!"}"#, r"\d \uzz \é \ud83d!"),
            (r#"{"input": "cut short\u00"#, "cut short"),
            (r#"{"other": 1, "input": "late"}"#, "late"),
            (r#"{"patch": "x"}"#, r#"{"patch": "x"}"#),
            ("[1]", "[1]"),
        ] {
            assert_eq!(from_arguments(arguments), input);
            let mut decoder = Decoder::default();
            let streamed: String =
                arguments.char_indices().map(|(end, _)| decoder.advance(&arguments[..end])).collect();
            assert_eq!(streamed + &decoder.finish(arguments), input);
        }
    }
}
