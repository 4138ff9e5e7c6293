//! The request fields that vLLM, SGLang, llama-server and LiteLLM add to OpenAI's.
//!
//! Ignoring one could give a wrong answer that looks right, so each that would change the answer is honoured or refused.

mod constraint;
mod dialect;
mod reasoning;
mod support;
mod template;

use aloft_types::{ApiError, Input, Request, TokenId};
use serde_json::Value;

pub use dialect::reword;
pub use reasoning::Reasoning;
pub use support::check;

use crate::field::Field;
use crate::settings::{self, MAX_TOKENS};
use crate::{Endpoint, Envelope};

const MAX_STOP_TOKENS: usize = 256;
/// Those that every engine takes, or can be given in its own words.
const PORTABLE_KEYS: [&str; 3] = ["chat_template_kwargs", "continue_final_message", "repeat_penalty"];

/// Adds them to a request for a model whose text aloft handles. They mean the same in every format.
pub fn apply(envelope: &Envelope, request: &mut Request) -> Result<(), ApiError> {
    let body = Field::root(&envelope.body);
    support::check(None, envelope.endpoint, body)?;
    request.format = constraint::read(body, std::mem::take(&mut request.format))?;
    request.min_tokens = body.optional("min_tokens", |count| count.integer(0..=MAX_TOKENS))?.unwrap_or(0);
    request.stop_tokens = body.optional("stop_token_ids", stop_tokens)?.unwrap_or_default();
    request.keeps_stop = body.flag("include_stop_str_in_output")? || body.flag("no_stop_trim")?;
    request.keeps_special_tokens = !body.flag_or("skip_special_tokens", true)?;
    if envelope.endpoint == Endpoint::Responses {
        request.stop = body.optional("stop", settings::stops)?.unwrap_or_default();
    }
    match &mut request.input {
        Input::Chat(conversation) => template::apply(body, conversation),
        Input::Prompts(_) | Input::Texts(_) => Ok(()),
    }
}

/// Copies those that a request has into the chat completion that aloft has written for it.
pub fn copy(envelope: &Envelope, chat: &mut Value) {
    let own = &envelope.body;
    let stop = (envelope.endpoint == Endpoint::Responses).then_some("stop");
    for key in support::keys().chain(constraint::KEYS).chain(PORTABLE_KEYS).chain(stop) {
        if !own[key].is_null() && chat[key].is_null() {
            chat[key] = own[key].clone();
        }
    }
}

impl Envelope {
    /// Past the wire, an error names a field as chat completions do. This gives it the name that the request used.
    pub fn rename(&self, error: ApiError) -> ApiError {
        let own = match error.param.as_deref() {
            Some("response_format") => constraint::keys_in(&self.body).next(),
            Some("reasoning_effort") if self.endpoint == Endpoint::Chat => reasoning::key_in(&self.body),
            _ => None,
        };
        match own {
            Some(key) => error.at(key),
            None => self.endpoint.rename(error),
        }
    }
}

fn stop_tokens(field: Field<'_>) -> Result<Vec<TokenId>, ApiError> {
    let ids = field.list(|id| id.integer(0..=TokenId::MAX))?;
    if ids.len() > MAX_STOP_TOKENS {
        return Err(field.invalid(format!("may hold {MAX_STOP_TOKENS} ids, not {}", ids.len())));
    }
    Ok(ids)
}
