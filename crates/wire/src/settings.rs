//! The fields that mean the same in every format that generates text.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use aloft_types::{ApiError, Format, Input, Request, Sampling, SamplingDefaults, TokenId};
use serde_json::Value;

use crate::Envelope;
use crate::field::{self, Field};

pub const MAX_TOKENS: usize = i32::MAX as usize;
pub const MAX_TOP_LOGPROBS: usize = 20;
pub const NO_SETTING: &str = "aloft has no such setting";
/// Those that [`request`] reads.
pub const KEYS: [&str; 11] = [
    "seed",
    "ignore_eos",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "logit_bias",
    "cache_salt",
];
const MAX_SALT_BYTES: usize = 1 << 10;
const MAX_STOPS: usize = 16;
const MAX_STOP_BYTES: usize = 256;

impl Envelope {
    /// As if the client had sent a model's defaults in the fields that it left out, so they hold on every backend.
    pub fn with_sampling(&self, defaults: &SamplingDefaults) -> Cow<'_, Self> {
        let mut whole = Cow::Borrowed(self);
        let is_given = |key: &str| {
            !self.body[key].is_null() || (key == "repetition_penalty" && !self.body["repeat_penalty"].is_null())
        };
        for (key, value) in defaults.iter().filter(|(key, _)| self.endpoint.generates() && !is_given(key)) {
            whole.to_mut().body[key] = value.clone();
        }
        whole
    }
}

pub fn request(body: Field<'_>, input: Input) -> Result<Request, ApiError> {
    let seed = body.optional("seed", |seed| seed.integer(i128::from(i64::MIN)..=i128::from(u64::MAX)))?;
    Ok(Request {
        sampling: sampling(body)?,
        seed: seed.map(|seed| seed as u64),
        ignore_eos: body.flag("ignore_eos")?,
        cache_salt: body.optional("cache_salt", cache_salt)?,
        ..Request::new(input)
    })
}

pub fn cache_salt(salt: Field<'_>) -> Result<String, ApiError> {
    match salt.string()? {
        text if text.len() <= MAX_SALT_BYTES => Ok(text),
        _ => Err(salt.invalid(format!("must be at most {MAX_SALT_BYTES} bytes long"))),
    }
}

/// In chat completions the schema is one level down, under `json_schema`.
pub fn format(format: Field<'_>, is_nested: bool) -> Result<Format, ApiError> {
    format.object()?;
    let schema = |holder: Field<'_>| {
        let schema = holder.object().and(holder.get("schema").object().cloned())?;
        Ok(Format::Schema { schema: schema.into(), strict: holder.flag("strict")? })
    };
    Ok(match format.get("type").one_of(&["text", "json_object", "json_schema"])? {
        "text" => Format::Text,
        "json_object" => Format::Object,
        _ => schema(if is_nested { format.get("json_schema") } else { format })?,
    })
}

/// Whether a level of effort means that the model reasons at all.
pub fn effort(effort: Field<'_>) -> Result<bool, ApiError> {
    Ok(!matches!(effort.one_of(&["none", "minimal", "low", "medium", "high", "xhigh", "max"])?, "none" | "minimal"))
}

fn sampling(body: Field<'_>) -> Result<Sampling, ApiError> {
    let number = |key, range: RangeInclusive<f64>| body.optional(key, |number| number.number(range));
    // vLLM's clients turn `top_k` off with -1 or 0.
    let top_k = body.optional("top_k", |count| count.integer(-1..=i32::MAX))?;
    // The second is llama-server's name for it.
    let repetition_penalty = number("repetition_penalty", 0.01..=10.0)?.or(number("repeat_penalty", 0.01..=10.0)?);
    let default = Sampling::default();
    Ok(Sampling {
        temperature: number("temperature", 0.0..=2.0)?.unwrap_or(default.temperature),
        top_p: number("top_p", 0.0..=1.0)?.unwrap_or(default.top_p),
        top_k: top_k.filter(|&count| count > 0).map(|count| count as usize),
        min_p: number("min_p", 0.0..=1.0)?.unwrap_or(default.min_p),
        presence_penalty: number("presence_penalty", -2.0..=2.0)?.unwrap_or(default.presence_penalty),
        frequency_penalty: number("frequency_penalty", -2.0..=2.0)?.unwrap_or(default.frequency_penalty),
        repetition_penalty: repetition_penalty.unwrap_or(default.repetition_penalty),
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

pub fn stops(field: Field<'_>) -> Result<Vec<String>, ApiError> {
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
