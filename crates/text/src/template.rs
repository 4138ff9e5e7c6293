//! A model's own chat template, rendered as transformers renders it.

use std::collections::BTreeMap;

use aloft_types::{ApiError, Conversation, Message, Role, Tool, ToolCall};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, Error, ErrorKind};
use serde_json::{Value, json};

use crate::tojson::tojson;

const NAME: &str = "chat_template";
/// Instructions for one rendering: ample for any conversation, and an end to a runaway loop.
const FUEL: u64 = 20_000_000;

pub struct ChatTemplate {
    environment: Environment<'static>,
}

/// What a template says when it calls `raise_exception`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Raised(String);

impl ChatTemplate {
    /// Fails on a template that does not parse, or that breaks on the simplest conversation.
    pub fn compile(source: &str, special_tokens: BTreeMap<String, String>) -> Result<Self, String> {
        let template = Self::parse(source, special_tokens)?;
        let greeting = Conversation::from(vec![Message::new(Role::User, "Hello")]);
        match template.try_render(&variables(&greeting)) {
            Err(error) if raised(&error).is_none() => Err(broken(error)),
            _ => Ok(template),
        }
    }

    pub(crate) fn parse(source: &str, special_tokens: BTreeMap<String, String>) -> Result<Self, String> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(broken)?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.set_fuel(Some(FUEL));
        environment.add_filter("tojson", tojson);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        for (name, token) in special_tokens {
            environment.add_global(name, token);
        }
        // Jinja reads every line ending as a newline.
        let source = without_generation_tags(&source.replace("\r\n", "\n"));
        environment.add_template_owned(NAME, source).map_err(broken)?;
        Ok(Self { environment })
    }

    pub fn render(&self, variables: &Value) -> Result<String, ApiError> {
        self.try_render(variables).map_err(|error| {
            let reason = raised(&error).map_or_else(|| error.to_string(), Raised::to_string);
            ApiError::invalid("messages", format!("the model's chat template refused these messages: {reason}"))
        })
    }

    fn try_render(&self, variables: &Value) -> Result<String, Error> {
        self.environment.get_template(NAME)?.render(Serde(variables))
    }
}

fn broken(error: Error) -> String {
    format!("the chat template is broken: {error}")
}

/// A conversation in the shape that templates expect.
pub(crate) fn variables(conversation: &Conversation) -> Value {
    let Conversation { messages, tools, thinking, reasoning_effort, template_arguments, .. } = conversation;
    let mut variables = json!({
        "messages": messages.iter().map(message).collect::<Value>(),
        "tools": (!tools.offered.is_empty()).then(|| tools.offered.iter().map(Tool::definition).collect::<Value>()),
        "documents": null,
        "add_generation_prompt": true,
    });
    if let Some(thinking) = *thinking {
        variables["enable_thinking"] = thinking.into();
    }
    if let Some(effort) = reasoning_effort {
        variables["reasoning_effort"] = effort.as_str().into();
    }
    for (name, value) in template_arguments {
        variables[name] = value.clone();
    }
    variables
}

/// Templates test whether a key is there, so empty ones are left out.
fn message(message: &Message) -> Value {
    let mut fields = json!({ "role": message.role, "content": message.content });
    let Message { name, tool_call_id, reasoning, .. } = message;
    for (key, value) in [("name", name), ("tool_call_id", tool_call_id), ("reasoning_content", reasoning)] {
        if let Some(value) = value {
            fields[key] = json!(value);
        }
    }
    if !message.tool_calls.is_empty() {
        fields["tool_calls"] = message.tool_calls.iter().map(tool_call).collect();
    }
    fields
}

/// Templates take arguments as an object. Any that do not parse stay as the text that they are.
fn tool_call(ToolCall { id, name, arguments }: &ToolCall) -> Value {
    let unparsed = || if arguments.trim().is_empty() { json!({}) } else { json!(arguments) };
    let arguments: Value = serde_json::from_str(arguments).unwrap_or_else(|_| unparsed());
    json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } })
}

/// `{% generation %}` marks the assistant's text for training. It becomes a block that does nothing,
/// so the white space around it is trimmed just the same.
fn without_generation_tags(source: &str) -> String {
    let mut pieces = source.split("{%");
    let mut result = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let tag = piece.split("%}").next().unwrap_or_default();
        result += "{%";
        result += &match tag.trim_matches(|letter: char| letter.is_whitespace() || "+-".contains(letter)) {
            "generation" => piece.replacen("generation", "if true", 1),
            "endgeneration" => piece.replacen("endgeneration", "endif", 1),
            _ => piece.to_owned(),
        };
    }
    result
}

fn raise_exception(message: String) -> Result<String, Error> {
    Err(Error::new(ErrorKind::InvalidOperation, message.clone()).with_source(Raised(message)))
}

fn raised(error: &Error) -> Option<&Raised> {
    let first: &dyn std::error::Error = error;
    std::iter::successors(Some(first), |&error| error.source()).find_map(|error| error.downcast_ref())
}

fn strftime_now(format: &str) -> Result<String, Error> {
    jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now())
        .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
}
