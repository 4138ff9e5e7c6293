//! Tokens to text, one at a time.

use aloft_types::protocol::Score;
use aloft_types::{Candidate, Delta, TokenId, TokenLogprob};

use crate::Vocabulary;
use crate::stop::StopScanner;

/// Writes out one choice. Its deltas are whole characters, and text that may begin a stop string is held back.
pub struct Detokenizer<'a> {
    vocabulary: &'a Vocabulary,
    decoder: Decoder,
    stops: StopScanner,
    stopped: Option<usize>,
    written: SpecialTokens,
}

/// The special tokens that are written out.
#[derive(Clone, Copy)]
pub enum SpecialTokens {
    None,
    /// Those that mark calls and reasoning, which a [`Parser`](crate::Parser) or a grammar takes for text.
    Marks,
    All,
}

impl<'a> Detokenizer<'a> {
    /// An answer that is a text of its own, such as a chat reply.
    pub fn fresh(vocabulary: &'a Vocabulary) -> Self {
        let decoder = Decoder { drop_space: vocabulary.has_leading_space(), ..Decoder::default() };
        Self { decoder, ..Self::continuing(vocabulary) }
    }

    /// An answer that carries on from its prompt.
    pub fn continuing(vocabulary: &'a Vocabulary) -> Self {
        let (decoder, stops) = Default::default();
        Self { vocabulary, decoder, stops, stopped: None, written: SpecialTokens::None }
    }

    #[must_use]
    pub fn writing(self, written: SpecialTokens) -> Self {
        Self { written, ..self }
    }

    /// Watches for stop strings from here on.
    pub fn stop_at(&mut self, stops: StopScanner) {
        self.stops = stops;
    }

    /// Writes the prompt before the answer: as `text`, where the client gave it as text. `scores`
    /// are those of its tokens from the second on.
    pub fn echo(&mut self, tokens: &[TokenId], text: Option<&str>, scores: Option<Vec<Score>>) -> Delta {
        let mut delta = Delta::default();
        let mut scores = scores.map(|scores| [None].into_iter().chain(scores.into_iter().map(Some)));
        self.decoder.drop_space = text.is_some() && self.vocabulary.has_leading_space();
        for (index, &id) in tokens.iter().enumerate() {
            delta.logprobs.extend(scores.as_mut().and_then(Iterator::next).map(|score| self.logprob(id, score)));
            let bytes = self.vocabulary.bytes(id);
            let added_by_tokenizer = index == 0
                && self.vocabulary.is_special(id)
                && text.is_some_and(|text| !text.as_bytes().starts_with(&bytes));
            if !added_by_tokenizer {
                delta.text += &self.decoder.push(&bytes);
            }
        }
        if let Some(text) = text {
            text.clone_into(&mut delta.text);
            self.decoder = Decoder { characters: text.chars().count(), ..Decoder::default() };
        }
        delta
    }

    /// A special token that is not written out still has its logprob.
    pub fn push(&mut self, id: TokenId, score: Option<Score>) -> Delta {
        let Delta { logprobs, .. } = self.unwritten(id, score);
        let is_silent = match self.written {
            SpecialTokens::None => self.vocabulary.is_special(id),
            SpecialTokens::Marks => self.vocabulary.is_special(id) && !self.vocabulary.is_mark(id),
            SpecialTokens::All => false,
        };
        let text = if is_silent { String::new() } else { self.decoder.push(&self.vocabulary.bytes(id)) };
        let (text, stopped) = self.stops.push(&text);
        self.stopped = stopped;
        Delta { text, logprobs, ..Delta::default() }
    }

    /// A token's logprob, without its text.
    pub fn unwritten(&self, id: TokenId, score: Option<Score>) -> Delta {
        Delta { logprobs: score.map(|score| self.logprob(id, Some(score))).into_iter().collect(), ..Delta::default() }
    }

    /// The stop string that the last token completed.
    pub fn stopped(&self) -> Option<usize> {
        self.stopped
    }

    /// The text that was held back. A character that was cut short becomes U+FFFD.
    pub fn finish(&mut self) -> Delta {
        let text = if self.stopped.is_some() { String::new() } else { self.stops.flush() + &self.decoder.finish() };
        Delta { text, ..Delta::default() }
    }

    fn logprob(&self, id: TokenId, score: Option<Score>) -> TokenLogprob {
        let candidate = |&(id, logprob): &(TokenId, f32)| Candidate { bytes: self.vocabulary.bytes(id), logprob };
        TokenLogprob {
            bytes: self.vocabulary.bytes(id),
            logprob: score.as_ref().map(|score| score.logprob),
            top: score.iter().flat_map(|score| &score.top).map(candidate).collect(),
            text_offset: self.decoder.characters,
        }
    }
}

/// `String::from_utf8_lossy`, fed in pieces.
#[derive(Default)]
struct Decoder {
    /// The start of a character whose other bytes are still to come.
    pending: Vec<u8>,
    drop_space: bool,
    characters: usize,
}

impl Decoder {
    fn push(&mut self, bytes: &[u8]) -> String {
        let drop_space = std::mem::take(&mut self.drop_space);
        self.pending.extend(bytes.strip_prefix(b" ").filter(|_| drop_space).unwrap_or(bytes));
        let tail = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_complete = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let held = self.pending.split_off(self.pending.len() - if may_complete { tail.len() } else { 0 });
        let text = self.finish();
        self.pending = held;
        text
    }

    fn finish(&mut self) -> String {
        let text = String::from_utf8_lossy(&std::mem::take(&mut self.pending)).into_owned();
        self.characters += text.chars().count();
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_split_of_any_bytes_decodes_as_the_whole_does() {
        let mut random = fastrand::Rng::with_seed(4);
        let alphabet = "a é東🙂".as_bytes();
        for _ in 0..5_000 {
            let run =
                |random: &mut fastrand::Rng| alphabet[random.usize(..alphabet.len())..].iter().take(random.usize(..5));
            let pieces: Vec<Vec<u8>> = (0..8).map(|_| run(&mut random).copied().collect()).collect();
            let mut decoder = Decoder::default();
            let text = pieces.iter().map(|piece| decoder.push(piece)).collect::<String>() + &decoder.finish();
            assert_eq!(text, String::from_utf8_lossy(&pieces.concat()));
        }
    }
}
