use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Conversation, TokenId};

/// A validated request, whatever wire format it came in.
///
/// It holds all that affects the answer and nothing else, so its serialized form is the response
/// cache's key.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Request {
    pub input: Input,
    /// Answers wanted for each prompt.
    pub choices: usize,
    /// `None` runs to the end token or the end of the context.
    pub max_tokens: Option<usize>,
    /// A `max_tokens` that the context has no room for is lowered, and not refused.
    pub cap_yields: bool,
    /// Until an answer has this many tokens, only its grammar can end it.
    pub min_tokens: usize,
    pub format: Format,
    pub sampling: Sampling,
    pub seed: Option<u64>,
    pub stop: Vec<String>,
    /// They end an answer as the model's own end tokens do.
    pub stop_tokens: Vec<TokenId>,
    /// The string or the token that ends an answer is part of its text.
    pub keeps_stop: bool,
    pub ignore_eos: bool,
    /// Special tokens are spelt out in the answer.
    pub keeps_special_tokens: bool,
    /// A text prompt gets the special tokens that its tokenizer adds, such as BOS.
    pub adds_special_tokens: bool,
    /// The text that is to follow the answer, which then fills in the middle.
    pub suffix: Option<String>,
    /// Report each token's logprob, with this many of the likeliest alternatives.
    pub logprobs: Option<usize>,
    /// Start each answer with its prompt.
    pub echo: bool,
    /// Only requests of one workload that have the same salt share a cached prefix.
    pub cache_salt: Option<String>,
}

impl Request {
    /// One greedy answer to each input, of any length.
    pub fn new(input: Input) -> Self {
        Self {
            input,
            choices: 1,
            max_tokens: None,
            cap_yields: false,
            min_tokens: 0,
            format: Format::Text,
            sampling: Sampling::greedy(),
            seed: None,
            stop: Vec::new(),
            stop_tokens: Vec::new(),
            keeps_stop: false,
            ignore_eos: false,
            keeps_special_tokens: false,
            adds_special_tokens: true,
            suffix: None,
            logprobs: None,
            echo: false,
            cache_salt: None,
        }
    }

    /// How many sequences the engine runs for this request.
    pub fn sequences(&self) -> usize {
        match &self.input {
            Input::Chat(_) => self.choices,
            Input::Prompts(prompts) => prompts.len() * self.choices,
            Input::Texts(texts) => texts.texts.len(),
        }
    }

    pub fn conversation(&self) -> Option<&Conversation> {
        if let Input::Chat(conversation) = &self.input { Some(conversation) } else { None }
    }

    /// Whether asking again would give the same answer.
    pub fn is_repeatable(&self) -> bool {
        self.sampling.is_greedy() || self.seed.is_some()
    }
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub enum Input {
    Chat(Conversation),
    Prompts(Vec<Prompt>),
    Texts(Texts),
}

/// What an encoder is to read.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Texts {
    /// With one, each text is scored against it. Without, each is embedded.
    pub query: Option<String>,
    pub texts: Vec<String>,
    /// The client would have a long input cut, to this or to the context, and not refused.
    pub cut: Option<Cut>,
    /// Which of the model's own prompts goes before each text. Without one, its default does.
    pub prompt: Option<PromptChoice>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub enum PromptChoice {
    /// One that the model must have.
    Named(String),
    /// The model's prompt for such texts, if it has one.
    Query,
    Document,
}

/// The most tokens to keep.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Cut {
    pub input: usize,
    /// Of the text that follows a query.
    pub document: usize,
}

impl Cut {
    pub const NOWHERE: Self = Self::at(usize::MAX);

    pub const fn at(input: usize) -> Self {
        Self { input, document: usize::MAX }
    }
}

impl Input {
    /// The request field that errors about this input name.
    pub fn param(&self) -> &'static str {
        match self {
            Self::Chat(_) => "messages",
            Self::Prompts(_) => "prompt",
            Self::Texts(Texts { query: None, .. }) => "input",
            Self::Texts(_) => "documents",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub enum Prompt {
    Text(String),
    Tokens(Vec<TokenId>),
}

impl Prompt {
    pub fn text(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            Self::Tokens(_) => None,
        }
    }
}

/// What the text of an answer must be.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub enum Format {
    #[default]
    Text,
    /// Any JSON object.
    Object,
    /// JSON that follows this schema, which is an object.
    Schema {
        schema: Value,
        /// A keyword that cannot be enforced is refused, unless OpenAI takes it.
        strict: bool,
    },
    Pattern(Pattern),
}

/// A form for an answer that need not be JSON. The whole answer must match it.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub enum Pattern {
    Regex(String),
    /// One of these texts, of which there is at least one.
    Choice(Vec<String>),
    /// In GBNF or in Lark.
    Grammar(String),
}

/// How a token is picked from the logits. The default leaves the model's distribution as it is.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Sampling {
    pub temperature: f32,
    pub top_p: f32,
    pub top_k: Option<usize>,
    pub min_p: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub repetition_penalty: f32,
    pub logit_bias: BTreeMap<TokenId, f32>,
}

impl Sampling {
    pub fn greedy() -> Self {
        Self { temperature: 0.0, ..Self::default() }
    }

    pub fn is_greedy(&self) -> bool {
        self.temperature == 0.0
    }
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_p: 1.0,
            top_k: None,
            min_p: 0.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repetition_penalty: 1.0,
            logit_bias: BTreeMap::new(),
        }
    }
}
