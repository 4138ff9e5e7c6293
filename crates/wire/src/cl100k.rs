//! Inputs that a client has already tokenized for OpenAI's embedding models, as LangChain does.

use aloft_types::ApiError;
use serde_json::Value;
use tiktoken_rs::cl100k_base_singleton;

use crate::field::Field;

const MODELS: [&str; 3] = ["text-embedding-ada-002", "text-embedding-3-small", "text-embedding-3-large"];
/// An id can stand for 128 spaces. Within these two, the text fits the memory that was counted for the ids.
const MAX_MEAN_TOKEN_BYTES: usize = 32;
const SPARE_BYTES: usize = 64 << 10;

/// Whether a model of this name reads the cl100k vocabulary.
pub fn is_openai_embedder(name: &str) -> bool {
    MODELS.contains(&name)
}

pub fn has_ids(input: &Value) -> bool {
    input[0].is_number() || input[0].is_array()
}

/// `input` is a list of ids, or a list of such lists. The first call takes a while, since it loads the vocabulary.
pub fn decode(input: Field<'_>) -> Result<Vec<String>, ApiError> {
    let ids = |list: Field<'_>| list.list(|id| id.integer(0..=u32::MAX));
    let inputs = if input.value[0].is_array() { input.list(ids)? } else { vec![ids(input)?] };
    let mut room = inputs.iter().map(Vec::len).sum::<usize>() * MAX_MEAN_TOKEN_BYTES + SPARE_BYTES;
    let mut texts = Vec::new();
    for ids in inputs {
        let unknown = |error: tiktoken_rs::DecodeKeyError| {
            input.invalid(format!("has the token id {}, which is not in the cl100k vocabulary", error.token))
        };
        let bytes = cl100k_base_singleton().decode_bytes(&ids).map_err(unknown)?;
        room = room.checked_sub(bytes.len()).ok_or_else(|| {
            input.invalid(format!("decodes to more than {MAX_MEAN_TOKEN_BYTES} bytes for each token; send text"))
        })?;
        // LangChain splits a long text between tokens, which may be inside a character.
        texts.push(String::from_utf8_lossy(&bytes).into_owned());
    }
    Ok(texts)
}
