//! The forward pass of every decoder.

use std::cell::Cell;

use aloft_checkpoint as described;
use aloft_types::TokenId;
use aloft_types::model::{Chunk, LOGIT_ROWS, Model, ModelError, Pass, Work};
use candle_core::{Result, Tensor};

use crate::backend::{Attention, Backend, Interrupt, Layers, Loader, Norm, is_lost};
use crate::parts::Mlp;

pub struct Decoder<B: Backend> {
    stack: Stack<B>,
    head: Option<B::Matrix>,
    work: Work,
    /// Last, so that a GPU's memory is given back after the weights have been dropped.
    pub backend: B,
}

/// All that comes before the logits.
struct Stack<B: Backend> {
    embedding: B::Matrix,
    embedding_scale: f32,
    layers: Vec<Layer<B>>,
    final_norm: Norm<B>,
    /// The layer that an interrupted step had come to, with its sum and the norm of that.
    suspended: Cell<Option<(usize, [Tensor; 2])>>,
}

/// See [`described::DecoderLayer`].
struct Layer<B: Backend> {
    attention_norm: Norm<B>,
    qkv: B::Matrix,
    attention: Attention<B>,
    attention_output: B::Matrix,
    mlp_norm: Norm<B>,
    feed_forward: FeedForward<B>,
    output_norms: Option<[Norm<B>; 2]>,
}

enum FeedForward<B: Backend> {
    Dense(Mlp<B>),
    Sparse(B::Experts),
}

impl<B: Backend> Decoder<B> {
    pub fn load(mut loader: Loader<'_, B>, decoder: &described::Decoder) -> Result<Self> {
        let architecture = &loader.checkpoint.architecture;
        let layers = decoder.layers.iter().enumerate().map(|(index, layer)| Layer::load(&mut loader, index, layer));
        let stack = Stack {
            layers: layers.collect::<Result<_>>()?,
            embedding: loader.matrix(&architecture.embedding)?,
            embedding_scale: decoder.embedding_scale,
            final_norm: loader.norm(&decoder.final_norm)?,
            suspended: Cell::new(None),
        };
        let head = decoder.head.as_ref().map(|head| loader.matrix(head)).transpose()?;
        Ok(Self { backend: loader.backend, stack, head, work: architecture.work() })
    }

