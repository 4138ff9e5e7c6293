use aloft_types::{ApiError, Conversation, Message, Role, ToolCall};
use serde_json::Value;

use crate::field::Field;

pub fn conversation(body: Field<'_>) -> Result<Conversation, ApiError> {
    let messages = body.get("messages").list(message)?;
    if messages.is_empty() {
        return Err(body.get("messages").invalid("must hold at least one message"));
    }
    let tools = body.optional("tools", |tools| tools.list(|tool| tool.object().cloned().map(Value::Object)))?;
    Ok(Conversation { messages, tools: tools.unwrap_or_default() })
}

fn message(message: Field<'_>) -> Result<Message, ApiError> {
    message.object()?;
    let role = match message.value["role"].as_str() {
        Some("system" | "developer") => Role::System,
        Some("user") => Role::User,
        Some("assistant") => Role::Assistant,
        Some("tool" | "function") => Role::Tool,
        _ => return Err(message.get("role").expected("one of system, developer, user, assistant and tool")),
    };
    let content = match role {
        Role::Assistant => {
            message.optional("content", content)?.or(message.optional("refusal", content)?).unwrap_or_default()
        }
        _ => content(message.get("content"))?,
    };
    let mut tool_calls = message.optional("tool_calls", |calls| calls.list(tool_call))?.unwrap_or_default();
    tool_calls.extend(message.optional("function_call", |function| function_call(String::new(), function))?);
    Ok(Message {
        role,
        content,
        tool_calls,
        name: message.optional("name", |name| name.string())?,
        tool_call_id: message.optional("tool_call_id", |id| id.string())?,
    })
}

/// Parts are joined by newlines, as vLLM joins them.
fn content(content: Field<'_>) -> Result<String, ApiError> {
    let part = |part: Field<'_>| match part.object()?.get("type").and_then(Value::as_str) {
        Some(kind @ ("text" | "refusal")) => part.get(kind).string(),
        Some(_) => Err(part.unsupported("this model reads text parts only, not images, audio or files")),
        None => Err(part.get("type").expected("\"text\"")),
    };
    match content.value {
        Value::String(text) => Ok(text.clone()),
        Value::Array(_) => Ok(content.list(part)?.join("\n")),
        _ => Err(content.expected("a string or a list of text parts")),
    }
}

fn tool_call(call: Field<'_>) -> Result<ToolCall, ApiError> {
    call.object()?;
    function_call(call.optional("id", |id| id.string())?.unwrap_or_default(), call.get("function"))
}

fn function_call(id: String, function: Field<'_>) -> Result<ToolCall, ApiError> {
    function.object()?;
    // Some clients send the arguments already parsed.
    let arguments = function.optional("arguments", |arguments| match arguments.value {
        Value::Object(_) => Ok(arguments.value.to_string()),
        _ => arguments.string(),
    })?;
    Ok(ToolCall { id, name: function.get("name").string()?, arguments: arguments.unwrap_or_default() })
}
