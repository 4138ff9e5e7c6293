//! Finding out what a chat template knows of tools, by trying it.

use aloft_types::{
    Choice, Conversation, Delta, Format, Message, Named, OutputFormat, Part, ReasoningState, Role, Tool, ToolCall,
    ToolFormat, Tools,
};
use serde_json::{Value, json};

use crate::parser::Parser;
use crate::template::ChatTemplate;
use crate::variables::{Shape, variables};

const SIGN: &str = "sign_9f3a";
const QUESTION: &str = "question_9f3a";
/// Mistral's templates take no other length.
const CALL_ID: &str = "000000000";

/// For a template that writes no call that the parser can read: the first form whose texts are all in its source.
const MENTIONS: [(ToolFormat, &[&str]); 11] = [
    (ToolFormat::Mistral, &["[TOOL_CALLS]"]),
    (ToolFormat::QwenXml, &["<tool_call>", "<function="]),
    (ToolFormat::Glm, &["<tool_call>", "<arg_key>"]),
    (ToolFormat::Hermes, &["<tool_call>"]),
    (ToolFormat::Llama3, &["<|start_header_id|>", "ipython"]),
    (ToolFormat::Harmony, &["<|channel|>", "<|message|>"]),
    (ToolFormat::DeepSeekV3, &["<｜tool▁calls▁begin｜>", "```json"]),
    (ToolFormat::DeepSeekV31, &["<｜tool▁calls▁begin｜>"]),
    (ToolFormat::Phi4Mini, &["<|/tool|>"]),
    (ToolFormat::Granite3, &["<|tool_call|>"]),
    (ToolFormat::Lfm2, &["List of tools: "]),
];

/// What a template puts into the prompt.
pub struct TemplateSupport {
    pub system: bool,
    pub tools: Option<ToolsIn>,
    pub calls: bool,
    pub results: bool,
    pub shape: Shape,
    /// `None` if it has no form of call, or one that aloft does not know.
    pub tool_format: Option<ToolFormat>,
}

/// Where a template looks for the tools.
#[derive(Clone, Copy, PartialEq)]
pub enum ToolsIn {
    Variable,
    /// As JSON text, under the message's key `tools`.
    SystemMessage,
}

impl TemplateSupport {
    pub fn of(template: &ChatTemplate, source: &str) -> Self {
        let with_sign = |variables: &Value| template.render(variables).ok().filter(|text| text.contains(SIGN));
        let plain = |messages: &[Message], tool| variables(&offering(tool, messages), Shape::default());
        let round_trip = |argument, result, shape| with_sign(&variables(&round_trip(argument, result), shape));

        let shapes = [false, true].map(|has_text_arguments| Shape { has_text_arguments, ..Shape::default() });
        let written = shapes.into_iter().find_map(|shape| Some((round_trip(SIGN, "", shape)?, shape)));
        let (written, shape) = written.unzip();
        let shape = shape.unwrap_or_default();

        let mut in_system = plain(&[Message::new(Role::System, ""), question()], "f");
        in_system["messages"][0]["tools"] = SIGN.into();
        let places = [(ToolsIn::Variable, plain(&[question()], SIGN)), (ToolsIn::SystemMessage, in_system)];

        let prompt = template.render(&plain(&[question()], "f")).unwrap_or_default();
        let tool_format = match written {
            Some(ref text) => format_that_reads(text, &prompt).or(mentioned(source).filter(|_| has_json_sign(text))),
            None => mentioned(source),
        };
        Self {
            system: with_sign(&plain(&[Message::new(Role::System, SIGN), question()], "f")).is_some(),
            tools: places.into_iter().find_map(|(place, variables)| with_sign(&variables).map(|_| place)),
            calls: written.is_some(),
            results: round_trip("", SIGN, shape).is_some(),
            shape,
            tool_format,
        }
    }
}

fn question() -> Message {
    Message::new(Role::User, QUESTION)
}

/// The tool is strict, so that the parser takes no call that lacks its form's opener.
fn offering(name: &str, messages: &[Message]) -> Conversation {
    let parameters = json!({ "type": "object", "properties": { "a": { "type": "string", "description": "A." } } });
    let tool = Tool { name: name.into(), description: "A tool.".into(), parameters, strict: true };
    Conversation { tools: Tools { offered: vec![tool], ..Tools::default() }, ..messages.to_vec().into() }
}

fn round_trip(argument: &str, result: &str) -> Conversation {
    let call = ToolCall { id: CALL_ID.into(), name: "f".into(), arguments: json!({ "a": argument }).to_string() };
    let asking = Message { tool_calls: vec![call], ..Message::new(Role::Assistant, "") };
    offering("f", &[question(), asking, Message::tool_result(CALL_ID.into(), result.into())])
}

/// The form in which the parser finds the call that a template has written after `prompt`.
fn format_that_reads(text: &str, prompt: &str) -> Option<ToolFormat> {
    let answer = text.strip_prefix(prompt).or_else(|| Some(text.split_once(QUESTION)?.1))?;
    let tools = offering("f", &[]).tools;
    let is_the_call = |Delta { part, text, .. }: &Delta| {
        matches!(part, Part::Arguments(call) if call.name == "f")
            && serde_json::from_str::<Value>(text).is_ok_and(|arguments| arguments == json!({ "a": SIGN }))
    };
    ToolFormat::ALL.iter().copied().find(|&format| {
        let parser = Parser::new(&tools, &Format::Text, OutputFormat::new(format, ReasoningState::Possible));
        let mut choice = Choice::default();
        for delta in parser.into_iter().flat_map(|mut parser| parser.push(Delta::new(Part::Text, answer))) {
            choice.add(delta);
        }
        choice.blocks.iter().any(is_the_call)
    })
}

fn mentioned(source: &str) -> Option<ToolFormat> {
    MENTIONS.iter().find(|(_, texts)| texts.iter().all(|text| source.contains(text))).map(|&(format, _)| format)
}

/// A template that writes arguments in an unknown notation has an unknown form, whichever marks it shares with another.
fn has_json_sign(text: &str) -> bool {
    text.replace(['\\', ' '], "").contains(&format!(r#""a":"{SIGN}""#))
}
