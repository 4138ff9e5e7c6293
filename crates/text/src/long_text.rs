//! Bounding the work of tokenizing by a model's context, and not by the size of the text.
//!
//! A tokenizer takes some hundred bytes for each token, so a long text is first counted a piece at a time.

use tokenizers::Result;

const PIECE_BYTES: usize = 16 << 10;
/// The most tokens that ending a piece can add or change. WordPiece splits words of up to 100 characters.
const SEAM_TOKENS: usize = 128;
/// Nearly all text has fewer. Text within this many for each token of the context is not worth counting first.
const USUAL_BYTES_PER_TOKEN: usize = 8;

/// A start of a text, which is sure to have more tokens than the context.
pub struct Overflow<'a> {
    /// Its first `least_tokens` tokens are those of the whole text.
    pub start: &'a str,
    pub least_tokens: usize,
}

/// `None` if the text is cheap enough to tokenize whole, whether or not it fits.
pub fn overflow(text: &str, context: usize, count: impl Fn(&str) -> Result<usize>) -> Result<Option<Overflow<'_>>> {
    if text.len() <= context.saturating_mul(USUAL_BYTES_PER_TOKEN).max(PIECE_BYTES) {
        return Ok(None);
    }
    let (mut end, mut least_tokens) = (0, 0);
    for piece in pieces(text) {
        end += piece.len();
        least_tokens += count(piece)?.saturating_sub(SEAM_TOKENS);
        if least_tokens > context {
            return Ok(Some(Overflow { start: &text[..end], least_tokens }));
        }
    }
    Ok(None)
}

/// Each piece ends before a space where it can, since tokens seldom reach across one.
pub fn pieces(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let longest = &text[..text.floor_char_boundary(PIECE_BYTES)];
        let space = longest.rfind(' ').filter(|&at| at > PIECE_BYTES / 2 && longest.len() < text.len());
        let piece;
        (piece, text) = text.split_at(space.unwrap_or(longest.len()));
        Some(piece).filter(|piece| !piece.is_empty())
    })
}
