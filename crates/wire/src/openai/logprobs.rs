//! The two shapes of `logprobs`. They can be large, so they are written straight from the events.

use std::borrow::Cow;

use aloft_types::TokenLogprob;
use serde::{Serialize, Serializer};

/// OpenAI's stand-in for minus infinity, which JSON lacks.
const LOWEST_LOGPROB: f32 = -9999.0;

#[derive(Serialize)]
#[serde(untagged)]
pub enum Logprobs<'a> {
    Chat {
        content: Vec<ChatToken<'a>>,
        refusal: (),
    },
    Completion {
        tokens: Vec<Cow<'a, str>>,
        token_logprobs: Vec<Option<f32>>,
        top_logprobs: Vec<Alternatives<'a>>,
        text_offset: Vec<usize>,
    },
}

#[derive(Serialize)]
pub struct ChatToken<'a> {
    token: Cow<'a, str>,
    logprob: f32,
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<ChatToken<'a>>>,
}

/// The likeliest tokens and then the chosen one, as a map from spelling to logprob.
pub struct Alternatives<'a>(&'a TokenLogprob);

impl<'a> Logprobs<'a> {
    pub fn chat(tokens: impl IntoIterator<Item = &'a TokenLogprob>) -> Self {
        Self::Chat { content: Self::entries(tokens), refusal: () }
    }

    pub fn entries(tokens: impl IntoIterator<Item = &'a TokenLogprob>) -> Vec<ChatToken<'a>> {
        let entry = |bytes: &'a [u8], logprob, top_logprobs| ChatToken {
            token: spelling(bytes),
            logprob: finite(logprob),
            bytes,
            top_logprobs,
        };
        let content = tokens.into_iter().map(|token| {
            let top = token.top.iter().map(|candidate| entry(&candidate.bytes, candidate.logprob, None));
            entry(&token.bytes, token.logprob.unwrap_or(LOWEST_LOGPROB), Some(top.collect()))
        });
        content.collect()
    }

    pub fn completion(tokens: &'a [TokenLogprob]) -> Self {
        Self::Completion {
            tokens: tokens.iter().map(|token| spelling(&token.bytes)).collect(),
            token_logprobs: tokens.iter().map(|token| token.logprob.map(finite)).collect(),
            top_logprobs: tokens.iter().map(Alternatives).collect(),
            text_offset: tokens.iter().map(|token| token.text_offset).collect(),
        }
    }
}

impl Serialize for Alternatives<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let TokenLogprob { bytes, logprob, top, .. } = self.0;
        let chosen =
            logprob.filter(|_| top.iter().all(|candidate| candidate.bytes != *bytes)).map(|logprob| (bytes, logprob));
        let entries = top.iter().map(|candidate| (&candidate.bytes, candidate.logprob)).chain(chosen);
        serializer.collect_map(entries.map(|(bytes, logprob)| (spelling(bytes), finite(logprob))))
    }
}

/// A token that is part of a character is spelt as OpenAI spells it: `bytes:\xe2\x80`.
fn spelling(bytes: &[u8]) -> Cow<'_, str> {
    let escaped = || bytes.iter().fold("bytes:".to_owned(), |text, byte| text + &format!("\\x{byte:02x}"));
    str::from_utf8(bytes).map_or_else(|_| escaped().into(), Cow::Borrowed)
}

fn finite(logprob: f32) -> f32 {
    logprob.max(LOWEST_LOGPROB)
}
