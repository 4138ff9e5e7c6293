//! What an upstream gave that Responses and Messages have no field for, and that it may want back on the next turn.
//!
//! It travels through the client, as the signature of the reasoning or at the end of a call's id. So the gateway stores
//! nothing, and a conversation outlives a restart.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// Every character of an echo is one that Anthropic allows in an id.
const MARKER: &str = "__aloft_";

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Echo {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning: Option<ReasoningField>,
    /// Other fields of the message, such as OpenRouter's `reasoning_details`.
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub message: Map<String, Value>,
    /// Other fields of a call, such as Gemini's `extra_content`. In a signature, they are the first call's.
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub call: Map<String, Value>,
}

/// Where a message has its reasoning, if not in `reasoning_content`.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReasoningField {
    Reasoning,
    /// A `thinking` part of the content that holds a string.
    Part,
    /// One that holds text parts, as Mistral's does.
    NestedPart,
}

impl Echo {
    /// `None` if there is nothing to say.
    pub fn encode(&self) -> Option<String> {
        let json = (*self != Self::default()).then(|| serde_json::to_vec(self).expect("a value's keys are strings"))?;
        Some(format!("{MARKER}{}", BASE64_URL_SAFE_NO_PAD.encode(json)))
    }

    /// Splits an id or a signature into what came before the echo, and the echo. Text with no echo is left whole.
    pub fn split(text: &str) -> (&str, Self) {
        let decode = |(before, encoded)| {
            Some((before, serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(encoded).ok()?).ok()?))
        };
        text.split_once(MARKER).and_then(decode).unwrap_or((text, Self::default()))
    }
}
