//! The forward pass of every decoder.

use aloft_checkpoint::{self as described, Architecture, Rope};
use aloft_types::TokenId;
use aloft_types::arithmetic::{Attending, Reach};
use aloft_types::model::{Chunk, LOGIT_ROWS, Model, ModelError, Pass, Work};
use candle_core::{Result, Tensor};

use crate::backend::Backend;
use crate::experts::Experts;
use crate::parts::{Loader, Mlp, Norm};

pub struct Decoder<B: Backend> {
    backend: B,
    architecture: Architecture,
    embedding: B::Matrix,
    embedding_scale: f32,
    ropes: Vec<Rope>,
    layers: Vec<Layer<B>>,
    final_norm: Norm<B>,
    head: Option<B::Matrix>,
}

/// See [`described::DecoderLayer`].
struct Layer<B: Backend> {
    attention_norm: Norm<B>,
    qkv: B::Matrix,
    head_norms: Option<[Norm<B>; 2]>,
    rope: Option<usize>,
    reach: Reach,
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
    pub fn load(mut loader: Loader<'_, B>, decoder: &described::Decoder, context: usize) -> Result<Self> {
        let architecture = &loader.checkpoint.architecture;
        Ok(Self {
            layers: decoder.layers.iter().map(|layer| Layer::load(&mut loader, layer)).collect::<Result<_>>()?,
            embedding: loader.matrix(&architecture.embedding)?,
            embedding_scale: decoder.embedding_scale,
            ropes: decoder.ropes.iter().map(|rope| rope.for_context(context)).collect(),
            head: decoder.head.as_ref().map(|head| loader.matrix(head)).transpose()?,
            final_norm: loader.norm(&decoder.final_norm)?,
            architecture: architecture.clone(),
            backend: loader.backend,
        })
    }

    fn pass(
        &mut self,
        chunks: &[Chunk<'_>],
        emit: &mut dyn FnMut(&[f32]),
        interrupt: &mut dyn FnMut() -> bool,
    ) -> Result<Pass> {
        let Self { backend, architecture, layers, .. } = self;
        let tokens: Vec<TokenId> = chunks.iter().flat_map(|chunk| chunk.tokens).copied().collect();
        let rotations =
            |rope: &Rope| chunks.iter().flat_map(Chunk::positions).flat_map(|at| rope.rotation(at)).collect();
        let (step, rotations): (_, Vec<Vec<f32>>) =
            (backend.prepare(chunks)?, self.ropes.iter().map(rotations).collect());

        let mut hidden = (backend.embed(&tokens, &self.embedding)? * f64::from(self.embedding_scale))?;
        for (index, layer) in layers.iter().enumerate() {
            if interrupt() {
                return Ok(Pass::Interrupted);
            }
            let (qkv, rotations) =
                (layer.qkv(backend, architecture, &hidden)?, layer.rope.map_or(&[][..], |rope| &rotations[rope]));
            let how = Attending { layer: index, reach: layer.reach, scale: architecture.attention_scale, rotations };
            let mut attended = backend.attend(&qkv, how, &step)?;
            // Once the last keys and values are stored, only the rows that give logits matter.
            if index == layers.len() - 1 {
                let wanted = wanted_rows(chunks);
                if wanted.is_empty() {
                    return Ok(Pass::Complete);
                }
                let wanted = Tensor::new(wanted, backend.device())?;
                (hidden, attended) = (hidden.index_select(&wanted, 0)?, attended.index_select(&wanted, 0)?);
            }
            hidden = layer.finish(backend, hidden, &attended)?;
        }

        let hidden = self.final_norm.apply(backend, &hidden)?;
        let (head, rows) = (self.head.as_ref().unwrap_or(&self.embedding), hidden.dim(0)?);
        for first in (0..rows).step_by(LOGIT_ROWS) {
            let logits = backend.matmul(&hidden.narrow(0, first, LOGIT_ROWS.min(rows - first))?, head)?;
            logits.flatten_all()?.to_vec1()?.chunks_exact(architecture.vocabulary).for_each(&mut *emit);
        }
        Ok(Pass::Complete)
    }
}

impl<B: Backend> Layer<B> {
    fn load(loader: &mut Loader<'_, B>, layer: &described::DecoderLayer) -> Result<Self> {
        Ok(Self {
            attention_norm: loader.norm(&layer.attention_norm)?,
            qkv: loader.matrix(&layer.qkv)?,
            head_norms: loader.norm_pair(layer.head_norms.as_ref())?,
            rope: layer.rope,
            reach: layer.reach,
            attention_output: loader.matrix(&layer.attention_output)?,
            mlp_norm: loader.norm(&layer.mlp_norm)?,
            feed_forward: match &layer.feed_forward {
                described::FeedForward::Dense(mlp) => FeedForward::Dense(loader.mlp(mlp)?),
                described::FeedForward::Sparse(experts) => FeedForward::Sparse(Experts::load(loader, experts)?),
            },
            output_norms: loader.norm_pair(layer.output_norms.as_ref())?,
        })
    }

    fn qkv(&self, backend: &B, architecture: &Architecture, hidden: &Tensor) -> Result<Tensor> {
        let qkv = backend.matmul(&self.attention_norm.apply(backend, hidden)?, &self.qkv)?;
        let Some([query_norm, key_norm]) = &self.head_norms else { return Ok(qkv) };
        let Architecture { query_heads, kv_heads, head_dim, .. } = *architecture;
        let heads = qkv.reshape((qkv.dim(0)?, (), head_dim))?;
        let take = |first: usize, count: usize| heads.narrow(1, first, count)?.contiguous();
        let queries = query_norm.apply(backend, &take(0, query_heads)?)?;
        let keys = key_norm.apply(backend, &take(query_heads, kv_heads)?)?;
        Tensor::cat(&[queries, keys, take(query_heads + kv_heads, kv_heads)?], 1)?.flatten_from(1)
    }

    /// All that follows attention.
    fn finish(&self, backend: &B, hidden: Tensor, attended: &Tensor) -> Result<Tensor> {
        let add = |sum: Tensor, input: &Tensor, matrix: &B::Matrix, which: usize| match &self.output_norms {
            Some(norms) => sum + norms[which].apply(backend, &backend.matmul(input, matrix)?)?,
            None => backend.add_matmul(sum, input, matrix),
        };
        let hidden = add(hidden, attended, &self.attention_output, 0)?;
        let input = self.mlp_norm.apply(backend, &hidden)?;
        match &self.feed_forward {
            FeedForward::Dense(Mlp { up, down }) => add(hidden, &backend.matmul(&input, up)?, down, 1),
            FeedForward::Sparse(experts) => experts.add_to(backend, hidden, &input),
        }
    }
}

impl<B: Backend> Model for Decoder<B> {
    fn forward(
        &mut self,
        chunks: &[Chunk<'_>],
        emit: &mut dyn FnMut(&[f32]),
        interrupt: &mut dyn FnMut() -> bool,
    ) -> std::result::Result<Pass, ModelError> {
        Ok(self.pass(chunks, emit, interrupt)?)
    }

    fn resize_cache(&mut self, kv_pages: usize) -> std::result::Result<(), ModelError> {
        Ok(self.backend.resize_cache(kv_pages)?)
    }

    fn work(&self) -> Work {
        self.architecture.work()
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
