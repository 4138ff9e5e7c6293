//! A chat, and the tools that its answer may call.

use serde::Serialize;
use serde_json::{Map, Value, json};

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub tools: Tools,
    /// Whether to reason before answering. `None` leaves that to the model.
    pub thinking: Option<bool>,
    /// How much to reason, such as `low`. The chat template is given it, and may ignore it.
    pub reasoning_effort: Option<String>,
    /// The client's own variables for the chat template.
    pub template_arguments: Map<String, Value>,
    /// The start of the answer, which the model carries on from.
    pub prefill: String,
}

impl From<Vec<Message>> for Conversation {
    fn from(messages: Vec<Message>) -> Self {
        Self { messages, ..Self::default() }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Message {
    pub role: Role,
    pub content: String,
    pub reasoning: Option<String>,
    pub name: Option<String>,
    pub tool_calls: Vec<ToolCall>,
    pub tool_call_id: Option<String>,
    /// The text and the images, in order. Empty unless there is an image, so always empty for aloft's own engine.
    #[serde(skip)]
    pub parts: Vec<ContentPart>,
    /// Each [`crate::Delta::signature`] that the client sent back. aloft's own engine has no use for them.
    #[serde(skip)]
    pub signatures: Vec<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum ContentPart {
    Text(String),
    Image { url: String, detail: Option<String> },
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self {
            role,
            content: content.into(),
            reasoning: None,
            name: None,
            tool_calls: Vec::new(),
            tool_call_id: None,
            parts: Vec::new(),
            signatures: Vec::new(),
        }
    }

    /// Its texts are joined by newlines, as vLLM joins them.
    pub fn of_parts(role: Role, parts: Vec<ContentPart>) -> Self {
        let texts: Vec<&str> = parts.iter().filter_map(ContentPart::text).collect();
        let has_image = texts.len() < parts.len();
        let message = Self::new(role, texts.join("\n"));
        if has_image { Self { parts, ..message } } else { message }
    }

    pub fn tool_result(call_id: String, content: String) -> Self {
        Self { tool_call_id: Some(call_id), ..Self::new(Role::Tool, content) }
    }

    /// Adds a paragraph to its content.
    pub fn append(&mut self, text: &str) {
        if !self.content.is_empty() && !text.is_empty() {
            self.content += "\n\n";
        }
        self.content += text;
    }

    /// Makes one turn of this message and the next.
    pub fn merge(&mut self, next: Self) {
        if !self.parts.is_empty() {
            self.parts.extend(next.content_parts());
        } else if !next.parts.is_empty() {
            self.parts = [self.content_parts(), next.content_parts()].concat();
        }
        self.append(&next.content);
        self.tool_calls.extend(next.tool_calls);
        self.signatures.extend(next.signatures);
        if let Some(reasoning) = next.reasoning {
            self.reasoning.get_or_insert_default().push_str(&reasoning);
        }
    }

    fn content_parts(&self) -> Vec<ContentPart> {
        if self.parts.is_empty() && !self.content.is_empty() {
            return vec![ContentPart::Text(self.content.clone())];
        }
        self.parts.clone()
    }
}

impl ContentPart {
    fn text(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            Self::Image { .. } => None,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    System,
    User,
    Assistant,
    Tool,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// JSON text, though a model may have written it badly.
    pub arguments: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Tools {
    /// Those that may be called. No two have one name.
    pub offered: Vec<Tool>,
    pub choice: ToolChoice,
    /// An answer has at most one call.
    pub single: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub enum ToolChoice {
    #[default]
    Auto,
    Required,
    Named(String),
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Tool {
    /// One that [`Tool::is_name`] accepts.
    pub name: String,
    pub description: String,
    /// A JSON schema, which is an object.
    pub parameters: Value,
    /// Its arguments must follow the schema, whatever the choice.
    pub strict: bool,
}

impl Tool {
    pub const MAX_NAME_BYTES: usize = 128;

    /// Such a name needs no escaping in JSON, in a grammar or in any model's form of a call.
    pub fn is_name(text: &str) -> bool {
        (1..=Self::MAX_NAME_BYTES).contains(&text.len()) && text.chars().all(Self::is_name_letter)
    }

    pub fn is_name_letter(letter: char) -> bool {
        letter.is_ascii_alphanumeric() || "_-.:/".contains(letter)
    }

    /// As chat completions and templates have it.
    pub fn definition(&self) -> Value {
        let function = json!({ "name": self.name, "description": self.description, "parameters": self.parameters });
        json!({ "type": "function", "function": function })
    }
}
