//! A model's own chat template, rendered as transformers renders it.

use std::collections::BTreeMap;

use aloft_types::{ApiError, Conversation, Message, Role};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, Error, ErrorKind};
use serde_json::Value;

use crate::tojson::tojson;
use crate::variables::{Shape, variables};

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
        match template.try_render(&variables(&greeting, Shape::default())) {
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
        add_python_tests(&mut environment);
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

/// Jinja2's tests of a value's kind are Python's, and minijinja's differ.
fn add_python_tests(environment: &mut Environment<'_>) {
    use minijinja::value::{Value, ValueKind};

    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map)
            || (value.kind() == ValueKind::Iterable && value.len().is_some())
    });
    environment.add_test("number", |value: &Value| matches!(value.kind(), ValueKind::Number | ValueKind::Bool));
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
