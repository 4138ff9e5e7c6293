//! Everything between a client's text and a model's tokens.

mod files;
mod stop;
mod template;
mod tojson;
mod tokenizer;
mod transcriber;
mod vocabulary;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use aloft_types::{ApiError, Conversation, Cut, ErrorKind, TokenId};

pub use template::ChatTemplate;
pub use transcriber::Transcriber;
pub use vocabulary::Vocabulary;

use files::{Sources, TextFiles};
use tokenizer::Tokenizer;

#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct LoadError {
    pub path: PathBuf,
    pub problem: String,
}

/// One model's tokenizer, chat template and end tokens.
pub struct ModelText {
    tokenizer: Tokenizer,
    vocabulary: Vocabulary,
    template: Option<ChatTemplate>,
    end_tokens: Vec<TokenId>,
}

impl ModelText {
    /// `files` holds each file's contents by its name. Errors name `origin`.
    pub fn new(origin: &Path, files: &BTreeMap<&'static str, String>) -> Result<Self, LoadError> {
        const TOKENIZER: &str = "tokenizer.json";
        let sources = Sources { origin, files };
        let files = TextFiles::read(&sources)?;
        let tokenizer = Tokenizer::parse(sources.text(TOKENIZER).unwrap_or_default())
            .map_err(|error| sources.error(TOKENIZER, error))?;
        let vocabulary = Vocabulary::of(tokenizer.inner()).map_err(|error| sources.error(TOKENIZER, error))?;

        let named_end = files.special_tokens.get("eos_token").and_then(|token| tokenizer.inner().token_to_id(token));
        let mut end_tokens: Vec<TokenId> = files.end_tokens.into_iter().chain(named_end).collect();
        end_tokens.sort_unstable();
        end_tokens.dedup();

        let template = files.template.map(|(name, source)| {
            ChatTemplate::compile(&source, files.special_tokens).map_err(|error| sources.error(name, error))
        });
        Ok(Self { tokenizer, vocabulary, template: template.transpose()?, end_tokens })
    }

    pub fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    /// Every token that any of the model's files says ends an answer.
    pub fn end_tokens(&self) -> &[TokenId] {
        &self.end_tokens
    }

    /// A raw prompt. It may spell out special tokens, and gets those that the tokenizer adds.
    pub fn encode_prompt(&self, text: &str, context: usize) -> Result<Vec<TokenId>, ApiError> {
        self.check_size(text, context)?;
        self.tokenizer.encode_prompt(text).map_err(untokenizable)
    }

    /// What an encoder reads: one text, or a query and a text. Where the two are too long, the longer loses its end.
    pub fn encode_texts(&self, query: Option<&str>, text: &str, cut: Cut) -> Result<Vec<TokenId>, ApiError> {
        self.tokenizer.encode_texts(query.unwrap_or(text), query.and(Some(text)), cut).map_err(untokenizable)
    }

    pub fn can_chat(&self) -> bool {
        self.template.is_some()
    }

    /// A conversation, up to where the assistant speaks. Only the template can write special tokens.
    pub fn encode_chat(&self, conversation: &Conversation, context: usize) -> Result<Vec<TokenId>, ApiError> {
        let Some(template) = &self.template else {
            return Err(ApiError::new(ErrorKind::Unsupported, "this model has no chat template; use /v1/completions"));
        };
        let mut variables = template::variables(conversation);
        let mark = self.tokenizer.defuse(&mut variables).map_err(untokenizable)?;
        let text = template.render(&variables)?;
        self.check_size(&text, context)?;
        self.tokenizer.encode_defused(&text, mark).map_err(untokenizable)
    }

    /// Tokenizing is slow, so text that could not fit even in the longest tokens is refused first.
    fn check_size(&self, text: &str, context: usize) -> Result<(), ApiError> {
        let fewest = text.len().div_ceil(self.vocabulary.longest_token());
        if fewest > context {
            let message = format!(
                "this model's maximum context length is {context} tokens, but the prompt has at least {fewest}"
            );
            return Err(ApiError::new(ErrorKind::ContextLengthExceeded, message));
        }
        Ok(())
    }
}

fn untokenizable(error: tokenizers::Error) -> ApiError {
    ApiError::new(ErrorKind::InvalidValue, format!("the prompt cannot be tokenized: {error}"))
}
