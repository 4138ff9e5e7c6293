//! `/tokenize` and `/detokenize`. vLLM and llama-server name their fields differently, and both sets are read and written.

use aloft_types::{ApiError, TokenId};
use serde_json::{Value, json};

use crate::envelope::MAX_MODEL_NAME_BYTES;
use crate::field::{self, Field};
use crate::settings::NO_SETTING;
use crate::{Endpoint, Envelope};

pub struct TokenizerRequest {
    /// Both servers let a client leave it out.
    pub model: Option<String>,
    pub subject: Subject,
    pub spelling: Spelling,
}

pub enum Subject {
    Text(Text),
    /// To be tokenized as the prompt of this chat completion.
    Chat(Box<Envelope>),
    /// To be turned into text.
    Tokens(Vec<TokenId>),
}

pub struct Text {
    pub text: String,
    pub adds_special_tokens: bool,
}

/// What is wanted of each token, beside its id.
#[derive(Clone, Copy, PartialEq)]
pub enum Spelling {
    None,
    /// vLLM's `token_strs`, as the vocabulary names them.
    Names,
    /// llama-server's pieces: the text that each stands for.
    Pieces,
}

pub enum TokenizerReply {
    Tokens {
        ids: Vec<TokenId>,
        /// One for each token, or none for [`Spelling::None`].
        spellings: Vec<Value>,
        context: Option<usize>,
    },
    Text(String),
}

impl TokenizerRequest {
    pub fn tokenize(bytes: &[u8]) -> Result<Self, ApiError> {
        let mut body = field::parse(bytes)?;
        let root = Field::root(&body);
        let model = model(root)?;
        if !root.flag_or("parse_special", true)? {
            return Err(root.get("parse_special").unsupported(NO_SETTING));
        }
        let spelling = match (root.flag("return_token_strs")?, root.flag("with_pieces")?) {
            (false, false) => Spelling::None,
            (true, false) => Spelling::Names,
            (false, true) => Spelling::Pieces,
            (true, true) => return Err(root.get("with_pieces").invalid("cannot be combined with `return_token_strs`")),
        };
        let subject = if !body["messages"].is_null() {
            body["model"] = "".into();
            Subject::Chat(Envelope::of(Endpoint::Chat, body)?.into())
        } else if let Some(text) = root.optional("content", |content| content.string())? {
            Subject::Text(Text { text, adds_special_tokens: root.flag("add_special")? })
        } else {
            let text = root.get("prompt").string()?;
            Subject::Text(Text { text, adds_special_tokens: root.flag_or("add_special_tokens", true)? })
        };
        Ok(Self { model, subject, spelling })
    }

    pub fn detokenize(bytes: &[u8]) -> Result<Self, ApiError> {
        let body = field::parse(bytes)?;
        let root = Field::root(&body);
        let tokens = root.get("tokens").list(|id| id.integer(0..=TokenId::MAX))?;
        Ok(Self { model: model(root)?, subject: Subject::Tokens(tokens), spelling: Spelling::None })
    }
}

fn model(body: Field<'_>) -> Result<Option<String>, ApiError> {
    body.optional("model", |name| match name.string()? {
        text if text.len() <= MAX_MODEL_NAME_BYTES => Ok(text),
        _ => Err(name.invalid(format!("must be at most {MAX_MODEL_NAME_BYTES} bytes long"))),
    })
}

impl Text {
    /// A body that any of the servers can tokenize.
    pub fn body(self) -> Value {
        let Self { text, adds_special_tokens: adds } = self;
        json!({ "prompt": text, "add_special_tokens": adds, "content": text, "add_special": adds })
    }
}

impl Spelling {
    /// The field that asks for it.
    pub fn key(self) -> Option<&'static str> {
        match self {
            Self::None => None,
            Self::Names => Some("return_token_strs"),
            Self::Pieces => Some("with_pieces"),
        }
    }
}

/// As llama-server gives a token: as text, or as a list of bytes if it is only part of a character.
pub fn piece(bytes: &[u8]) -> Value {
    str::from_utf8(bytes).map_or_else(|_| json!(bytes), Value::from)
}

impl TokenizerReply {
    /// Another server's reply to `/tokenize`. `None` if it is not one.
    pub fn of_tokenize(reply: &Value, spelling: Spelling) -> Option<Self> {
        let tokens = reply["tokens"].as_array()?;
        let id = |token: &Value| TokenId::try_from(token.as_u64().or(token["id"].as_u64())?).ok();
        let spellings = match spelling {
            Spelling::None => Vec::new(),
            Spelling::Names => reply["token_strs"].as_array().cloned().unwrap_or_default(),
            Spelling::Pieces => tokens.iter().filter_map(|token| token.get("piece").cloned()).collect(),
        };
        let context = reply["max_model_len"].as_u64().map(|tokens| tokens as usize);
        Some(Self::Tokens { ids: tokens.iter().map(id).collect::<Option<_>>()?, spellings, context })
    }

    /// The reply of vLLM, llama-server or SGLang to `/detokenize`. `None` if it is not one.
    pub fn of_detokenize(reply: &Value) -> Option<Self> {
        ["prompt", "content", "text"]
            .into_iter()
            .find_map(|key| reply[key].as_str())
            .map(|text| Self::Text(text.into()))
    }

    /// `context` is the model's, where the gateway knows it.
    pub fn render(self, spelling: Spelling, context: Option<usize>) -> Result<String, ApiError> {
        let (ids, spellings, context) = match self {
            Self::Text(text) => return Ok(json!({ "prompt": text, "content": text }).to_string()),
            Self::Tokens { ids, spellings, context: reported } => (ids, spellings, context.or(reported)),
        };
        if let Some(key) = spelling.key().filter(|_| spellings.len() != ids.len()) {
            return Err(Field::root(&Value::Null).get(key).unsupported("this model's server does not give them"));
        }
        let mut reply = json!({ "count": ids.len(), "max_model_len": context, "tokens": ids, "token_strs": null });
        match spelling {
            Spelling::None => {}
            Spelling::Names => reply["token_strs"] = spellings.into(),
            Spelling::Pieces => {
                let token = |(id, piece): (TokenId, Value)| json!({ "id": id, "piece": piece });
                reply["tokens"] = ids.into_iter().zip(spellings).map(token).collect();
            }
        }
        Ok(reply.to_string())
    }
}
