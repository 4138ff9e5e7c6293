use aloft_types::{ApiError, ContentPart, Conversation, Format, Input, Message, Request, Role, ToolCall, Tools};
use serde_json::Value;

use super::reply::Reply;
use crate::content::{self, Images};
use crate::field::Field;
use crate::settings::{self, MAX_TOKENS};
use crate::tools::{self, Choice, FUNCTIONS_ONLY};
use crate::{Envelope, Render};

enum Block {
    Content(ContentPart),
    Thinking {
        text: String,
        signature: Option<String>,
    },
    Call(ToolCall),
    Result(Message),
    /// Of no use to any model but Anthropic's own.
    Opaque,
}

pub fn translate(envelope: &Envelope, images: Images) -> Result<(Request, Box<dyn Render>), ApiError> {
    let body = Field::root(&envelope.body);
    ["container", "mcp_servers"].into_iter().try_for_each(|key| body.refuse(key, FUNCTIONS_ONLY))?;
    let max_tokens = body.get("max_tokens").integer(1..=MAX_TOKENS)?;
    let request = Request {
        max_tokens: Some(max_tokens),
        cap_yields: true,
        format: format(body)?,
        stop: body.optional("stop_sequences", settings::stops)?.unwrap_or_default(),
        ..settings::request(body, Input::Chat(conversation(body, images)?))?
    };
    let reply = Reply::new(max_tokens, request.stop.clone());
    Ok((request, Box::new(reply)))
}

fn conversation(body: Field<'_>, images: Images) -> Result<Conversation, ApiError> {
    let system = body.optional("system", |system| system.text())?.filter(|system| !system.is_empty());
    let mut messages = Vec::from_iter(system.map(|system| Message::new(Role::System, system)));
    let turns = body.get("messages").list(|message| turn(message, images))?;
    if turns.is_empty() {
        return Err(body.get("messages").invalid("must hold at least one message"));
    }
    for message in turns.into_iter().flatten() {
        // Anthropic joins turns of one role, and many templates insist on it.
        match messages.last_mut().filter(|last| last.role == message.role && last.role != Role::Tool) {
            Some(last) => last.merge(message),
            None => messages.push(message),
        }
    }
    let is_prefill = |last: &mut Message| last.role == Role::Assistant && last.tool_calls.is_empty();
    let prefill = (messages.len() > 1).then(|| messages.pop_if(is_prefill)).flatten();
    Ok(Conversation {
        messages,
        tools: offer(body)?,
        thinking: body.optional("thinking", thinking)?.unwrap_or(Some(false)),
        prefill: prefill.map(|message| message.content).unwrap_or_default(),
    })
}

/// Each tool result in it is a message of its own, and comes first.
fn turn(turn: Field<'_>, images: Images) -> Result<Vec<Message>, ApiError> {
    turn.object()?;
    let role = match turn.get("role").one_of(&["user", "assistant", "system"])? {
        "user" => Role::User,
        "assistant" => Role::Assistant,
        _ => Role::System,
    };
    let content = turn.get("content");
    if !content.value.is_array() {
        return Ok(vec![Message::new(role, content.text()?)]);
    }
    let (mut messages, mut parts, mut tool_calls) = (Vec::new(), Vec::new(), Vec::new());
    let (mut reasoning, mut signatures) = (None::<String>, Vec::new());
    for block in content.list(|own| block(own, images))? {
        match block {
            Block::Content(part) => parts.push(part),
            Block::Thinking { text, signature } => {
                reasoning.get_or_insert_default().push_str(&text);
                signatures.extend(signature);
            }
            Block::Call(call) => tool_calls.push(call),
            Block::Result(result) => messages.push(result),
            Block::Opaque => {}
        }
    }
    if messages.is_empty() || !parts.is_empty() || !tool_calls.is_empty() {
        messages.push(Message { reasoning, signatures, tool_calls, ..Message::of_parts(role, parts) });
    }
    Ok(messages)
}

fn block(block: Field<'_>, images: Images) -> Result<Block, ApiError> {
    block.object()?;
    let string = |key| block.get(key).string();
    Ok(match (&*string("type")?, images) {
        ("text", _) => Block::Content(ContentPart::Text(string("text")?)),
        ("image", Images::Kept) => Block::Content(content::anthropic_image(block)?),
        ("thinking", _) => Block::Thinking { text: string("thinking")?, signature: string("signature").ok() },
        ("redacted_thinking", _) => Block::Opaque,
        ("tool_use", _) => {
            let arguments = block.get("input").object().map(|_| block.value["input"].to_string())?;
            Block::Call(ToolCall { id: string("id")?, name: string("name")?, arguments })
        }
        ("tool_result", _) => Block::Result(tool_result(block, images)?),
        (_, Images::Kept) => {
            return Err(block.unsupported("this route reads text, image, thinking and tool blocks, not documents"));
        }
        (_, Images::Refused) => {
            return Err(block.unsupported("this model reads text, thinking and tool blocks, not images or documents"));
        }
    })
}

fn tool_result(block: Field<'_>, images: Images) -> Result<Message, ApiError> {
    let content = block.optional("content", |content| content::message(Role::Tool, content, images))?;
    let mut result = content.unwrap_or_else(|| Message::new(Role::Tool, ""));
    if block.flag("is_error")? {
        result.content.insert_str(0, "Error: ");
        if !result.parts.is_empty() {
            result.parts.insert(0, ContentPart::Text("Error:".into()));
        }
    }
    Ok(Message { tool_call_id: Some(block.get("tool_use_id").string()?), ..result })
}

fn offer(body: Field<'_>) -> Result<Tools, ApiError> {
    let tool = |tool: Field<'_>| match tool.object()?.get("type").and_then(Value::as_str) {
        Some("custom") | None => tools::tool(tool, "input_schema"),
        Some(_) => Err(tool.get("type").unsupported(FUNCTIONS_ONLY)),
    };
    let choice = body.optional("tool_choice", |choice| {
        choice.object()?;
        let kind = match choice.get("type").one_of(&["auto", "any", "tool", "none"])? {
            "auto" => Choice::Auto,
            "any" => Choice::Required,
            "tool" => Choice::Named(choice.get("name").string()?),
            _ => Choice::None,
        };
        Ok((kind, choice.flag("disable_parallel_tool_use")?))
    })?;
    let (choice, single) = choice.unwrap_or_default();
    tools::offer(body, body.optional("tools", |tools| tools.list(tool))?.unwrap_or_default(), choice, single)
}

fn thinking(thinking: Field<'_>) -> Result<Option<bool>, ApiError> {
    thinking.object()?;
    let kind = thinking.get("type").one_of(&["enabled", "disabled", "adaptive"])?;
    Ok((kind != "adaptive").then_some(kind == "enabled"))
}

/// `output_format` is where the beta had it.
fn format(body: Field<'_>) -> Result<Format, ApiError> {
    let read = |format: Field<'_>| settings::format(format, false);
    let configured = body.optional("output_config", |config| config.object().and(config.optional("format", read)))?;
    Ok(configured.flatten().or(body.optional("output_format", read)?).unwrap_or_default())
}
