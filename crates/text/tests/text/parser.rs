use std::sync::LazyLock;

use aloft_text::Parser;
use aloft_types::ToolFormat::{Hermes, Llama3, Mistral};
use aloft_types::{
    Choice, Delta, FinishReason, Format, Named, OutputFormat, Part, ReasoningState, Tool, ToolFormat, Tools,
};
use serde_json::json;

pub struct Setting {
    pub output_format: OutputFormat,
    pub answer: Format,
    pub single: bool,
}

pub fn usual(format: ToolFormat) -> Setting {
    in_state(format, ReasoningState::Possible)
}

fn in_state(format: ToolFormat, reasoning_state: ReasoningState) -> Setting {
    Setting { output_format: OutputFormat::new(format, reasoning_state), answer: Format::Text, single: false }
}

/// With any number of calls, and with a single one.
static TOOLS: LazyLock<[Tools; 2]> = LazyLock::new(|| {
    let properties = json!({
        "s": { "type": "string" },
        "n": { "type": "integer" },
        "maybe": { "anyOf": [{ "$ref": "#/properties/s" }, { "type": "null" }] },
        "list": { "type": "array" },
    });
    let parameters = json!({ "properties": properties });
    let tool = |name: &str| Tool {
        name: name.into(),
        description: String::new(),
        parameters: parameters.clone(),
        strict: false,
    };
    [false, true].map(|single| Tools { offered: vec![tool("f"), tool("g")], single, ..Tools::default() })
});

/// Each block as `kind:text`, where a call's kind is its name.
pub fn parse<'a>(setting: &Setting, pieces: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    let tools = &TOOLS[usize::from(setting.single)];
    let (mut parser, mut choice) =
        (Parser::new(tools, &setting.answer, setting.output_format).unwrap(), Choice::default());
    pieces.into_iter().flat_map(|piece| parser.push(Delta::new(Part::Text, piece))).for_each(|delta| choice.add(delta));
    parser.finish(FinishReason::Stop).0.into_iter().for_each(|delta| choice.add(delta));
    let block = |Delta { part, text, .. }: &Delta| match part {
        Part::Text => format!("text:{text}"),
        Part::Reasoning => format!("think:{text}"),
        Part::Arguments(call) => format!("{}:{text}", call.name),
    };
    choice.blocks.iter().map(block).collect()
}

pub fn letters(text: &str) -> impl Iterator<Item = &str> {
    text.split_inclusive(|_| true)
}

#[track_caller]
pub fn check(setting: &Setting, text: &str, blocks: &[&str]) {
    assert_eq!(parse(setting, [text]), blocks);
    assert_eq!(parse(setting, letters(text)), blocks);
}

#[test]
fn each_form_of_call_is_read() {
    let two = [r#"f:{"a": "}<é\""}"#, "g:{}"];
    let (f, g) = (r#"{"name": "f", "arguments": {"a": "}<é\""}}"#, r#"{"name":"g","arguments":{}}"#);
    check(&usual(Hermes), &format!("<tool_call>\n{f}\n</tool_call>\n<tool_call>{g}</tool_call>\n"), &two);
    check(
        &usual(Hermes),
        &format!("One moment.\n\n<tool_call>{g}</tool_call> Done."),
        &["text:One moment.", "g:{}", "text:Done."],
    );
    check(&usual(Hermes), r#"<tool_call>{"arguments": {"a": 1}, "name": "f"}"#, &[r#"f:{"a":1}"#]);
    check(
        &usual(Hermes),
        r#"<tool_call>{"name": "f", "arguments": "{\"a\": 1}"}<tool_call>{"name": "h"}"#,
        &[r#"f:{"a": 1}"#, "h:{}"],
    );
    check(&usual(Llama3), &format!("{f}; {g}").replace("arguments", "parameters"), &two);
    check(&usual(Llama3), r#"<|python_tag|>{"type": "function", "name": "g", "parameters": {}}"#, &["g:{}"]);
    check(&usual(Mistral), &format!("[TOOL_CALLS] [{}, \"id\": \"abc\"}}, {g}]", &f[..f.len() - 1]), &two);
    check(&usual(Mistral), r#"[TOOL_CALLS]f[ARGS]{"a": "}<é\""}[TOOL_CALLS]g[CALL_ID]abc[ARGS]{}"#, &two);
    check(&Setting { single: true, ..usual(Hermes) }, &format!("<tool_call>{g}</tool_call><tool_call>{f}"), &["g:{}"]);
}

#[test]
fn what_is_not_a_call_stays_text() {
    for (format, text) in [
        (Hermes, " Use <tool_call> tags, or <tool_"),
        (Hermes, "<tool_call>{'name': 'f'}</tool_call>"),
        (Hermes, r#"<tool_call>{"name": "f"#),
        (Llama3, r#"{"name": "Ada", "parameters": {}} is a person "#),
        (Llama3, r#"{"name": "f"}"#),
        (Llama3, "<|python_tag|>print(1)"),
        (Mistral, "[TOOL_CALLS] none today"),
    ] {
        check(&usual(format), text, &[&format!("text:{text}")]);
    }
    let json = r#"{"a": "<tool_call>{\"name\": \"f\"}"}"#;
    check(&Setting { answer: Format::Object, ..usual(Hermes) }, json, &[&format!("text:{json}")]);
    check(&usual(Hermes), r#"<tool_call>{"name": "f", "arguments": {"a": 1</tool_call>"#, &[r#"f:{"a": 1"#]);
}

#[test]
fn reasoning_is_only_at_the_start() {
    check(
        &usual(Hermes),
        "\n<think>\nA <tool_call>?\n\nNo.\n</think>\n\nHi <think>",
        &["think:A <tool_call>?\n\nNo.", "text:Hi <think>"],
    );
    check(&usual(Hermes), "<think>\n\n</think>\n\nHi", &["text:Hi"]);
    check(&usual(Hermes), "<think>Cut sho", &["think:Cut sho"]);
    check(
        &in_state(Llama3, ReasoningState::Open),
        r#"Hm</think>{"name": "g", "parameters": {}}"#,
        &["think:Hm", "g:{}"],
    );
    check(&in_state(Hermes, ReasoningState::Closed), "<think>a</think>", &["text:<think>a</think>"]);
}

#[test]
fn any_text_parses_the_same_however_it_is_cut() {
    let words = [
        "<tool_call>",
        "</tool_call>",
        "<|python_tag|>",
        "[TOOL_CALLS]",
        "[ARGS]",
        "<think>",
        "</think>",
        "{",
        "}",
        "[",
        "]",
        r#"{"name": "f""#,
        r#", "arguments": "#,
        r#""a": "#,
        "\"",
        "\\",
        "f",
        "é",
        "<",
        " ",
        "\n",
        ",",
        "{}",
    ];
    let mut random = fastrand::Rng::with_seed(5);
    for _ in 0..30_000 {
        let pieces: Vec<&str> = (0..random.usize(..14)).map(|_| words[random.usize(..words.len())]).collect();
        let (text, setting) = (pieces.concat(), usual(*random.choice(ToolFormat::ALL).unwrap()));
        let whole = parse(&setting, [&*text]);
        assert_eq!([parse(&setting, letters(&text)), parse(&setting, pieces)], [whole.clone(), whole], "{text:?}");
    }
}
