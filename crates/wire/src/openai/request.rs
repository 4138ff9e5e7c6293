use aloft_types::{ApiError, Input, Prompt, Request, TokenId};
use serde_json::Value;

use super::messages;
use super::reply::Reply;
use crate::field::Field;
use crate::settings::{self, MAX_TOKENS, MAX_TOP_LOGPROBS};
use crate::{Endpoint, Envelope, Render};

const MAX_CHOICES: usize = 128;
const DEFAULT_COMPLETION_TOKENS: usize = 16;

pub fn translate(envelope: &Envelope) -> Result<(Request, Box<dyn Render>), ApiError> {
    let body = Field::root(&envelope.body);
    let request = if envelope.endpoint == Endpoint::Chat { chat(body) } else { completion(body) }?;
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
    let max_tokens = cap("max_completion_tokens")?.or(cap("max_tokens")?).or(llama_cap(body, 1)?.flatten());
    Ok(Request { max_tokens, logprobs, ..shared })
}

fn completion(body: Field<'_>) -> Result<Request, ApiError> {
    let shared = shared(body, Input::Prompts(prompts(body.get("prompt"))?))?;
    let cap = |key| body.optional(key, |cap| cap.integer(0..=MAX_TOKENS));
    let otherwise = llama_cap(body, 0)?.unwrap_or(Some(DEFAULT_COMPLETION_TOKENS));
    let suffix = body.optional("suffix", |suffix| suffix.string())?.filter(|suffix| !suffix.is_empty());
    if suffix.is_some() {
        body.refuse("echo", "the prompt for a `suffix` is not the text that was sent")?;
    }
    Ok(Request {
        max_tokens: cap("max_tokens")?.or(cap("max_completion_tokens")?).or(otherwise),
        suffix,
        adds_special_tokens: body.flag_or("add_special_tokens", true)?,
        logprobs: match body.value["logprobs"] {
            Value::Bool(wanted) => wanted.then_some(0),
            _ => body.optional("logprobs", |count| count.integer(0..=MAX_TOP_LOGPROBS))?,
        },
        echo: body.flag("echo")?,
        ..shared
    })
}

/// llama-server's `n_predict`, which is -1 for no cap.
fn llama_cap(body: Field<'_>, least: usize) -> Result<Option<Option<usize>>, ApiError> {
    body.optional(
        "n_predict",
        |cap| if *cap.value == -1 { Ok(None) } else { cap.integer(least..=MAX_TOKENS).map(Some) },
    )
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
