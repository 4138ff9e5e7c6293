use aloft_types::{ApiError, Conversation, Message, Role, ToolCall};
use serde_json::Value;

use crate::content::{self, Images};
use crate::extensions::Reasoning;
use crate::field::Field;
use crate::tools;

pub fn conversation(body: Field<'_>) -> Result<Conversation, ApiError> {
    let messages = body.get("messages").list(message)?;
    if messages.is_empty() {
        return Err(body.get("messages").invalid("must hold at least one message"));
    }
    let Reasoning { thinking, effort } = Reasoning::of_chat(body)?;
    Ok(Conversation { tools: tools::openai(body)?, thinking, reasoning_effort: effort, ..messages.into() })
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
        Role::Tool => content::tool_result(message.get("content"), Images::Refused)?.content,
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
