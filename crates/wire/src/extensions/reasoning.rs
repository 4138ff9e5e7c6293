//! The many ways in which a chat completion asks for reasoning.

use aloft_types::ApiError;
use serde_json::Value;

use crate::field::Field;
use crate::settings;

#[derive(Default)]
pub struct Reasoning {
    /// `None` leaves it to the model.
    pub thinking: Option<bool>,
    pub effort: Option<String>,
}

impl Reasoning {
    /// Reads OpenAI's `reasoning_effort`, SGLang's `reasoning` and LiteLLM's `thinking`. A switch outranks a level.
    pub fn of_chat(body: Field<'_>) -> Result<Self, ApiError> {
        let (reasoning, thinking) = (body.get("reasoning"), body.get("thinking"));
        let level = body.optional("reasoning_effort", Self::of_level)?;
        let level = level.or(reasoning.optional("effort", Self::of_level)?).unwrap_or_default();
        let by_reasoning = reasoning.optional("enabled", |_| reasoning.flag("enabled"))?;
        let kind = thinking.optional("type", |kind| kind.one_of(&["enabled", "disabled", "adaptive"]))?;
        let by_thinking = kind.filter(|&kind| kind != "adaptive").map(|kind| kind == "enabled");
        Ok(Self { thinking: by_thinking.or(by_reasoning).or(level.thinking), ..level })
    }

    fn of_level(level: Field<'_>) -> Result<Self, ApiError> {
        Ok(Self { thinking: Some(settings::effort(level)?), effort: Some(level.string()?) })
    }
}

/// The field that decides whether a chat completion reasons, unless that is `reasoning_effort`.
pub fn key_in(body: &Value) -> Option<&'static str> {
    if body["chat_template_kwargs"]["enable_thinking"].is_boolean() {
        return Some("chat_template_kwargs.enable_thinking");
    }
    ["thinking", "reasoning"].into_iter().find(|&key| body[key].is_object())
}
