//! Everything between a client's text and a model's tokens.

mod call_text;
mod chat;
mod detokenizer;
mod encoder_input;
mod encoder_style;
mod files;
mod infill;
mod long_text;
mod parser;
mod probe;
mod stop;
mod template;
mod tojson;
mod tokenizer;
mod variables;
mod vocabulary;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use aloft_types::protocol::TokenBytes;
use aloft_types::{
    ApiError, Conversation, Cut, ErrorKind, Format, OutputFormat, PromptChoice, SamplingDefaults, TokenId,
};
use serde_json::{Value, json};

pub use chat::Overrides;
pub use detokenizer::{Detokenizer, SpecialTokens};
pub use encoder_input::EncoderInput;
pub use files::LoadError;
pub use infill::Infill;
pub use parser::Parser;
pub use stop::StopScanner;
pub use template::ChatTemplate;
pub use vocabulary::Vocabulary;

use chat::Chat;
use encoder_style::EncoderStyle;
use files::{Sources, TextFiles};
use tokenizer::{Tokenizer, untokenizable};

/// One model's tokenizer, chat template and end tokens.
pub struct ModelText {
    tokenizer: Tokenizer,
    vocabulary: Vocabulary,
    chat: Option<Chat>,
    /// In its place, when tools are offered.
    tool_chat: Option<Chat>,
    end_tokens: Vec<TokenId>,
    sampling: SamplingDefaults,
    infill: Option<Infill>,
    encoder_style: EncoderStyle,
    token_bytes: OnceLock<Option<Arc<TokenBytes>>>,
}

pub struct ChatPrompt {
    pub tokens: Vec<TokenId>,
    pub output_format: OutputFormat,
}

/// A conversation as its template writes it.
struct ChatText {
    text: String,
    /// It defuses the special tokens that messages spell out.
    mark: char,
    output_format: OutputFormat,
}

impl ModelText {
    /// `files` holds each file's contents by its name. Errors name `origin`.
    pub fn new(
        origin: &Path,
        files: &BTreeMap<&'static str, String>,
        overrides: Overrides<'_>,
    ) -> Result<Self, LoadError> {
        const TOKENIZER: &str = "tokenizer.json";
        let sources = Sources { origin, files };
        let files = TextFiles::read(&sources)?;
        let tokenizer = Tokenizer::parse(sources.text(TOKENIZER).unwrap_or_default())
            .map_err(|error| sources.error(TOKENIZER, error))?;
        let mut vocabulary = Vocabulary::of(tokenizer.inner()).map_err(|error| sources.error(TOKENIZER, error))?;
        let id_of = |token: &str| tokenizer.inner().token_to_id(token);

        let encoder_style = EncoderStyle::read(&sources, &files)?;
        let (template, tool_template) = match overrides.chat_template {
            _ if encoder_style.template.is_some() => (None, None),
            Some((path, source)) => (Some((path.into(), source.into())), None),
            None => (files.template, files.tool_template),
        };
        // A template for tools may well break on a conversation that has none, so it is not tried on one.
        let chat = |file: Option<(PathBuf, String)>, compile: fn(&str, _) -> Result<ChatTemplate, String>| {
            let Some((path, source)) = file else { return Ok(None) };
            let template =
                compile(&source, files.special_tokens.clone()).map_err(|problem| LoadError { path, problem })?;
            Ok(Some(Chat::new(template, &source, overrides, |token| id_of(token).is_some())))
        };
        let (chat, tool_chat) = (chat(template, ChatTemplate::compile)?, chat(tool_template, ChatTemplate::parse)?);

        let mut end_tokens = files.end_tokens;
        end_tokens.extend(files.special_tokens.get("eos_token").and_then(|token| id_of(token)));
        let mut marks = Vec::new();
        for Chat { tool_format, reasoning, .. } in chat.iter().chain(&tool_chat) {
            let form = tool_format.form();
            marks.extend(form.marks().into_iter().chain([reasoning.opener, reasoning.closer]));
            end_tokens.extend(form.end_tokens.iter().filter_map(|token| id_of(token)));
            // Harmony's `<|end|>` ends only one message of an answer, though it ends the turns of other models.
            end_tokens.retain(|&id| form.headers.is_none() || Some(id) != id_of(reasoning.closer));
        }
        end_tokens.sort_unstable();
        end_tokens.dedup();
        vocabulary.set_marks(&marks);

        let sampling = overrides.generation_config.then(|| files::sampling_defaults(&sources)).transpose()?;
        let (sampling, infill) = (sampling.unwrap_or_default(), Infill::of(tokenizer.inner()));
        Ok(Self {
            tokenizer,
            vocabulary,
            chat,
            tool_chat,
            end_tokens,
            sampling,
            infill,
            encoder_style,
            token_bytes: OnceLock::new(),
        })
    }

    pub fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    /// Every token that any of the model's files, or its form of call, says ends an answer.
    pub fn end_tokens(&self) -> &[TokenId] {
        &self.end_tokens
    }

    /// Empty unless [`Overrides::generation_config`] asked for them.
    pub fn sampling_defaults(&self) -> &SamplingDefaults {
        &self.sampling
    }

    /// `None` for a model that cannot fill in the middle of a text.
    pub fn infill(&self) -> Option<&Infill> {
        self.infill.as_ref()
    }

