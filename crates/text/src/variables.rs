//! A conversation in the shape that templates expect.

use aloft_types::{Conversation, Message, Tool, ToolCall};
use serde_json::{Value, json};

/// Where templates differ in what they expect of a message.
#[derive(Debug, Clone, Copy, Default)]
pub struct Shape {
    /// A call's arguments are JSON text, and not an object.
    pub has_text_arguments: bool,
    /// Reasoning is also under `thinking`.
    pub has_thinking: bool,
}

pub fn variables(conversation: &Conversation, shape: Shape) -> Value {
    let Conversation { messages, tools, thinking, reasoning_effort, template_arguments, .. } = conversation;
    let mut variables = json!({
        "messages": messages.iter().map(|own| message(own, shape)).collect::<Value>(),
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
fn message(message: &Message, shape: Shape) -> Value {
    let Message { role, content, name, tool_call_id, reasoning, tool_calls, .. } = message;
    let mut fields = json!({ "role": role, "content": content });
    for (key, value) in [("name", name), ("tool_call_id", tool_call_id), ("reasoning_content", reasoning)] {
        if let Some(value) = value {
            fields[key] = json!(value);
        }
    }
    // gpt-oss's template refuses a call that has both.
    if shape.has_thinking && reasoning.is_some() && (content.is_empty() || tool_calls.is_empty()) {
        fields["thinking"] = json!(reasoning);
    }
    if !tool_calls.is_empty() {
        fields["tool_calls"] = tool_calls.iter().map(|call| tool_call(call, shape)).collect();
    }
    fields
}

/// Arguments that do not parse stay as the text that they are.
fn tool_call(ToolCall { id, name, arguments }: &ToolCall, shape: Shape) -> Value {
    let text = if arguments.trim().is_empty() { "{}" } else { arguments };
    let parsed = if shape.has_text_arguments { None } else { serde_json::from_str(text).ok() };
    let arguments: Value = parsed.unwrap_or_else(|| text.into());
    json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } })
}
