//! A request's grammar: some reasoning, and then text, JSON or calls.

use std::sync::Arc;

use aloft_types::{ApiError, ErrorKind, Format, ReasoningState, Tool, ToolChoice, ToolFormat, Tools};
use serde_json::{Value, json};

use crate::constraint::check;
use crate::pattern;
use crate::schema::{self, Effort, any_object};
use crate::stack::on_deep_stack;
use crate::unenforced::{Subject, Unenforced};

/// In one answer that must be calls. A small model may not stop by itself.
const MAX_CALLS: usize = 32;
const TERMINALS: &str = r"ANY: /(?s:.*)/
SPACE: /[ \n]{1,4}/";

pub struct Rules<'a> {
    pub format: &'a Format,
    pub tools: &'a Tools,
    pub tool_format: ToolFormat,
    pub reasoning_state: ReasoningState,
    /// The first token may carry a space that is no part of the text.
    pub leading_space: bool,
}

/// Whether an answer must be held to a grammar.
pub fn is_needed(format: &Format, Tools { offered, choice, .. }: &Tools) -> bool {
    *format != Format::Text || *choice != ToolChoice::Auto || offered.iter().any(|tool| tool.strict)
}

/// `None` where the answer is free. An error names the strict schema that cannot be enforced.
pub fn write(rules: &Rules<'_>, unenforced: &mut Unenforced) -> Result<Option<Arc<str>>, ApiError> {
    if !is_needed(rules.format, rules.tools) {
        if !rules.tools.offered.is_empty() {
            unenforced.add_all_tools();
        }
        return Ok(None);
    }
    on_deep_stack(|| rules.checked(unenforced)).map(|grammar| Some(grammar.into()))
}

impl Rules<'_> {
    /// Most grammars compile whole. Only one that does not is taken apart, to find what to relax or to blame.
    fn checked(&self, unenforced: &mut Unenforced) -> Result<String, ApiError> {
        let mut problem = String::new();
        for effort in Effort::ALL {
            *unenforced = Unenforced::default();
            let grammar = self.grammar(effort, unenforced)?;
            match check(&grammar) {
                Ok(()) => return Ok(grammar),
                Err(complaint) => problem = complaint,
            }
        }
        Err(unenforceable("tools", "the schemas together", &problem))
    }

    fn grammar(&self, effort: Effort, unenforced: &mut Unenforced) -> Result<String, ApiError> {
        let mut rule = |subject, schema: &Value, strict| schema::rule(subject, schema, strict, effort, unenforced);
        let mut lines = vec![self.start(), TERMINALS.into()];
        let json = match self.format {
            _ if self.tools.choice != ToolChoice::Auto => None,
            Format::Text => None,
            Format::Object => Some(rule(Subject::Answer, &any_object(), true)),
            Format::Schema { schema, strict } => Some(rule(Subject::Answer, schema, *strict)),
            Format::Pattern(pattern) => Some(pattern::rule(pattern)),
        };
        if let Some(json) = json {
            lines.push(format!("json: {}", json?));
        }
        let is_callable = |tool: &&Tool| !matches!(&self.tools.choice, ToolChoice::Named(name) if *name != tool.name);
        let callable: Vec<&Tool> = self.tools.offered.iter().filter(is_callable).collect();
        for (index, Tool { name, parameters, strict, .. }) in callable.iter().enumerate() {
            lines.push(format!("arguments_{index}: {}", rule(Subject::Tool(name), &as_object(parameters), *strict)?));
        }
        lines.push(match (self.format, &self.tools.choice) {
            _ if callable.is_empty() => "answer: json".into(),
            (Format::Text, ToolChoice::Auto) => self.prose_or_calls(),
            (_, ToolChoice::Auto) => "answer: json | calls".into(),
            _ => "answer: calls".into(),
        });
        lines.extend((!callable.is_empty()).then(|| self.calls(&callable)));
        Ok(lines.join("\n"))
    }

    fn start(&self) -> String {
        let lead = if self.leading_space { r#"" "?"# } else { "" };
        let opener = quoted(ReasoningState::OPENER);
        let closer = quoted(ReasoningState::CLOSER);
        let reasoning_rule = format!("thought[lazy]: ANY {closer}");
        match self.reasoning_state {
            ReasoningState::Closed => format!("start: {lead} answer"),
            ReasoningState::Possible => {
                format!(
                    "start: {lead} (opener thought SPACE?)? answer\nopener[lazy]: {lead} {opener}\n{reasoning_rule}"
                )
            }
            ReasoningState::Open => format!("start: thought SPACE? answer\n{reasoning_rule}"),
        }
    }

    /// Text is free until it opens a call.
    fn prose_or_calls(&self) -> String {
        let opener = quoted(self.tool_format.opener());
        match self.tool_format {
            ToolFormat::Hermes => format!("answer: (prose opened)* ANY?\nprose[lazy]: ANY {opener}"),
            ToolFormat::Mistral => format!("answer: prose opened | ANY?\nprose[lazy]: ANY {opener}"),
            ToolFormat::Llama3 => format!(
                "answer: SPACE? call | prose opened | WORDS?\nprose[lazy]: (WORDS | /\\s*/) {opener}\nWORDS: /\\s*[^{{\\s](?s:.*)/"
            ),
        }
    }

    /// Defines `calls`, and `opened` for what follows an opener.
    fn calls(&self, callable: &[&Tool]) -> String {
        let format = self.tool_format;
        let either = |form: &dyn Fn(usize, &str) -> String| {
            callable.iter().enumerate().map(|(index, tool)| form(index, &tool.name)).collect::<Vec<_>>().join(" | ")
        };
        let call = either(&|index, name| format!(r#"{} arguments_{index} "}}""#, quoted(&format.head(name))));
        let is_single = self.tools.single || matches!(self.tools.choice, ToolChoice::Named(_));
        let more = |next: &str| if is_single { String::new() } else { format!("({next}){{0,{}}}", MAX_CALLS - 1) };
        let opener = quoted(format.opener());
        let rest = match format {
            ToolFormat::Hermes => format!(
                "calls: {opener} opened {} SPACE?\nopened: SPACE? call SPACE? {}",
                more(&format!("SPACE? {opener} opened")),
                quoted(ToolFormat::HERMES_CLOSER)
            ),
            // Its templates take one call in a turn.
            ToolFormat::Llama3 => format!("calls: {opener}? call\nopened: call"),
            ToolFormat::Mistral => format!(
                "calls: {opener} opened\nopened: SPACE? \"[\" call {} \"]\" | named {}\nnamed: {}",
                more(r#""," SPACE? call"#),
                more(&format!("{opener} named")),
                either(&|index, name| {
                    format!("{} arguments_{index}", quoted(&format!("{name}{}", ToolFormat::MISTRAL_ARGUMENTS)))
                }),
            ),
        };
        format!("call: {call}\n{rest}")
    }
}

/// Arguments are an object whether or not their schema says so, and one with no properties is empty.
fn as_object(parameters: &Value) -> Value {
    let mut schema = parameters.clone();
    schema["type"] = "object".into();
    if parameters["properties"] == json!({}) && parameters["additionalProperties"].is_null() {
        schema["additionalProperties"] = false.into();
    }
    schema
}

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

fn unenforceable(param: &str, what: &str, problem: &str) -> ApiError {
    ApiError::new(ErrorKind::Unsupported, format!("{what} cannot be enforced: {problem}")).at(param)
}
