//! What an encoder reads: one text, or a query and a text.

use aloft_types::{ApiError, Cut, ErrorKind, TokenId};
use tokenizers::Encoding;

use crate::long_text;
use crate::tokenizer::{Tokenizer, shortened, untokenizable};

/// What the texts of one request share. The query is tokenized once for them all.
pub struct EncoderInput<'a> {
    tokenizer: &'a Tokenizer,
    query: Option<Encoding>,
    /// Without one, an input that is too long is refused.
    cut: Option<Cut>,
    context: usize,
}

impl<'a> EncoderInput<'a> {
    pub(crate) fn new(
        tokenizer: &'a Tokenizer,
        query: Option<&str>,
        cut: Option<Cut>,
        context: usize,
    ) -> Result<Self, ApiError> {
        let cut = cut.map(|cut| Cut { input: cut.input.min(context), ..cut });
        let input = Self { tokenizer, query: None, cut, context };
        Ok(Self { query: query.map(|query| input.encode_part(query)).transpose()?, ..input })
    }

    /// The tokens fit the context.
    pub fn encode(&self, text: &str) -> Result<Vec<TokenId>, ApiError> {
        let (text, cut) = (self.encode_part(text)?, self.cut.unwrap_or(Cut::NOWHERE));
        let joined = match &self.query {
            Some(query) => self.tokenizer.join(query.clone(), Some(text), cut),
            None => self.tokenizer.join(text, None, cut),
        };
        let tokens = joined.map_err(untokenizable)?;
        if (1..=self.context).contains(&tokens.len()) { Ok(tokens) } else { Err(self.misfit(tokens.len())) }
    }

    fn encode_part(&self, text: &str) -> Result<Encoding, ApiError> {
        let count = |piece: &str| Ok(self.tokenizer.encode_plain(piece)?.len());
        let needed = match long_text::overflow(text, self.context, count).map_err(untokenizable)? {
            None => text,
            Some(overflow) if self.cut.is_some() => overflow.start,
            Some(overflow) => return Err(self.misfit(format!("at least {}", overflow.least_tokens))),
        };
        let encoding = self.tokenizer.encode_plain(needed).map_err(untokenizable)?;
        Ok(if self.cut.is_some() { shortened(encoding, self.context) } else { encoding })
    }

    fn misfit(&self, tokens: impl std::fmt::Display) -> ApiError {
        let message = format!(
            "this model's maximum context length is {} tokens, but the input has {tokens}; split it, send \
             `truncate: true`, or set `truncate = true` on the model in models.toml",
            self.context
        );
        ApiError::new(ErrorKind::ContextLengthExceeded, message)
    }
}
