use aloft_types::{ApiError, Conversation, Input, Message, Request, Role, ToolCall};
use serde_json::Value;

use super::history::{missing, referred_id};
use super::reply::Reply;
use crate::content::{self, Images};
use crate::field::Field;
use crate::openai::NO_SETTING;
use crate::settings::{self, MAX_TOKENS, MAX_TOP_LOGPROBS};
use crate::{Envelope, Render, tools};

const LOGPROBS: &str = "message.output_text.logprobs";

pub fn translate(envelope: &Envelope, images: Images) -> Result<(Request, Box<dyn Render>), ApiError> {
    let body = Field::root(&envelope.body);
    check(body)?;
    let format = |text: Field<'_>| text.object().and(text.optional("format", |format| settings::format(format, false)));
    let included = body.optional("include", |names| names.list(|name| name.string()))?.unwrap_or_default();
    let alternatives = body.optional("top_logprobs", |count| count.integer(0..=MAX_TOP_LOGPROBS))?.unwrap_or(0);
    let request = Request {
        max_tokens: body.optional("max_output_tokens", |cap| cap.integer(1..=MAX_TOKENS))?,
        cap_yields: true,
        format: body.optional("text", format)?.flatten().unwrap_or_default(),
        logprobs: (alternatives > 0 || included.iter().any(|name| name == LOGPROBS)).then_some(alternatives),
        ..settings::request(body, Input::Chat(conversation(body, &envelope.earlier, images)?))?
    };
    Ok((request, Box::new(Reply::new(&envelope.body))))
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
        Value::String(text) => Ok(vec![Message::new(Role::User, text)]),
        Value::Array(_) => input.list(|own| item(own, images)),
        _ => Err(input.expected("a string or a list of items")),
    })?;
    if earlier.is_empty() && own.as_ref().is_none_or(Vec::is_empty) {
        return Err(body.get("input").expected("a string or a list of items"));
    }
    let mut messages = Vec::from_iter(instructions.map(|text| Message::new(Role::System, text)));
    for message in earlier.into_iter().chain(own.into_iter().flatten()) {
        join(&mut messages, message);
    }

    let effort = |reasoning: Field<'_>| reasoning.object().and(reasoning.optional("effort", settings::effort));
    let thinking = body.optional("reasoning", effort)?.flatten();
    Ok(Conversation { tools: tools::openai(body, false)?, thinking, ..messages.into() })
}

/// An assistant's reasoning, text and calls are items of their own here, and one turn to a model.
fn join(messages: &mut Vec<Message>, message: Message) {
    let is_same_turn =
        |last: &&mut Message| last.role == message.role && matches!(last.role, Role::System | Role::Assistant);
    match messages.last_mut().filter(is_same_turn) {
        Some(last) => last.merge(message),
        None => messages.push(message),
    }
}

fn item(item: Field<'_>, images: Images) -> Result<Message, ApiError> {
    item.object()?;
    if referred_id(item.value).is_some() {
        return Err(missing(item.get("id")));
    }
    let (string, assistant) = (|key| item.get(key).string(), || Message::new(Role::Assistant, ""));
    Ok(match item.optional("type", |kind| kind.string())?.as_deref() {
        Some("message") | None => {
            let role = match item.get("role").one_of(&["user", "assistant", "system", "developer"])? {
                "user" => Role::User,
                "assistant" => Role::Assistant,
                _ => Role::System,
            };
            content::message(role, item.get("content"), images)?
        }
        Some("function_call") => {
            let call = ToolCall { id: string("call_id")?, name: string("name")?, arguments: string("arguments")? };
            Message { tool_calls: vec![call], ..assistant() }
        }
        Some("function_call_output") => Message {
            tool_call_id: Some(string("call_id")?),
            ..content::message(Role::Tool, item.get("output"), images)?
        },
        Some("reasoning") => Message {
            reasoning: item.optional("content", |content| content.text())?,
            signatures: string("encrypted_content").into_iter().collect(),
            ..assistant()
        },
        Some(_) => {
            return Err(item
                .get("type")
                .unsupported("aloft reads messages, reasoning, function calls and their outputs"));
        }
    })
}
