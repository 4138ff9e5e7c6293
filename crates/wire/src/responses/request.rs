use aloft_types::{ApiError, Conversation, Input, Message, Request, Role, ToolCall};
use serde_json::Value;

use super::custom_input;
use super::history::{missing, referred_id};
use super::reply::Reply;
use super::toolset::{self, Toolset};
use crate::content::{self, Images};
use crate::field::Field;
use crate::settings::{self, MAX_TOKENS, MAX_TOP_LOGPROBS, NO_SETTING};
use crate::{Envelope, Render, turns};

const LOGPROBS: &str = "message.output_text.logprobs";

pub fn translate(envelope: &Envelope, images: Images) -> Result<(Request, Box<dyn Render>), ApiError> {
    let body = Field::root(&envelope.body);
    check(body)?;
    let format = |text: Field<'_>| text.object().and(text.optional("format", |format| settings::format(format, false)));
    let included = body.optional("include", |names| names.list(|name| name.string()))?.unwrap_or_default();
    let alternatives = body.optional("top_logprobs", |count| count.integer(0..=MAX_TOP_LOGPROBS))?.unwrap_or(0);
    let conversation = conversation(body, &envelope.earlier, images)?;
    let (toolset, tools) = Toolset::read(body, &envelope.earlier)?;
    let request = Request {
        max_tokens: body.optional("max_output_tokens", |cap| cap.integer(1..=MAX_TOKENS))?,
        cap_yields: true,
        format: body.optional("text", format)?.flatten().unwrap_or_default(),
        logprobs: (alternatives > 0 || included.iter().any(|name| name == LOGPROBS)).then_some(alternatives),
        ..settings::request(body, Input::Chat(Conversation { tools, ..conversation }))?
    };
    Ok((request, Box::new(Reply::new(&envelope.body, toolset))))
}

fn check(body: Field<'_>) -> Result<(), ApiError> {
    for (key, reason) in [
        ("background", "use /v1/batches"),
        ("conversation", "use `previous_response_id`"),
        ("prompt", "aloft stores no prompt templates"),
        ("context_management", "aloft never compacts a conversation"),
        ("moderation", NO_SETTING),
    ] {
        body.refuse(key, reason)?;
    }
    if body.value["text"]["verbosity"].as_str().is_some_and(|verbosity| verbosity != "medium") {
        return Err(body.get("text").get("verbosity").unsupported(NO_SETTING));
    }
    body.optional("truncation", |truncation| truncation.one_of(&["auto", "disabled"]))?;
    body.flag("store").map(drop)
}

fn conversation(body: Field<'_>, earlier: &[Value], images: Images) -> Result<Conversation, ApiError> {
    let previous = body.optional("previous_response_id", |id| id.string())?;
    if previous.is_some() && earlier.is_empty() {
        return Err(missing(body.get("previous_response_id")));
    }
    let instructions = body.optional("instructions", |text| text.string())?.filter(|text| !text.is_empty());
    let earlier = earlier.iter().map(|stored| item(Field::root(stored), images)).collect::<Result<Vec<_>, _>>()?;
    let own = body.optional("input", |input| match input.value {
        Value::String(text) => Ok(vec![Some(Message::new(Role::User, text))]),
        Value::Array(_) => input.list(|own| item(own, images)),
        _ => Err(input.expected("a string or a list of items")),
    })?;
    if earlier.is_empty() && own.as_ref().is_none_or(Vec::is_empty) {
        return Err(body.get("input").expected("a string or a list of items"));
    }
    let system = instructions.map(|text| Message::new(Role::System, text));
    let messages = turns::arrange([vec![system], earlier, own.unwrap_or_default()].into_iter().flatten().flatten());

    let effort = |reasoning: Field<'_>| reasoning.object().and(reasoning.optional("effort", settings::effort));
    let thinking = body.optional("reasoning", effort)?.flatten();
    let reasoning_effort = body.value["reasoning"]["effort"].as_str().map(str::to_owned);
    Ok(Conversation { thinking, reasoning_effort, ..messages.into() })
}

/// An assistant's reasoning, text and calls are each an item. `None` for an item that tells the model nothing.
fn item(item: Field<'_>, images: Images) -> Result<Option<Message>, ApiError> {
    item.object()?;
    if referred_id(item.value).is_some() {
        return Err(missing(item.get("id")));
    }
    let (string, assistant) = (|key| item.get(key).string(), || Message::new(Role::Assistant, ""));
    let call = |name, arguments| {
        string("call_id").map(|id| Message { tool_calls: vec![ToolCall { id, name, arguments }], ..assistant() })
    };
    Ok(Some(match item.optional("type", |kind| kind.string())?.as_deref() {
        Some("message") | None => {
            let role = match item.get("role").one_of(&["user", "assistant", "system", "developer"])? {
                "user" => Role::User,
                "assistant" => Role::Assistant,
                _ => Role::System,
            };
            content::message(role, item.get("content"), images)?
        }
        Some("reasoning") => {
            // The AI SDK sends back only the summary.
            let key = if item.get("content").is_blank() { "summary" } else { "content" };
            Message {
                reasoning: item.optional(key, |parts| parts.text())?.filter(|text| !text.is_empty()),
                signatures: string("encrypted_content").into_iter().collect(),
                ..assistant()
            }
        }
        Some("function_call") => call(toolset::called(item)?, string("arguments")?)?,
        Some("custom_tool_call") => call(toolset::called(item)?, custom_input::to_arguments(&string("input")?))?,
        Some("function_call_output" | "custom_tool_call_output") => {
            Message { tool_call_id: Some(string("call_id")?), ..content::tool_result(item.get("output"), images)? }
        }
        _ if toolset::is_hosted(item.value) => return Ok(None),
        Some("tool_search_call") => call(toolset::SEARCH.into(), item.value["arguments"].to_string())?,
        Some("tool_search_output") => {
            Message::tool_result(string("call_id")?, content::available_tools(&toolset::names(item.get("tools"))?))
        }
        Some("additional_tools") => return Ok(None),
        Some(_) => {
            return Err(item.get("type").unsupported("aloft reads messages, reasoning, tool calls and their outputs"));
        }
    }))
}