    /// `None` for a model with no end token.
    pub fn token_bytes(&self) -> Option<Arc<TokenBytes>> {
        self.token_bytes.get_or_init(|| self.vocabulary.token_bytes(&self.end_tokens).map(Arc::new)).clone()
    }

    /// A raw prompt. It may spell out special tokens, and gets those that the tokenizer adds.
    pub fn encode_prompt(&self, text: &str, context: usize) -> Result<Vec<TokenId>, ApiError> {
        check_size(text, context, |piece| self.tokenizer.count_plain(piece))?;
        self.tokenizer.encode_prompt(text).map_err(untokenizable)
    }

    /// As [`Self::encode_prompt`], with no token added.
    pub fn encode_bare(&self, text: &str, context: usize) -> Result<Vec<TokenId>, ApiError> {
        check_size(text, context, |piece| self.tokenizer.count_plain(piece))?;
        Ok(self.tokenizer.encode_plain(text).map_err(untokenizable)?.get_ids().to_vec())
    }

    /// The tokenizer's own text for these tokens, with special tokens spelt out.
    pub fn decode(&self, tokens: &[TokenId]) -> Result<String, ApiError> {
        let undecodable = |error| ApiError::invalid("tokens", format!("the tokens cannot be decoded: {error}"));
        self.tokenizer.inner().decode(tokens, false).map_err(undecodable)
    }

    /// As `tokenizer.json` spells it, such as `Ġthe`.
    pub fn token_name(&self, id: TokenId) -> Option<String> {
        self.tokenizer.inner().id_to_token(id)
    }

    pub fn encoder_input<'a>(
        &'a self,
        query: Option<&'a str>,
        prompt: Option<&PromptChoice>,
        cut: Option<Cut>,
        context: usize,
    ) -> Result<EncoderInput<'a>, ApiError> {
        EncoderInput::new((&self.tokenizer, &self.encoder_style), query, prompt, cut, context)
    }

    /// Whether the model was trained on a form of tool call that aloft replaces with its own.
    pub fn has_foreign_tool_format(&self) -> bool {
        self.chat.iter().chain(&self.tool_chat).any(|chat| chat.has_foreign_tool_format)
    }

    pub fn can_chat(&self) -> bool {
        self.chat.is_some()
    }

    /// A conversation, up to where the assistant speaks. Only the template can write special tokens.
    pub fn encode_chat(
        &self,
        conversation: &Conversation,
        format: &Format,
        context: usize,
    ) -> Result<ChatPrompt, ApiError> {
        let ChatText { text, mark, output_format } = self.render_chat(conversation, format)?;
        check_size(&text, context, |piece| Ok(self.tokenizer.encode_defused(piece, mark)?.len()))?;
        let tokens = self.tokenizer.encode_defused(&text, mark).map_err(untokenizable)?;
        Ok(ChatPrompt { tokens, output_format })
    }

    /// The tokens of a conversation's prompt. One that is far longer than the context is counted a piece at a time, for
    /// as long as it `is_wanted`, which may be off by a token or so for each piece.
    pub fn count_chat(
        &self,
        conversation: &Conversation,
        format: &Format,
        context: usize,
        is_wanted: impl Fn() -> bool,
    ) -> Result<usize, ApiError> {
        let ChatText { text, mark, .. } = self.render_chat(conversation, format)?;
        let count = |piece: &str| Ok(self.tokenizer.encode_defused(piece, mark)?.len());
        let tokens = match long_text::overflow(&text, context, count).map_err(untokenizable)? {
            None => count(&text),
            Some(_) => long_text::pieces(&text).take_while(|_| is_wanted()).map(count).sum(),
        };
        tokens.map_err(untokenizable)
    }

    fn render_chat(&self, conversation: &Conversation, format: &Format) -> Result<ChatText, ApiError> {
        let for_tools = self.tool_chat.as_ref().filter(|_| !conversation.tools.offered.is_empty());
        let Some(chat) = for_tools.or(self.chat.as_ref()) else {
            return Err(ApiError::new(ErrorKind::Unsupported, "this model has no chat template; use /v1/completions"));
        };
        if conversation.thinking == Some(true) && !chat.reasons && !chat.reads_effort {
            let message = "reasoning was asked for, and this model does not reason before it answers";
            return Err(ApiError::new(ErrorKind::Unsupported, message).at("reasoning_effort"));
        }
        let schema = if let Format::Schema { schema, .. } = format { schema } else { &Value::Null };
        let mut inputs = Value::Array(vec![chat.variables(conversation), schema.clone(), json!(conversation.prefill)]);
        let mark = self.tokenizer.defuse(&mut inputs).map_err(untokenizable)?;
        let mut variables = inputs[0].take();
        chat.complete(&mut variables, &inputs[1]);
        let mut text = chat.template.render(&variables)?;
        let output_format = chat.begin_answer(&mut text, inputs[2].as_str().unwrap_or_default());
        Ok(ChatText { text, mark, output_format })
    }
}

/// Refuses a text that is far too long, without tokenizing all of it.
fn check_size(text: &str, context: usize, count: impl Fn(&str) -> tokenizers::Result<usize>) -> Result<(), ApiError> {
    let Some(overflow) = long_text::overflow(text, context, count).map_err(untokenizable)? else { return Ok(()) };
    let message = format!(
        "at least {} tokens > {context} maximum, since this model's maximum context length is {context} tokens",
        overflow.least_tokens
    );
    Err(ApiError::too_long(message))
}
