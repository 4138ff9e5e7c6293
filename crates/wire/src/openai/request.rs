use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use aloft_types::{ApiError, Input, Prompt, Request, Sampling, TokenId};
use serde_json::Value;

use super::reply::Reply;
use super::{messages, unsupported};
use crate::field::{self, Field};
use crate::{Endpoint, Envelope, Render};

const MAX_CHOICES: usize = 128;
const MAX_TOKENS: usize = i32::MAX as usize;
const MAX_TOP_LOGPROBS: usize = 20;
const MAX_STOPS: usize = 16;
const MAX_STOP_BYTES: usize = 256;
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
    let seed = body.optional("seed", |seed| seed.integer(i128::from(i64::MIN)..=i128::from(u64::MAX)))?;
    Ok(Request {
        choices: body.optional("n", |n| n.integer(1..=MAX_CHOICES))?.unwrap_or(1),
        sampling: sampling(body)?,
        seed: seed.map(|seed| seed as u64),
        stop: body.optional("stop", stops)?.unwrap_or_default(),
        ignore_eos: body.flag("ignore_eos")?,
        ..Request::new(input)
    })
}

fn sampling(body: Field<'_>) -> Result<Sampling, ApiError> {
    let number = |key, range: RangeInclusive<f64>| body.optional(key, |number| number.number(range));
    // vLLM's clients turn `top_k` off with -1 or 0.
    let top_k = body.optional("top_k", |count| count.integer(-1..=i32::MAX))?;
    let default = Sampling::default();
    Ok(Sampling {
        temperature: number("temperature", 0.0..=2.0)?.unwrap_or(default.temperature),
        top_p: number("top_p", 0.0..=1.0)?.unwrap_or(default.top_p),
        top_k: top_k.filter(|&count| count > 0).map(|count| count as usize),
        min_p: number("min_p", 0.0..=1.0)?.unwrap_or(default.min_p),
        presence_penalty: number("presence_penalty", -2.0..=2.0)?.unwrap_or(default.presence_penalty),
        frequency_penalty: number("frequency_penalty", -2.0..=2.0)?.unwrap_or(default.frequency_penalty),
        repetition_penalty: number("repetition_penalty", 0.01..=10.0)?.unwrap_or(default.repetition_penalty),
        logit_bias: body.optional("logit_bias", logit_bias)?.unwrap_or_default(),
    })
}

fn logit_bias(biases: Field<'_>) -> Result<BTreeMap<TokenId, f32>, ApiError> {
    let entry = |key: &String| {
        let not_an_id = |_| biases.invalid(format!("must have token ids as keys, not {:?}", field::shortened(key)));
        Ok((key.parse().map_err(not_an_id)?, biases.get(key).number(-100.0..=100.0)?))
    };
    biases.object()?.keys().map(entry).collect()
}

fn stops(field: Field<'_>) -> Result<Vec<String>, ApiError> {
    let stop = |stop: Field<'_>| match stop.string()? {
        text if (1..=MAX_STOP_BYTES).contains(&text.len()) => Ok(text),
        _ => Err(stop.invalid(format!("must be from 1 to {MAX_STOP_BYTES} bytes long"))),
    };
    match field.value {
        Value::String(text) if text.is_empty() => Ok(Vec::new()),
        Value::String(_) => Ok(vec![stop(field)?]),
        Value::Array(items) if items.len() <= MAX_STOPS => field.list(stop),
        Value::Array(items) => Err(field.invalid(format!("may hold {MAX_STOPS} strings, not {}", items.len()))),
        _ => Err(field.expected("a string or a list of strings")),
    }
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
