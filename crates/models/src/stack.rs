//! The layers of every model, from a step's embeddings to its last norm.

use std::cell::Cell;
use std::f64::consts::FRAC_1_SQRT_2;

use aloft_checkpoint::{self as described, Architecture};
use aloft_types::TokenId;
use aloft_types::model::{Chunk, SECOND_SEGMENT};
use candle_core::{Result, Tensor};

use crate::backend::{Backend, Interrupt, Loader, Norm};
use crate::layer::{Layer, Rows};

pub struct Stack<B: Backend> {
    pub embedding: B::Matrix,
    pub embedding_scale: f32,
    input_norm: Option<Norm<B>>,
    layer_inputs: Option<LayerInputs<B>>,
    layers: Vec<Layer<B>>,
    final_norm: Norm<B>,
    /// The layer that an interrupted step had come to, and its rows.
    suspended: Cell<Option<(usize, Rows)>>,
}

/// See [`described::LayerInputs`].
struct LayerInputs<B: Backend> {
    table: B::Matrix,
    projection: B::Matrix,
    norm: Norm<B>,
    width: usize,
}

/// One step, as the layers see it.
pub struct Step<'a, B: Backend> {
    pub chunks: &'a [Chunk<'a>],
    pub prepared: &'a B::Step,
    /// It is given the step's tokens.
    pub embed: &'a dyn Fn(&B, &[TokenId]) -> Result<Tensor>,
    /// Only the rows that give logits are wanted.
    pub drops_rows: bool,
}

impl<B: Backend> Stack<B> {
    pub fn load(loader: &mut Loader<'_, B>) -> Result<Self> {
        let Architecture { embedding, stack, .. } = &loader.checkpoint.architecture;
        Ok(Self {
            layers: stack.layers.iter().map(|layer| Layer::load(loader, layer)).collect::<Result<_>>()?,
            embedding: loader.matrix(embedding)?,
            embedding_scale: stack.embedding_scale,
            input_norm: loader.optional_norm(stack.input_norm.as_ref())?,
            layer_inputs: stack.layer_inputs.as_ref().map(|inputs| LayerInputs::load(loader, inputs)).transpose()?,
            final_norm: loader.norm(&stack.final_norm)?,
            suspended: Cell::new(None),
        })
    }

    pub fn forget_suspended(&self) {
        self.suspended.set(None);
    }

    /// It goes on with a step that was interrupted, if there is one. `None` if it is interrupted.
    pub fn run(&self, backend: &mut B, step: &Step<'_, B>, interrupt: Interrupt<'_>) -> Result<Option<Tensor>> {
        backend.adapters().select(step.chunks, |chunk| chunk.tokens.len());
        let (first, mut rows) = match self.suspended.take() {
            Some(suspended) => suspended,
            None => (0, self.first_rows(backend, step)?),
        };
        for (index, layer) in self.layers.iter().enumerate().skip(first) {
            if interrupt() {
                self.suspended.set(Some((index, rows)));
                return Ok(None);
            }
            let mut attended = layer.mixer.mix(backend, &rows.normed, step.prepared)?;
            // Once the last keys and values are stored, only the rows that give logits matter.
            let is_last = index == self.layers.len() - 1;
            if is_last && step.drops_rows && step.chunks.iter().any(|chunk| chunk.logits < chunk.tokens.len()) {
                let wanted = wanted_rows(step.chunks);
                backend.adapters().select(step.chunks, |chunk| chunk.logits);
                if wanted.is_empty() {
                    return rows.normed.narrow(0, 0, 0).map(Some);
                }
                let wanted = Tensor::new(wanted, backend.device())?;
                rows.sum = rows.sum.index_select(&wanted, 0)?;
                rows.layer_inputs = rows.layer_inputs.map(|inputs| inputs.index_select(&wanted, 0)).transpose()?;
                attended = attended.index_select(&wanted, 0)?;
            }
            let own_input =
                rows.layer_inputs.as_ref().map(|inputs| inputs.narrow(1, index, 1)?.squeeze(1)).transpose()?;
            [rows.sum, rows.normed] =
                layer.finish(backend, rows.sum, &attended, own_input, self.norm_before(index + 1))?;
        }
        Ok(Some(rows.normed))
    }

    fn first_rows(&self, backend: &B, step: &Step<'_, B>) -> Result<Rows> {
        let tokens: Vec<TokenId> =
            step.chunks.iter().flat_map(|chunk| chunk.tokens).map(|token| token & !SECOND_SEGMENT).collect();
        let embedded = (step.embed)(backend, &tokens)?;
        let layer_inputs =
            self.layer_inputs.as_ref().map(|inputs| inputs.of(backend, &tokens, &embedded)).transpose()?;
        let sum = self.input_norm.as_ref().map_or(Ok(embedded.clone()), |norm| backend.norm(&embedded, norm))?;
        let normed = self.norm_before(0).map_or(Ok(sum.clone()), |norm| backend.norm(&sum, norm))?;
        Ok(Rows { sum, normed, layer_inputs })
    }

    fn norm_before(&self, index: usize) -> Option<&Norm<B>> {
        self.layers.get(index).map_or(Some(&self.final_norm), |layer| layer.attention_norm.as_ref())
    }
}

impl<B: Backend> LayerInputs<B> {
    fn load(loader: &mut Loader<'_, B>, inputs: &described::LayerInputs) -> Result<Self> {
        let (table, projection) = (loader.matrix(&inputs.table)?, loader.matrix(&inputs.projection)?);
        Ok(Self { table, projection, norm: loader.norm(&inputs.norm)?, width: inputs.norm.width })
    }

    /// As `[row, layer, dimension]`.
    fn of(&self, backend: &B, tokens: &[TokenId], embedded: &Tensor) -> Result<Tensor> {
        let shape = (tokens.len(), (), self.width);
        let looked_up = (backend.embed(tokens, &self.table)? * (self.width as f64).sqrt())?;
        let projected = (backend.matmul(embedded, &self.projection)? / (embedded.dim(1)? as f64).sqrt())?;
        (backend.norm(&projected.reshape(shape)?, &self.norm)? + looked_up.reshape(shape)?)? * FRAC_1_SQRT_2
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
