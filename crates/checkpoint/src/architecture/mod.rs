//! A model's dimensions, blocks and tensor names, from its `config.json`.

mod config;
mod decoder;
mod encoder;
mod encodings;
mod families;
mod feed_forward;
mod keys;
mod linear_attention;
mod paging;
mod parts;
mod read;
mod readout;
mod rope;
mod stack;

use std::collections::HashSet;

use aloft_types::model::Work;
use aloft_types::{BatchLimits, Task};

pub use config::KvHeads;
pub use encodings::Encodings;
pub use feed_forward::{Branches, Experts, FeedForward, SigmoidRouting};
pub use linear_attention::LinearAttention;
pub use paging::{KvPlace, Paging};
pub use parts::{Linear, Mlp, NameAndShape, Norm, Role};
pub use readout::{Pooling, Readout, Stage};
pub use rope::Rope;
pub use stack::{Attention, Layer, LayerInputs, Mixer, Scoring, Stack};

pub(crate) use decoder::{EMBEDDING, HEAD};

use crate::tensors::Storage;

#[derive(Debug, Clone, PartialEq)]
pub struct Architecture {
    /// Its `model_type`.
    pub family: &'static str,
    pub vocabulary: usize,
    pub hidden: usize,
    pub query_heads: usize,
    pub max_context: usize,
    pub embedding: Linear,
    pub stack: Stack,
    pub body: Body,
    /// Keys of its config that aloft does not know.
    pub ignored_keys: Vec<String>,
    pub(crate) storage: Storage,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Body {
    Decoder(Decoder),
    Encoder(Box<Encoder>),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Decoder {
    /// `None` when the embedding serves as the output matrix too.
    pub head: Option<Linear>,
    /// Logits approach this, along a `tanh`.
    pub logit_cap: Option<f32>,
}

/// A model that reads each text whole, and makes an embedding or a score of it.
#[derive(Debug, Clone, PartialEq)]
pub struct Encoder {
    pub positions: Option<Linear>,
    /// The row of `positions` for a text's first token.
    pub first_position: usize,
    pub segments: Option<Linear>,
    pub readout: Readout,
}

impl Architecture {
    pub fn task(&self) -> Task {
        match &self.body {
            Body::Decoder(_) => Task::Generate,
            Body::Encoder(encoder) if encoder.readout.is_score => Task::Rerank,
            Body::Encoder(_) => Task::Embed,
        }
    }

    pub fn embedding_width(&self) -> usize {
        if let Body::Encoder(encoder) = &self.body { encoder.readout.width(self.hidden) } else { self.hidden }
    }

    pub fn linears(&self) -> Vec<&Linear> {
        let mut linears = self.stack.linears();
        match &self.body {
            Body::Decoder(decoder) => linears.extend(&decoder.head),
            Body::Encoder(own) => {
                linears.extend(own.positions.iter().chain(&own.segments).chain(own.readout.linears()))
            }
        }
        linears.push(&self.embedding);
        linears
    }

    /// Those that a file may have quantized.
    pub(crate) fn linears_mut(&mut self) -> Vec<&mut Linear> {
        let head = if let Body::Decoder(decoder) = &mut self.body { decoder.head.as_mut() } else { None };
        self.stack.linears_mut().into_iter().chain(head).chain([&mut self.embedding]).collect()
    }

    /// Gives a decoder an output matrix of its own.
    pub(crate) fn untie(&mut self) {
        if let Body::Decoder(decoder) = &mut self.body {
            decoder.head = Some(Linear::table(HEAD, self.vocabulary, self.hidden, Role::Logits));
            self.embedding.role = Role::Ordinary;
        }
    }

    /// Every tensor that the model needs, once each.
    pub fn tensors(&self) -> Vec<NameAndShape> {
        let mut tensors: Vec<_> =
            self.linears().into_iter().flat_map(|linear| linear.weights().chain(linear.biases())).collect();
        tensors.extend(self.stack.vectors());
        if let Body::Encoder(encoder) = &self.body {
            tensors.extend(encoder.readout.vectors());
        }
        let mut seen = HashSet::new();
        tensors.retain(|(name, _)| seen.insert(name.clone()));
        tensors
    }

    pub fn parameters(&self) -> u64 {
        self.linears().into_iter().map(Linear::size).sum()
    }

    /// Of the norms, biases and convolutions, which are always f32.
    pub(crate) fn vector_bytes(&self) -> u64 {
        let lengths = self.tensors().into_iter().filter(|(_, shape)| shape.len() == 1).map(|(_, shape)| shape[0]);
        let taps = self.stack.linear_attentions().map(|layer| layer.heads.channels() * layer.heads.taps);
        4 * lengths.chain(taps).sum::<usize>() as u64
    }

    /// An encoder's step must hold its longest input.
    pub fn batch(&self, asked: BatchLimits, context: usize) -> BatchLimits {
        match self.body {
            Body::Decoder(_) => asked,
            Body::Encoder(_) => BatchLimits { tokens: asked.tokens.max(context), ..asked },
        }
    }

    /// For sequences of up to `context`.
    pub fn ropes(&self, context: usize) -> Vec<Rope> {
        self.stack.ropes.iter().map(|rope| rope.for_context(context)).collect()
    }

    /// Whether a `context` this long changes the answers to short prompts too.
    pub fn is_stretched(&self, context: usize) -> bool {
        self.stack.ropes.iter().any(|rope| rope.is_stretched(context))
    }

    /// Whether a GPU can run it at a precision other than f32. Its kernels keep one shape of heads, and each layer its own.
    pub fn has_gpu_kernels(&self) -> bool {
        let heads = self.stack.first_attention().kv_heads;
        self.stack.attentions().all(|attention| attention.stores && attention.kv_heads == heads)
            && self.stack.layers.iter().all(|layer| layer.scale.is_none())
    }

    /// The parts that a GPU runs on plain operations, for sequences of up to `context`.
    pub fn slow_on_gpu(&self, context: usize) -> Vec<&'static str> {
        let layers = || self.stack.layers.iter();
        let attention = self.stack.attentions().any(|attention| !attention.has_gpu_kernel(context));
        let linear = self.stack.linear_attentions().next().map(|_| "linear attention");
        let experts =
            layers().filter_map(|layer| layer.feed_forward.experts()).any(|experts| !experts.has_gpu_kernels());
        [attention.then_some("attention"), linear, experts.then_some("routing of experts")]
            .into_iter()
            .flatten()
            .collect()
    }

    pub fn work(&self) -> Work {
        let Stack { layers, layer_inputs, .. } = &self.stack;
        let projection = layer_inputs.as_ref().map_or(0, |inputs| inputs.projection.size());
        Work {
            per_token: layers.iter().map(Layer::work).sum::<u64>() + projection,
            per_attended_position: self.stack.attentions().map(|attention| 2 * attention.output.inputs as u64).sum(),
            per_logit_row: if self.task() == Task::Generate { self.embedding.size() } else { 0 },
        }
    }
}
