//! Recovering the tokens that llama-server leaves out of its stream.
//!
//! It sends nothing for a token that ends inside a character. The token that completes the character then comes with the
//! text of them all, and with a count that shows how many are missing.

use aloft_types::TokenId;
use aloft_types::protocol::TokenBytes;

/// The first byte of a character that never ends. It reads as the replacement character, as the real tokens would.
const UNFINISHED: &[u8] = b"\xe2";
/// It bounds the search. Tokens that end inside a character are short, and few come in a row.
const MAX_SEARCHED_BYTES: usize = 64;

/// `count` tokens that spell `text`, where there are such. They may not be the very ones that the model drew.
pub fn spell(vocabulary: &TokenBytes, text: &[u8], count: usize) -> Vec<TokenId> {
    let exact = (text.len() <= MAX_SEARCHED_BYTES).then(|| spell_exactly(vocabulary, text, count)).flatten();
    exact.unwrap_or_else(|| text.chunks(1).filter_map(|byte| find(vocabulary, byte)).collect())
}

/// Stand-ins for the last tokens of an answer that was cut off inside a character.
pub fn unfinished(vocabulary: &TokenBytes, count: usize) -> Vec<TokenId> {
    find(vocabulary, UNFINISHED).map(|token| vec![token; count]).unwrap_or_default()
}

fn find(vocabulary: &TokenBytes, bytes: &[u8]) -> Option<TokenId> {
    vocabulary.tokens.iter().position(|token| **token == *bytes).map(|id| id as TokenId)
}

fn spell_exactly(vocabulary: &TokenBytes, text: &[u8], count: usize) -> Option<Vec<TokenId>> {
    let is_in_text = |token: &[u8]| !token.is_empty() && text.windows(token.len()).any(|part| part == token);
    let candidates: Vec<_> = (0..).zip(&vocabulary.tokens).filter(|(_, token)| is_in_text(token)).collect();
    // For each length of the text's start, one way to spell it in as many tokens as there have been rounds.
    let mut spellings: Vec<Option<Vec<TokenId>>> = vec![None; text.len() + 1];
    spellings[0] = Some(Vec::new());
    for _ in 0..count.min(text.len() + 1) {
        let mut longer = vec![None; text.len() + 1];
        for (start, spelling) in spellings.iter().enumerate().filter_map(|(at, found)| Some((at, found.as_ref()?))) {
            for (id, token) in candidates.iter().filter(|(_, token)| text[start..].starts_with(token)) {
                // A token that ended a character would have been sent.
                if std::str::from_utf8(&text[..start + token.len()]).is_err() {
                    longer[start + token.len()].get_or_insert_with(|| [spelling, &[*id][..]].concat());
                }
            }
        }
        spellings = longer;
    }
    spellings.pop().flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missing_tokens_are_found_by_their_bytes_and_their_number() {
        let tokens: [&[u8]; 6] = [b" ", b"\xf0", b"\x9f", b"\x99", b" \xf0\x9f", b"\xe2"];
        let vocabulary = TokenBytes { tokens: tokens.map(Into::into).into(), end_tokens: vec![0] };
        assert_eq!(spell(&vocabulary, b" \xf0\x9f\x99", 2), [4, 3]);
        assert_eq!(spell(&vocabulary, b"\xf0\x9f\x99", 3), [1, 2, 3]);
        assert_eq!(spell(&vocabulary, b" \xf0\x9f\x99", 1), [0, 1, 2, 3]);
        assert_eq!(unfinished(&vocabulary, 2), [5, 5]);
    }
}
