//! Text to tokens.
//!
//! A message that spells out `<|im_end|>` must not end its turn. So before the template runs, each
//! such spelling is *defused* by a mark after its first character. The tokenizer then finds only the
//! template's own special tokens, and the marks are dropped before the rest is tokenized.

use std::collections::HashSet;

use aho_corasick::AhoCorasick;
use aloft_types::model::SECOND_SEGMENT;
use aloft_types::{ApiError, Cut, ErrorKind, TokenId};
use serde_json::Value;
use tokenizers::{Encoding, Model, OffsetType, PostProcessor, PreTokenizer, Result, TruncationDirection};

/// Marks come from this private-use plane.
const MARKS: std::ops::RangeInclusive<char> = '\u{100000}'..='\u{10fffd}';

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    special_spellings: AhoCorasick,
}

impl Tokenizer {
    pub fn parse(json: &str) -> Result<Self> {
        // It panics on some damaged files, such as one with a merge that is longer than every token.
        let parsed = std::panic::catch_unwind(|| tokenizers::Tokenizer::from_bytes(json));
        let mut inner = parsed.map_err(|_| "it is damaged")??;
        // Stored settings would silently cut or pad prompts.
        inner.with_truncation(None)?.with_padding(None);
        let added = inner.get_added_tokens_decoder();
        let special = added.values().filter(|token| token.special).map(|token| &token.content);
        Ok(Self { special_spellings: AhoCorasick::new(special)?, inner })
    }

    pub fn inner(&self) -> &tokenizers::Tokenizer {
        &self.inner
    }

    pub fn encode_prompt(&self, text: &str) -> Result<Vec<TokenId>> {
        let encoding = self.inner.encode_fast(text, true)?;
        // A prompt that spells out its own BOS does not get a second.
        let doubled = matches!(
            (encoding.get_special_tokens_mask(), encoding.get_ids()),
            ([1, 0, ..], [added, own, ..]) if added == own
        );
        Ok(encoding.get_ids()[usize::from(doubled)..].to_vec())
    }

    /// With no special tokens.
    pub fn encode_plain(&self, text: &str) -> Result<Encoding> {
        self.inner.encode_fast(text, false)
    }

    pub fn count_plain(&self, text: &str) -> Result<usize> {
        Ok(self.encode_plain(text)?.len())
    }

    /// Adds an encoder's special tokens. Where the two are too long, the longer loses its end.
    pub fn join(&self, first: Encoding, second: Option<Encoding>, cut: Cut) -> Result<Vec<TokenId>> {
        let second = second.map(|document| shortened(document, cut.document));
        let added = self.inner.get_post_processor().map_or(0, |processor| processor.added_tokens(second.is_some()));
        let room = cut.input.saturating_sub(added);
        let first_room = room.saturating_sub(second.as_ref().map_or(0, Encoding::len)).max(room / 2).min(first.len());
        let second = second.map(|second| shortened(second, room - first_room));
        let whole = self.inner.post_process(shortened(first, first_room), second, true)?;
        let marked = |(id, segment): (&TokenId, &u32)| if *segment == 0 { *id } else { id | SECOND_SEGMENT };
        Ok(whole.get_ids().iter().zip(whole.get_type_ids()).map(marked).collect())
    }

    /// Marks every special token's spelling within `value`, and returns the mark.
    pub fn defuse(&self, value: &mut Value) -> Result<char> {
        let mut taken = HashSet::new();
        edit_strings(value, &mut |text| taken.extend(text.chars().filter(|letter| MARKS.contains(letter))));
        let mark = MARKS.rev().find(|mark| !taken.contains(mark)).ok_or("it holds every private-use character")?;
        edit_strings(value, &mut |text| {
            let starts: HashSet<usize> =
                self.special_spellings.find_overlapping_iter(text.as_str()).map(|found| found.start()).collect();
            if !starts.is_empty() {
                let marked =
                    text.char_indices().flat_map(|(at, letter)| [Some(letter), starts.contains(&at).then_some(mark)]);
                *text = marked.flatten().collect();
            }
        });
        Ok(mark)
    }

    /// The tokenizer's own pipeline, with the marks dropped in the middle. It adds no tokens.
    pub fn encode_defused(&self, text: &str, mark: char) -> Result<Vec<TokenId>> {
        let mut pieces = self.inner.get_added_vocabulary().extract_and_normalize(self.inner.get_normalizer(), text);
        pieces.normalize(|piece| {
            if piece.get().contains(mark) {
                piece.filter(|letter| letter != mark);
            }
            Ok(())
        })?;
        if let Some(pre_tokenizer) = self.inner.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut pieces)?;
        }
        pieces.tokenize(|piece| self.inner.get_model().tokenize(piece.get()))?;
        Ok(pieces.into_encoding(None, 0, OffsetType::None)?.get_ids().to_vec())
    }
}

pub fn shortened(mut encoding: Encoding, tokens: usize) -> Encoding {
    encoding.truncate(tokens, 0, TruncationDirection::Right);
    encoding.take_overflowing();
    encoding
}

pub fn untokenizable(error: tokenizers::Error) -> ApiError {
    ApiError::new(ErrorKind::InvalidValue, format!("the prompt cannot be tokenized: {error}"))
}

/// Visits every string in `value`, object keys included.
fn edit_strings(value: &mut Value, edit: &mut impl FnMut(&mut String)) {
    match value {
        Value::String(text) => edit(text),
        Value::Array(items) => items.iter_mut().for_each(|item| edit_strings(item, edit)),
        Value::Object(fields) => {
            for (mut key, mut field) in std::mem::take(fields) {
                edit(&mut key);
                edit_strings(&mut field, edit);
                fields.insert(key, field);
            }
        }
        _ => {}
    }
}