    /// The rows that logits are wanted of. `None` if it was interrupted.
    pub fn hidden(&mut self, chunks: &[Chunk<'_>], interrupt: Interrupt<'_>) -> Result<Option<Tensor>> {
        self.stack.suspended.set(None);
        self.remaining_layers(chunks, interrupt)
    }

    fn remaining_layers(&mut self, chunks: &[Chunk<'_>], interrupt: Interrupt<'_>) -> Result<Option<Tensor>> {
        let step = self.backend.prepare(chunks)?;
        let hidden = self.with_layers(chunks, |backend, layers| backend.run(layers, &step, interrupt))?;
        if hidden.is_none() {
            // The time that the device has already been asked for is still this step's.
            self.backend.device().synchronize()?;
        }
        Ok(hidden)
    }

    pub fn with_layers<T>(&mut self, chunks: &[Chunk<'_>], take: impl FnOnce(&mut B, Layers<'_, B>) -> T) -> T {
        take(&mut self.backend, &|backend, step, interrupt| self.stack.run(backend, chunks, step, interrupt))
    }

    /// The matrix that makes logits.
    pub fn head(&self) -> &B::Matrix {
        self.head.as_ref().unwrap_or(&self.stack.embedding)
    }

    /// It waits for the device even if there are no rows.
    fn emit_logits(&self, hidden: &Tensor, emit: &mut dyn FnMut(&[f32])) -> Result<()> {
        let rows = hidden.dim(0)?;
        for first in (0..rows).step_by(LOGIT_ROWS) {
            let logits = self.backend.matmul(&hidden.narrow(0, first, LOGIT_ROWS.min(rows - first))?, self.head())?;
            logits.flatten_all()?.to_vec1()?.chunks_exact(logits.dim(1)?).for_each(&mut *emit);
        }
        self.backend.device().synchronize()
    }
}

impl<B: Backend> Stack<B> {
    fn run(
        &self,
        backend: &mut B,
        chunks: &[Chunk<'_>],
        step: &B::Step,
        interrupt: Interrupt<'_>,
    ) -> Result<Option<Tensor>> {
        let norm_before = |index: usize| self.layers.get(index).map_or(&self.final_norm, |layer| &layer.attention_norm);
        let (first, [mut sum, mut normed]) = match self.suspended.take() {
            Some(suspended) => suspended,
            None => {
                let tokens: Vec<TokenId> = chunks.iter().flat_map(|chunk| chunk.tokens).copied().collect();
                let sum = backend.embed_step(&tokens, step, &self.embedding, self.embedding_scale)?;
                (0, backend.norm(&sum, norm_before(0)).map(|normed| [sum, normed])?)
            }
        };
        for (index, layer) in self.layers.iter().enumerate().skip(first) {
            if interrupt() {
                self.suspended.set(Some((index, [sum, normed])));
                return Ok(None);
            }
            let mut attended = backend.attend(&backend.matmul(&normed, &layer.qkv)?, &layer.attention, step)?;
            // Once the last keys and values are stored, only the rows that give logits matter.
            if index == self.layers.len() - 1 && chunks.iter().any(|chunk| chunk.logits < chunk.tokens.len()) {
                let wanted = wanted_rows(chunks);
                if wanted.is_empty() {
                    return normed.narrow(0, 0, 0).map(Some);
                }
                let wanted = Tensor::new(wanted, backend.device())?;
                sum = sum.index_select(&wanted, 0)?;
                attended = attended.index_select(&wanted, 0)?;
            }
            [sum, normed] = layer.finish(backend, sum, &attended, norm_before(index + 1))?;
        }
        Ok(Some(normed))
    }
}

impl<B: Backend> Layer<B> {
    fn load(loader: &mut Loader<'_, B>, index: usize, layer: &described::DecoderLayer) -> Result<Self> {
        Ok(Self {
            attention_norm: loader.norm(&layer.attention_norm)?,
            qkv: loader.matrix(&layer.qkv)?,
            attention: Attention {
                layer: index,
                reach: layer.reach,
                scale: loader.checkpoint.architecture.attention_scale,
                rope: layer.rope,
                head_norms: loader.norm_pair(layer.head_norms.as_ref())?,
            },
            attention_output: loader.matrix(&layer.attention_output)?,
            mlp_norm: loader.norm(&layer.mlp_norm)?,
            feed_forward: match &layer.feed_forward {
                described::FeedForward::Dense(mlp) => FeedForward::Dense(loader.mlp(mlp)?),
                described::FeedForward::Sparse(experts) => FeedForward::Sparse(B::load_experts(loader, experts)?),
            },
            output_norms: loader.norm_pair(layer.output_norms.as_ref())?,
        })
    }

    /// All that follows attention. It returns the sum, and the `next` norm of that.
    fn finish(&self, backend: &B, sum: Tensor, attended: &Tensor, next: &Norm<B>) -> Result<[Tensor; 2]> {
        let own = |which: usize| self.output_norms.as_ref().map(|norms| &norms[which]);
        let [sum, input] = backend.add_and_norm(sum, (attended, &self.attention_output), own(0), &self.mlp_norm)?;
        match &self.feed_forward {
            FeedForward::Dense(Mlp { up, down }) => {
                backend.add_and_norm(sum, (&backend.matmul(&input, up)?, down), own(1), next)
            }
            FeedForward::Sparse(experts) => {
                let sum = backend.add_experts(sum, &input, experts)?;
                backend.norm(&sum, next).map(|normed| [sum, normed])
            }
        }
    }
}

impl<B: Backend> Model for Decoder<B> {
    fn forward(
        &mut self,
        chunks: &[Chunk<'_>],
        emit: &mut dyn FnMut(&[f32]),
        interrupt: Interrupt<'_>,
    ) -> std::result::Result<Pass, ModelError> {
        self.stack.suspended.set(None);
        self.resume(chunks, emit, interrupt)
    }

    fn resume(
        &mut self,
        chunks: &[Chunk<'_>],
        emit: &mut dyn FnMut(&[f32]),
        interrupt: Interrupt<'_>,
    ) -> std::result::Result<Pass, ModelError> {
        let Some(hidden) = self.remaining_layers(chunks, interrupt)? else { return Ok(Pass::Suspended) };
        self.emit_logits(&hidden, emit)?;
        Ok(Pass::Complete)
    }

    fn resize_cache(&mut self, kv_pages: usize) -> std::result::Result<(), ModelError> {
        Ok(self.backend.resize_cache(kv_pages)?)
    }

    fn is_lost(&self) -> bool {
        is_lost(self.backend.device())
    }

    fn work(&self) -> Work {
        self.work
    }
}

fn wanted_rows(chunks: &[Chunk<'_>]) -> Vec<u32> {
    let (mut rows, mut end) = (Vec::new(), 0);
    for chunk in chunks {
        end += chunk.tokens.len() as u32;
        rows.extend(end - chunk.logits as u32..end);
    }
    rows
}
