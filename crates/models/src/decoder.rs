//! The forward pass.

use aloft_checkpoint::{Architecture, Checkpoint};
use aloft_types::TokenId;
use aloft_types::model::{Chunk, LOGIT_ROWS, Model, ModelError, Pass, Work};
use candle_core::{Result, Tensor};

use crate::backend::{Backend, read_all};

pub struct Decoder<B: Backend> {
    backend: B,
    architecture: Architecture,
    embedding: B::Matrix,
    layers: Vec<Layer<B>>,
    final_norm: Tensor,
    head: Option<B::Matrix>,
}

struct Layer<B: Backend> {
    attention_norm: Tensor,
    qkv: B::Matrix,
    attention_output: B::Matrix,
    mlp_norm: Tensor,
    gate_up: B::Matrix,
    down: B::Matrix,
}

impl<B: Backend> Decoder<B> {
    pub fn load(mut backend: B, checkpoint: &Checkpoint) -> Result<Self> {
        let Checkpoint { architecture, tensors, .. } = checkpoint;
        let device = backend.device().clone();
        let norm = |name: &String| {
            let values = read_all(tensors, [(name.clone(), vec![architecture.hidden])].into_iter())?;
            Tensor::from_vec(values, architecture.hidden, &device)
        };
        let mut matrix = |linear| backend.load(linear, tensors);
        let mut layers = Vec::new();
        for layer in &architecture.layers {
            layers.push(Layer {
                attention_norm: norm(&layer.attention_norm)?,
                qkv: matrix(&layer.qkv)?,
                attention_output: matrix(&layer.attention_output)?,
                mlp_norm: norm(&layer.mlp_norm)?,
                gate_up: matrix(&layer.gate_up)?,
                down: matrix(&layer.down)?,
            });
        }
        Ok(Self {
            layers,
            embedding: matrix(&architecture.embedding)?,
            head: architecture.head.as_ref().map(matrix).transpose()?,
            final_norm: norm(&architecture.final_norm)?,
            architecture: architecture.clone(),
            backend,
        })
    }

    fn pass(
        &mut self,
        chunks: &[Chunk<'_>],
        emit: &mut dyn FnMut(&[f32]),
        interrupt: &mut dyn FnMut() -> bool,
    ) -> Result<Pass> {
        let Self { backend, architecture, layers, .. } = self;
        let epsilon = architecture.norm_epsilon;
        let tokens: Vec<TokenId> = chunks.iter().flat_map(|chunk| chunk.tokens).copied().collect();
        let positions = chunks.iter().flat_map(Chunk::positions);
        let step = backend.prepare(chunks, positions.flat_map(|at| architecture.rope.rotation(at)).collect())?;

        let mut hidden = backend.embed(&tokens, &self.embedding)?;
        for (index, layer) in layers.iter().enumerate() {
            if interrupt() {
                return Ok(Pass::Interrupted);
            }
            let qkv = backend.matmul(&backend.rms_norm(&hidden, &layer.attention_norm, epsilon)?, &layer.qkv)?;
            let mut attended = backend.attend(&qkv, index, &step)?;
            // Once the last keys and values are stored, only the rows that give logits matter.
            if index == layers.len() - 1 {
                let wanted = wanted_rows(chunks);
                if wanted.is_empty() {
                    return Ok(Pass::Complete);
                }
                let wanted = Tensor::new(wanted, backend.device())?;
                (hidden, attended) = (hidden.index_select(&wanted, 0)?, attended.index_select(&wanted, 0)?);
            }
            hidden = backend.add_matmul(hidden, &attended, &layer.attention_output)?;
            let gated = backend.matmul(&backend.rms_norm(&hidden, &layer.mlp_norm, epsilon)?, &layer.gate_up)?;
            hidden = backend.add_matmul(hidden, &gated, &layer.down)?;
        }

        let hidden = backend.rms_norm(&hidden, &self.final_norm, epsilon)?;
        let (head, rows) = (self.head.as_ref().unwrap_or(&self.embedding), hidden.dim(0)?);
        for first in (0..rows).step_by(LOGIT_ROWS) {
            let logits = backend.matmul(&hidden.narrow(0, first, LOGIT_ROWS.min(rows - first))?, head)?;
            logits.flatten_all()?.to_vec1()?.chunks_exact(architecture.vocabulary).for_each(&mut *emit);
        }
        Ok(Pass::Complete)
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
