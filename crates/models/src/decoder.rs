//! The forward pass of every decoder.

use aloft_checkpoint as described;
use aloft_types::TokenId;
use aloft_types::draw::Reader;
use aloft_types::model::{Chunk, Model, ModelError, Pass, Work};
use candle_core::{Result, Tensor};

use crate::backend::{Attention, Backend, Interrupt, emit_logits};
use crate::experts::Experts;
use crate::parts::{Loader, Mlp, Norm};

pub struct Decoder<B: Backend> {
    backend: B,
    stack: Stack<B>,
    head: Option<B::Matrix>,
    work: Work,
}

/// All that comes before the logits.
struct Stack<B: Backend> {
    embedding: B::Matrix,
    embedding_scale: f32,
    layers: Vec<Layer<B>>,
    final_norm: Norm<B>,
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
    Sparse(Experts<B>),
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
        };
        let head = decoder.head.as_ref().map(|head| loader.matrix(head)).transpose()?;
        Ok(Self { backend: loader.backend, stack, head, work: architecture.work() })
    }

    /// `finish` is given the rows that logits are wanted of, and the matrix that makes them.
    fn pass(
        &mut self,
        chunks: &[Chunk<'_>],
        interrupt: Interrupt<'_>,
        finish: impl FnOnce(&B, &Tensor, &B::Matrix) -> Result<()>,
    ) -> Result<Pass> {
        let Self { backend, stack, head, .. } = self;
        let step = backend.prepare(chunks)?;
        let hidden =
            backend.run(&|backend, step, interrupt| stack.run(backend, chunks, step, interrupt), &step, interrupt)?;
        match &hidden {
            Some(hidden) if hidden.dim(0)? > 0 => finish(backend, hidden, head.as_ref().unwrap_or(&stack.embedding))?,
            // Nothing is read back, but the time that the device takes is still this step's.
            _ => backend.device().synchronize()?,
        }
        Ok(if hidden.is_some() { Pass::Complete } else { Pass::Interrupted })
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
        let tokens: Vec<TokenId> = chunks.iter().flat_map(|chunk| chunk.tokens).copied().collect();
        let norm_before = |index: usize| self.layers.get(index).map_or(&self.final_norm, |layer| &layer.attention_norm);
        let mut sum = backend.embed_step(&tokens, step, &self.embedding, self.embedding_scale)?;
        let mut normed = backend.norm(&sum, norm_before(0))?;
        for (index, layer) in self.layers.iter().enumerate() {
            if interrupt() {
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
                (sum, attended) = (sum.index_select(&wanted, 0)?, attended.index_select(&wanted, 0)?);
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
                described::FeedForward::Sparse(experts) => FeedForward::Sparse(Experts::load(loader, experts)?),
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
                let sum = experts.add_to(backend, sum, &input)?;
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
        Ok(self.pass(chunks, interrupt, |backend, hidden, head| emit_logits(backend, hidden, head, emit))?)
    }

    fn step(
        &mut self,
        chunks: &[Chunk<'_>],
        reader: &mut dyn Reader,
        interrupt: Interrupt<'_>,
    ) -> std::result::Result<Pass, ModelError> {
        Ok(self.pass(chunks, interrupt, |backend, hidden, head| backend.deliver(hidden, head, reader))?)
    }

    fn resize_cache(&mut self, kv_pages: usize) -> std::result::Result<(), ModelError> {
        Ok(self.backend.resize_cache(kv_pages)?)
    }

    fn is_lost(&self) -> bool {
        self.backend.is_lost()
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
