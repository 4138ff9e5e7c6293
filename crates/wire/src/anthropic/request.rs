use aloft_types::{ApiError, ContentPart, Conversation, Format, Input, Message, Request, Role, ToolCall, Tools};
use serde_json::Value;

use super::reply::Reply;
use crate::content::{self, Images};
use crate::field::Field;
use crate::settings::{self, MAX_TOKENS};
use crate::tools::{self, Choice, FUNCTIONS_ONLY, NO_HOSTED_TOOLS};
use crate::{Envelope, Render, turns};

/// Claude Code begins its system prompt with this line, which changes from one request or conversation to the next.
const ATTRIBUTION: &str = "x-anthropic-billing-header:";
/// How the types of the tools that Anthropic's own servers run begin.
const HOSTED_TOOLS: [&str; 5] = ["web_search_", "web_fetch_", "code_execution_", "tool_search_tool_", "advisor_"];

enum Block {
    Content(ContentPart),
    Thinking {
        text: String,
        signature: Option<String>,
    },
    Call(ToolCall),
    Result(Message),
    /// Of no use to any model but Anthropic's own, like the calls and results of hosted tools.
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
    let system = body.optional("system", system)?.flatten();
    let own = body.get("messages").list(|message| turn(message, images))?;
    if own.is_empty() {
        return Err(body.get("messages").invalid("must hold at least one message"));
    }
    let mut messages = turns::arrange(system.into_iter().chain(own.into_iter().flatten()));
    let is_prefill = |last: &mut Message| last.role == Role::Assistant && last.tool_calls.is_empty();
    let prefill = (messages.len() > 1).then(|| messages.pop_if(is_prefill)).flatten();
    Ok(Conversation {
        messages,
        tools: offer(body)?,
        thinking: body.optional("thinking", thinking)?.unwrap_or(Some(false)),
        reasoning_effort: body.optional("output_config", effort)?.flatten(),
        prefill: prefill.map(|message| message.content).unwrap_or_default(),
        ..Conversation::default()
    })
}

fn system(system: Field<'_>) -> Result<Option<Message>, ApiError> {
    let whole = system.text()?;
    let text = match whole.strip_prefix(ATTRIBUTION) {
        Some(rest) => rest.split_once('\n').map_or("", |(_, prompt)| prompt),
        None => &whole,
    };
    Ok((!text.is_empty()).then(|| Message::new(Role::System, text)))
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
        ("redacted_thinking" | "server_tool_use" | "mcp_tool_use", _) => Block::Opaque,
        (kind, _) if kind.ends_with("_tool_result") => Block::Opaque,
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
    let content = block.optional("content", |content| content::tool_result(content, images))?;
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
        Some("custom") | None => tools::tool(tool, "input_schema").map(Some),
        Some(_) if is_hosted(tool.value) => Ok(None),
        Some(_) => Err(tool.get("type").unsupported(FUNCTIONS_ONLY)),
    };
    let hosted = || body.value["tools"].as_array().into_iter().flatten().filter(|tool| is_hosted(tool));
    let choice = body.optional("tool_choice", |choice| {
        choice.object()?;
        let kind = match choice.get("type").one_of(&["auto", "any", "tool", "none"])? {
            "auto" => Choice::Auto,
            "any" => Choice::Required,
            "tool" if hosted().any(|tool| tool["name"] == choice.value["name"]) => {
                return Err(choice.unsupported(NO_HOSTED_TOOLS));
            }
            "tool" => Choice::Named(choice.get("name").string()?),
            _ => Choice::None,
        };
        Ok((kind, choice.flag("disable_parallel_tool_use")?))
    })?;
    let (choice, single) = choice.unwrap_or_default();
    let offered = body.optional("tools", |tools| tools.list(tool))?.unwrap_or_default();
    tools::offer(body, offered.into_iter().flatten().collect(), choice, single)
}

fn is_hosted(tool: &Value) -> bool {
    tool["type"].as_str().is_some_and(|kind| HOSTED_TOOLS.iter().any(|start| kind.starts_with(start)))
}

fn thinking(thinking: Field<'_>) -> Result<Option<bool>, ApiError> {
    thinking.object()?;
    Ok(match thinking.get("type").one_of(&["enabled", "disabled", "adaptive", "between_tools"])? {
        "enabled" => Some(true),
        "disabled" => Some(false),
        _ => None,
    })
}

/// Unlike OpenAI's, it does not turn thinking on. Claude Code sends it to every model.
fn effort(config: Field<'_>) -> Result<Option<String>, ApiError> {
    config.optional("effort", |level| level.one_of(&["low", "medium", "high", "xhigh", "max"]).map(str::to_owned))
}

/// `output_format` is where the beta had it.
fn format(body: Field<'_>) -> Result<Format, ApiError> {
    let read = |format: Field<'_>| settings::format(format, false);
    let configured = body.optional("output_config", |config| config.object().and(config.optional("format", read)))?;
    Ok(configured.flatten().or(body.optional("output_format", read)?).unwrap_or_default())
}
