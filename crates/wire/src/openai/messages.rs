use aloft_types::{ApiError, Conversation, Message, Role, ToolCall};
use serde_json::Value;

use crate::field::Field;
use crate::{settings, tools};

pub fn conversation(body: Field<'_>) -> Result<Conversation, ApiError> {
    let messages = body.get("messages").list(message)?;
    if messages.is_empty() {
        return Err(body.get("messages").invalid("must hold at least one message"));
    }
    let by_effort = body.optional("reasoning_effort", settings::effort)?;
    let thinking = body.optional("chat_template_kwargs", template_switch)?.flatten().or(by_effort);
    Ok(Conversation { tools: tools::openai(body, true)?, thinking, ..messages.into() })
}

/// How vLLM's clients turn reasoning on and off.
fn template_switch(arguments: Field<'_>) -> Result<Option<bool>, ApiError> {
    if let Some(other) = arguments.object()?.keys().find(|key| *key != "enable_thinking") {
        return Err(arguments.get(other).unsupported("a template is given only `enable_thinking`"));
    }
    arguments.optional("enable_thinking", |_| arguments.flag("enable_thinking"))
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
    let text = |key| message.optional(key, |text| text.text());
    let content = match role {
        Role::Assistant => text("content")?.or(text("refusal")?).unwrap_or_default(),
        _ => message.get("content").text()?,
    };
    let mut tool_calls = message.optional("tool_calls", |calls| calls.list(tool_call))?.unwrap_or_default();
    tool_calls.extend(message.optional("function_call", |function| function_call(String::new(), function))?);
    Ok(Message {
        tool_calls,
        reasoning: text("reasoning_content")?.or(message.value["reasoning"].as_str().map(str::to_owned)),
        name: message.optional("name", |name| name.string())?,
        tool_call_id: message.optional("tool_call_id", |id| id.string())?,
        ..Message::new(role, content)
    })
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
