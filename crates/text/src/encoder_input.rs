//! What an encoder reads: one text, or a query and a text.

use aloft_types::{ApiError, Cut, ErrorKind, PromptChoice, TokenId};
use tokenizers::Encoding;

use crate::encoder_style::{EncoderStyle, MessageTemplate};
use crate::long_text;
use crate::tokenizer::{Tokenizer, shortened, untokenizable};

/// What the texts of one request share.
pub struct EncoderInput<'a> {
    parts: Parts<'a>,
    prompt: &'a str,
    layout: Layout<'a>,
}

enum Layout<'a> {
    /// The tokenizer joins the texts. The query is tokenized once for them all.
    Joined { query: Option<Box<Encoding>> },
    /// `frame` counts the tokens that the template writes for an empty text, and `tail` those that follow a text.
    Templated { template: &'a MessageTemplate, query: Option<&'a str>, frame: usize, tail: usize },
}

/// Tokenizes one text with no more work than the context needs.
struct Parts<'a> {
    tokenizer: &'a Tokenizer,
    style: &'a EncoderStyle,
    /// Without one, an input that is too long is refused.
    cut: Option<Cut>,
    context: usize,
}

impl<'a> EncoderInput<'a> {
    pub(crate) fn new(
        (tokenizer, style): (&'a Tokenizer, &'a EncoderStyle),
        query: Option<&'a str>,
        prompt: Option<&PromptChoice>,
        cut: Option<Cut>,
        context: usize,
    ) -> Result<Self, ApiError> {
        let cut = cut.map(|cut| Cut { input: cut.input.min(context), ..cut });
        let (parts, prompt) = (Parts { tokenizer, style, cut, context }, style.prompt(prompt)?);
        let layout = match &style.template {
            None => Layout::Joined { query: query.map(|query| parts.plain(prompt, query)).transpose()?.map(Box::new) },
            Some(template) => {
                let query = query.map(|query| parts.needed(query)).transpose()?;
                let [empty, one, other] = ["", "0", "1 2"].map(|text| parts.templated(template, prompt, query, text));
                let (one, other) = (one?, other?);
                let tail = one.iter().rev().zip(other.iter().rev()).take_while(|(one, other)| one == other).count();
                if tail == one.len() {
                    return Err(ApiError::new(
                        ErrorKind::Unsupported,
                        "this model's chat template leaves the text out",
                    ));
                }
                Layout::Templated { template, query, frame: empty?.len(), tail }
            }
        };
        Ok(Self { parts, prompt, layout })
    }

    /// The tokens fit the context.
    pub fn encode(&self, text: &str) -> Result<Vec<TokenId>, ApiError> {
        let Self { parts, prompt, layout } = self;
        let cut = parts.cut.unwrap_or(Cut::NOWHERE);
        let join = |first, second| parts.tokenizer.join(first, second, cut).map_err(untokenizable);
        let tokens = match layout {
            Layout::Joined { query: None } => join(parts.plain(prompt, text)?, None)?,
            Layout::Joined { query: Some(query) } => join(Encoding::clone(query), Some(parts.plain("", text)?))?,
            &Layout::Templated { template, query, frame, tail } => {
                let mut tokens = parts.templated(template, prompt, query, parts.needed(text)?)?;
                let most = cut.input.min(frame.saturating_add(cut.document));
                // The model answers at the template's last tokens, so those stay.
                if tokens.len() > most && most > tail {
                    tokens.drain(most - tail..tokens.len() - tail);
                }
                tokens
            }
        };
        if (1..=parts.context).contains(&tokens.len()) { Ok(tokens) } else { Err(parts.misfit(tokens.len())) }
    }
}

impl Parts<'_> {
    fn plain(&self, prompt: &str, text: &str) -> Result<Encoding, ApiError> {
        let text = [prompt, self.needed(text)?].concat();
        let encoding = self.tokenizer.encode_plain(&self.style.cased(&text)).map_err(untokenizable)?;
        Ok(if self.cut.is_some() { shortened(encoding, self.context) } else { encoding })
    }

    /// Only the template can write special tokens.
    fn templated(
        &self,
        template: &MessageTemplate,
        prompt: &str,
        query: Option<&str>,
        text: &str,
    ) -> Result<Vec<TokenId>, ApiError> {
        let mut variables = template.variables(prompt, query, text);
        let mark = self.tokenizer.defuse(&mut variables["messages"]).map_err(untokenizable)?;
        self.tokenizer.encode_defused(&self.style.cased(&template.render(&variables)?), mark).map_err(untokenizable)
    }

    /// All of a text, or a start of it that is sure to fill the context.
    fn needed<'t>(&self, text: &'t str) -> Result<&'t str, ApiError> {
        let count = |piece: &str| self.tokenizer.count_plain(piece);
        match long_text::overflow(text, self.context, count).map_err(untokenizable)? {
            None => Ok(text),
            Some(overflow) if self.cut.is_some() => Ok(overflow.start),
            Some(overflow) => Err(self.misfit(format!("at least {}", overflow.least_tokens))),
        }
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
