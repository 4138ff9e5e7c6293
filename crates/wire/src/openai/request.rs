use aloft_types::{ApiError, Input, Prompt, Request, TokenId};
use serde_json::Value;

use super::reply::Reply;
use super::{messages, unsupported};
use crate::field::Field;
use crate::settings::{self, MAX_TOKENS, MAX_TOP_LOGPROBS};
use crate::{Endpoint, Envelope, Render};

const MAX_CHOICES: usize = 128;
const DEFAULT_COMPLETION_TOKENS: usize = 16;

pub fn translate(envelope: &Envelope) -> Result<(Request, Box<dyn Render>), ApiError> {
    let body = Field::root(&envelope.body);
    let request = if envelope.endpoint == Endpoint::Chat { chat(body) } else { completion(body) }?;
    unsupported::check(envelope.endpoint, body, request.choices)?;
    let reply = Reply::new(envelope, &request);
    Ok((request, Box::new(reply)))
}

fn chat(body: Field<'_>) -> Result<Request, ApiError> {
    let shared = shared(body, Input::Chat(messages::conversation(body)?))?;
    let cap = |key| body.optional(key, |cap| cap.integer(1..=MAX_TOKENS));
    let alternatives = body.optional("top_logprobs", |count| count.integer(0..=MAX_TOP_LOGPROBS))?.unwrap_or(0);
    let logprobs = body.flag("logprobs")?.then_some(alternatives);
    if logprobs.is_none() && alternatives > 0 {
        return Err(body.get("top_logprobs").invalid("needs `logprobs` to be true"));
    }
    Ok(Request { max_tokens: cap("max_completion_tokens")?.or(cap("max_tokens")?), logprobs, ..shared })
}

fn completion(body: Field<'_>) -> Result<Request, ApiError> {
    let shared = shared(body, Input::Prompts(prompts(body.get("prompt"))?))?;
    let cap = |key| body.optional(key, |cap| cap.integer(0..=MAX_TOKENS));
    Ok(Request {
        max_tokens: cap("max_tokens")?.or(cap("max_completion_tokens")?).or(Some(DEFAULT_COMPLETION_TOKENS)),
        logprobs: match body.value["logprobs"] {
            Value::Bool(wanted) => wanted.then_some(0),
            _ => body.optional("logprobs", |count| count.integer(0..=MAX_TOP_LOGPROBS))?,
        },
        echo: body.flag("echo")?,
        ..shared
    })
}

/// The fields that mean the same on both endpoints.
fn shared(body: Field<'_>, input: Input) -> Result<Request, ApiError> {
    Ok(Request {
        choices: body.optional("n", |n| n.integer(1..=MAX_CHOICES))?.unwrap_or(1),
        format: body.optional("response_format", |format| settings::format(format, true))?.unwrap_or_default(),
        stop: body.optional("stop", settings::stops)?.unwrap_or_default(),
        ..settings::request(body, input)?
    })
}

fn prompts(field: Field<'_>) -> Result<Vec<Prompt>, ApiError> {
    let prompt = |prompt: Field<'_>| match prompt.value {
        Value::Array(_) => prompt.list(|id| id.integer(0..=TokenId::MAX)).map(Prompt::Tokens),
        _ => prompt.string().map(Prompt::Text),
    };
    match (field.value, &field.value[0]) {
        (Value::String(_), _) | (_, Value::Number(_)) => Ok(vec![prompt(field)?]),
        (_, Value::String(_) | Value::Array(_)) => field.list(prompt),
        _ => Err(field.expected("a string, a list of token ids, or a list of either")),
    }
}
