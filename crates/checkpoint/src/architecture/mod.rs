//! A model's dimensions, blocks and tensor names, from its `config.json`.

mod config;
mod decoder;
mod encoder;
mod encodings;
mod families;
mod parts;
mod rope;

use aloft_types::model::Work;
use aloft_types::{BatchLimits, Task};
use serde_json::Value;

pub use decoder::{Decoder, DecoderLayer, Experts, FeedForward};
pub use encoder::{Encoder, EncoderLayer, Output, Pooling};
pub use encodings::Encodings;
pub use parts::{Linear, Mlp, NameAndShape, Norm, Role};
pub use rope::Rope;

pub(crate) use config::MAX_EXPERTS;
pub(crate) use encoder::{MODULES, POOLING, SENTENCE_CONFIG};

use config::Config;
use families::FAMILIES;

#[derive(Debug, Clone, PartialEq)]
pub struct Architecture {
    /// Its `model_type`.
    pub family: &'static str,
    pub vocabulary: usize,
    pub hidden: usize,
    pub query_heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub max_context: usize,
    pub attention_scale: f32,
    pub embedding: Linear,
    pub body: Body,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Body {
    Decoder(Box<Decoder>),
    Encoder(Box<Encoder>),
}

impl Architecture {
    pub fn from_config(config: Value) -> Result<Self, String> {
        let model_type = config["model_type"].as_str().ok_or("it names no `model_type`")?;
        if let Some(family) = FAMILIES.iter().find(|family| family.model_type == model_type) {
            let config = Config::read(config, family.defaults)?;
            let (embedding, decoder) = decoder::describe(&config, family)?;
            Ok(Self::new(&config, family.model_type, embedding, Body::Decoder(Box::new(decoder))))
        } else if let Some(family) = encoder::FAMILIES.into_iter().find(|&family| family == model_type) {
            let config = Config::read(config, encoder::DEFAULTS)?;
            let (embedding, encoder) = encoder::describe(&config, family)?;
            let max_context = config.max_position_embeddings - encoder.first_position;
            Ok(Self { max_context, ..Self::new(&config, family, embedding, Body::Encoder(Box::new(encoder))) })
        } else {
            Err(unsupported(model_type, FAMILIES.iter().map(|family| family.model_type).chain(encoder::FAMILIES)))
        }
    }

    fn new(config: &Config, family: &'static str, embedding: Linear, body: Body) -> Self {
        Self {
            family,
            vocabulary: config.vocab_size,
            hidden: config.hidden_size,
            query_heads: config.num_attention_heads,
            kv_heads: config.kv_heads(),
            head_dim: config.head_dim(),
            max_context: config.max_position_embeddings,
            attention_scale: config.decoder.query_pre_attn_scalar.unwrap_or(config.head_dim() as f32).sqrt().recip(),
            embedding,
            body,
        }
    }

    pub fn task(&self) -> Task {
        match &self.body {
            Body::Decoder(_) => Task::Generate,
            Body::Encoder(encoder) if matches!(encoder.output, Output::Embedding { .. }) => Task::Embed,
            Body::Encoder(_) => Task::Rerank,
        }
    }

    pub fn linears(&self) -> Vec<&Linear> {
        let mut linears = match &self.body {
            Body::Decoder(decoder) => decoder.linears(),
            Body::Encoder(encoder) => encoder.linears(),
        };
        linears.push(&self.embedding);
        linears
    }

    /// Every tensor that the model needs.
    pub fn tensors(&self) -> Vec<NameAndShape> {
        let norms = match &self.body {
            Body::Decoder(decoder) => decoder.norms(),
            Body::Encoder(encoder) => encoder.norms(),
        };
        let matrices = self.linears().into_iter().flat_map(|linear| linear.weights().chain(linear.biases()));
        matrices.chain(norms.into_iter().flat_map(|norm| [norm.weight()].into_iter().chain(norm.bias()))).collect()
    }

    pub fn parameters(&self) -> u64 {
        self.linears().into_iter().map(Linear::size).sum()
    }

    /// Of the norms and biases, which are always f32.
    pub(crate) fn vector_bytes(&self) -> u64 {
        self.tensors().iter().filter(|(_, shape)| shape.len() == 1).map(|(_, shape)| 4 * shape[0] as u64).sum()
    }

    /// An encoder's keys and values are needed for one layer at a time.
    pub fn kv_layers(&self) -> usize {
        match &self.body {
            Body::Decoder(decoder) => decoder.layers.len(),
            Body::Encoder(_) => 1,
        }
    }

    /// An encoder's step must hold its longest input.
    pub fn batch(&self, asked: BatchLimits, context: usize) -> BatchLimits {
        match self.body {
            Body::Decoder(_) => asked,
            Body::Encoder(_) => BatchLimits { tokens: asked.tokens.max(context), ..asked },
        }
    }

    /// For sequences of up to `context`. An encoder has none.
    pub fn ropes(&self, context: usize) -> Vec<Rope> {
        match &self.body {
            Body::Decoder(decoder) => decoder.ropes.iter().map(|rope| rope.for_context(context)).collect(),
            Body::Encoder(_) => Vec::new(),
        }
    }

    /// Whether a `context` this long changes the answers to short prompts too.
    pub fn is_stretched(&self, context: usize) -> bool {
        matches!(&self.body, Body::Decoder(decoder) if decoder.ropes.iter().any(|rope| rope.is_stretched(context)))
    }

    pub fn work(&self) -> Work {
        let (layers, per_token, per_logit_row) = match &self.body {
            Body::Decoder(decoder) => {
                (decoder.layers.len(), decoder.layers.iter().map(DecoderLayer::work).sum(), self.embedding.size())
            }
            Body::Encoder(encoder) => {
                (encoder.layers.len(), encoder.layers.iter().flat_map(EncoderLayer::linears).map(Linear::size).sum(), 0)
            }
        };
        Work { per_token, per_attended_position: (2 * layers * self.query_heads * self.head_dim) as u64, per_logit_row }
    }
}

pub(crate) fn unsupported<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> String {
    format!(
        "the `{name}` architecture is not supported; aloft runs {}\n  help: set `engine = \"vllm\"` for this model, or `engine = \"llama-server\"` for a GGUF file",
        known.collect::<Vec<_>>().join(", ")
    )
}
