//! A request as another server is to get it.

use std::sync::Arc;

use aloft_types::{ApiError, EngineKind};
use serde_json::{Value, json};

use super::json::{parse, remove, text};
use super::raw::RawObject;
use super::{as_chat, reply, retrieval, translated};
use crate::content::Images;
use crate::{Endpoint, Envelope, Render, anthropic, extensions, responses};

/// For estimates, where the upstream's tokenizer is not at hand.
pub(super) const BYTES_PER_TOKEN: usize = 4;
/// Past any real count, and far from making a sum overflow.
pub(super) const MAX_TOKENS: u64 = 1 << 32;
/// The fields of a chat completion that its prompt is rendered from.
pub(crate) const PROMPT_KEYS: [&str; 9] = [
    "model",
    "messages",
    "tools",
    "documents",
    "reasoning_effort",
    "chat_template_kwargs",
    "add_generation_prompt",
    "add_special_tokens",
    "continue_final_message",
];

#[derive(Clone)]
pub struct Outgoing {
    pub endpoint: Endpoint,
    pub stream: bool,
    pub body: Arc<str>,
    /// All that affects the answer. `None` if asking again could give another.
    pub identity: Option<String>,
    pub choices: usize,
    pub estimated_input_tokens: usize,
    pub max_tokens: Option<usize>,
    /// aloft chose the body's wording, and so may choose another. A client's own wording is left alone.
    pub is_written_by_aloft: bool,
    /// Its `reasoning_effort` was Messages' `output_config.effort`, which a model that has no levels may ignore.
    pub(super) is_effort_optional: bool,
}

impl Envelope {
    /// `model` is the upstream's name for it. Responses and Messages are asked as chat completions, which
    /// every upstream has.
    pub fn forward(&self, model: &str) -> Result<(Outgoing, Box<dyn Render>), ApiError> {
        let (request, render) = match self.endpoint {
            Endpoint::Chat | Endpoint::Completions => {
                return Ok((self.outgoing(model), Box::new(reply::Reply::new(self))));
            }
            Endpoint::Embeddings | Endpoint::Rerank => {
                return Ok((self.outgoing(model), Box::new(retrieval::Reply::new(self))));
            }
            Endpoint::Responses => responses::translate(self, Images::Kept)?,
            Endpoint::Messages => anthropic::translate(self, Images::Kept)?,
        };
        let body = as_chat::body(self, &request);
        let is_effort_optional = self.body["output_config"]["effort"] == body["reasoning_effort"];
        let outgoing = Outgoing { is_effort_optional, ..Outgoing::new(Endpoint::Chat, model, body)? };
        Ok((outgoing, Box::new(translated::Translated::new(render, request.stop))))
    }

    fn outgoing(&self, model: &str) -> Outgoing {
        let mut fields = self.body.as_object().cloned().unwrap_or_default();
        let options = fields.shift_remove("stream_options").filter(Value::is_object);
        // These are aloft's tags, and OpenAI refuses them on an answer that it is not asked to store.
        fields.retain(|key, _| key != "stream" && (key != "metadata" || self.body["store"] == true));
        let mut body = Value::Object(fields);
        body["model"] = model.into();
        let is_repeatable =
            !self.endpoint.generates() || body["temperature"].as_f64() == Some(0.0) || body["seed"].is_u64();
        let identity = is_repeatable.then(|| {
            // The order within a schema or a tool can reach the model, so only the top level is sorted.
            if let Some(fields) = body.as_object_mut() {
                fields.sort_keys();
            }
            format!("{} {body}", self.endpoint.path())
        });

        let count = |key: &str| body[key].as_u64().map(|count| count.min(MAX_TOKENS) as usize);
        let prompts =
            body["prompt"].as_array().filter(|prompts| !prompts.iter().any(Value::is_number)).map_or(1, Vec::len);
        let choices = count("n").unwrap_or(1).saturating_mul(prompts).clamp(1, 1 << 16);
        let max_tokens =
            if self.endpoint.generates() { count("max_completion_tokens").or(count("max_tokens")) } else { Some(0) };
        let inputs = ["messages", "prompt", "input", "query", "documents"].map(|key| text_bytes(&body[key]));
        let tools = body.get("tools").map_or(0, |tools| tools.to_string().len());
        if self.stream {
            body["stream"] = true.into();
            body["stream_options"] = options.unwrap_or(json!({}));
            body["stream_options"]["include_usage"] = true.into();
        }
        let estimated_input_tokens = (inputs.iter().sum::<usize>() + tools).div_ceil(BYTES_PER_TOKEN);
        Outgoing {
            endpoint: self.endpoint,
            stream: self.stream,
            body: text(&body).into(),
            identity,
            choices,
            estimated_input_tokens,
            max_tokens,
            is_written_by_aloft: false,
            is_effort_optional: false,
        }
    }
}

impl Outgoing {
    /// A request that aloft has written. `body` is an object.
    pub fn new(endpoint: Endpoint, model: &str, mut body: Value) -> Result<Self, ApiError> {
        // The upstream's name for the model need not keep to the limits on aloft's names.
        body["model"] = "".into();
        Ok(Self { is_written_by_aloft: true, ..Envelope::of(endpoint, body)?.outgoing(model) })
    }

    /// Puts other servers' fields into this one's words, and refuses those that it would ignore.
    pub fn reword_for(&mut self, engine: EngineKind) -> Result<(), ApiError> {
        let mut body = parse(&self.body);
        extensions::reword(engine, self.endpoint, &mut body)?;
        self.body = text(&body).into();
        Ok(())
    }

    /// Sets vLLM's and SGLang's `cache_salt` and `priority`, in place of the client's. `salt` is given the client's own.
    pub fn set_salt_and_priority(&mut self, salt: impl FnOnce(Option<&str>) -> String, priority: i64) {
        let mut body = RawObject::parse(&self.body);
        body.set("cache_salt", salt(body.get::<String>("cache_salt").as_deref()));
        body.set("priority", priority);
        self.body = body.text().into();
    }

    /// A chat completion without its settings, for a server that is to count the prompt's tokens.
    pub fn prompt(&self) -> Value {
        let mut body = parse(&self.body);
        PROMPT_KEYS.into_iter().filter_map(|key| Some((key, remove(&mut body, key)?))).collect()
    }

    pub(super) fn edit(&mut self, change: impl FnOnce(&mut Value)) {
        let mut body = parse(&self.body);
        change(&mut body);
        self.body = text(&body).into();
    }
}

/// An image in a data URL costs far fewer tokens than its size suggests, and is left out.
pub(super) fn text_bytes(value: &Value) -> usize {
    match value {
        Value::String(text) if !text.starts_with("data:") => text.len(),
        Value::Number(_) => BYTES_PER_TOKEN,
        Value::Array(items) => items.iter().map(text_bytes).sum(),
        Value::Object(fields) => fields.values().map(text_bytes).sum(),
        _ => 0,
    }
}
