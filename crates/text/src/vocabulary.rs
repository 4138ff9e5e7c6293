//! The bytes that each token stands for.

use std::collections::HashMap;
use std::sync::Arc;

use aloft_types::TokenId;
use aloft_types::protocol::TokenBytes;
use serde_json::Value;

pub struct Vocabulary {
    tokens: Vec<Token>,
    leading_space: bool,
}

#[derive(Default)]
struct Token {
    bytes: Arc<[u8]>,
    special: bool,
    is_mark: bool,
}

impl Vocabulary {
    pub(crate) fn of(tokenizer: &tokenizers::Tokenizer) -> Result<Self, String> {
        let decoder = serde_json::to_value(tokenizer.get_decoder()).map_err(|error| error.to_string())?;
        let steps = decoder["decoders"].as_array().map_or(std::slice::from_ref(&decoder), Vec::as_slice);
        let has = |kind: &str| steps.iter().any(|step| step["type"] == kind);
        // WordPiece is only for encoders, which write no text.
        if !["ByteLevel", "ByteFallback", "Metaspace", "WordPiece"].into_iter().any(has) {
            return Err("its decoder is not byte-level, SentencePiece or WordPiece".into());
        }
        let alphabet = has("ByteLevel").then(byte_alphabet);

        let added = tokenizer.get_added_tokens_decoder();
        let count = added.keys().map(|id| id + 1).fold(tokenizer.get_vocab_size(false) as TokenId, TokenId::max);
        let token = |id| match (added.get(&id), tokenizer.id_to_token(id)) {
            (Some(added), _) => {
                Token { bytes: added.content.as_bytes().into(), special: added.special, is_mark: false }
            }
            (None, Some(piece)) => Token { bytes: piece_bytes(&piece, alphabet.as_ref()).into(), ..Token::default() },
            (None, None) => Token::default(),
        };
        let tokens: Vec<Token> = (0..count).map(token).collect();
        Ok(Self { leading_space: steps.iter().any(strips_leading_space), tokens })
    }

    pub fn size(&self) -> usize {
        self.tokens.len()
    }

    /// Empty for an id that the model has and the tokenizer lacks.
    pub fn bytes(&self, id: TokenId) -> Arc<[u8]> {
        self.tokens.get(id as usize).map(|token| Arc::clone(&token.bytes)).unwrap_or_default()
    }

    pub fn is_special(&self, id: TokenId) -> bool {
        self.tokens.get(id as usize).is_some_and(|token| token.special)
    }

    /// Notes the special tokens that are part of these texts, which are those of the model's calls and reasoning.
    pub(crate) fn set_marks(&mut self, marks: &[&str]) {
        for token in self.tokens.iter_mut().filter(|token| token.special) {
            token.is_mark = str::from_utf8(&token.bytes).is_ok_and(|text| marks.iter().any(|mark| mark.contains(text)));
        }
    }

    pub(crate) fn is_mark(&self, id: TokenId) -> bool {
        self.tokens.get(id as usize).is_some_and(|token| token.is_mark)
    }

    /// `None` if no end token is in the vocabulary, so that a grammar could never end an answer.
    pub(crate) fn token_bytes(&self, end_tokens: &[TokenId]) -> Option<TokenBytes> {
        let spelling = |id| if self.is_special(id) && !self.is_mark(id) { Arc::default() } else { self.bytes(id) };
        let count = self.tokens.len() as TokenId;
        let end_tokens: Vec<TokenId> = end_tokens.iter().copied().filter(|&id| id < count).collect();
        (!end_tokens.is_empty()).then(|| TokenBytes { tokens: (0..count).map(spelling).collect(), end_tokens })
    }

    /// Whether a text's first token carries a space that is not part of the text.
    pub fn has_leading_space(&self) -> bool {
        self.leading_space
    }
}

fn strips_leading_space(step: &Value) -> bool {
    (step["type"] == "Strip" && step["start"] != 0)
        || (step["type"] == "Metaspace" && step["prepend_scheme"] != "never")
}

fn piece_bytes(piece: &str, alphabet: Option<&HashMap<char, u8>>) -> Vec<u8> {
    if let Some(alphabet) = alphabet {
        let bytes: Option<Vec<u8>> = piece.chars().map(|letter| alphabet.get(&letter).copied()).collect();
        return bytes.unwrap_or_else(|| piece.into());
    }
    let hex = piece.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    match hex.and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
        Some(byte) => vec![byte],
        None => piece.replace('▁', " ").into(),
    }
}

/// Byte-level tokenizers write a printable byte as itself, and number the others from U+0100.
fn byte_alphabet() -> HashMap<char, u8> {
    let (printable, others): (Vec<u8>, Vec<u8>) =
        (0..=255).partition(|byte| matches!(byte, 33..=126 | 161..=172 | 174..));
    printable.into_iter().map(|byte| (char::from(byte), byte)).chain(('\u{100}'..).zip(others)).collect()
}
