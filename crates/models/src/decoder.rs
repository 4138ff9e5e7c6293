//! A model that generates: its layers, and then its logits.

use aloft_checkpoint as described;
use aloft_types::TokenId;
use aloft_types::model::{Chunk, KvLayout, LOGIT_ROWS, Model, ModelError, Pass, Work};
use candle_core::{Result, Tensor};

use crate::backend::{Backend, Interrupt, Layers, Loader, is_lost};
use crate::stack::{Stack, Step};

pub struct Decoder<B: Backend> {
    stack: Stack<B>,
    head: Option<B::Matrix>,
    logit_cap: Option<f32>,
    work: Work,
    /// Last, so that a GPU's memory is given back after the weights have been dropped.
    pub backend: B,
}

impl<B: Backend> Decoder<B> {
    pub fn load(mut loader: Loader<'_, B>, decoder: &described::Decoder) -> Result<Self> {
        Ok(Self {
            stack: Stack::load(&mut loader)?,
            head: decoder.head.as_ref().map(|head| loader.matrix(head)).transpose()?,
            logit_cap: decoder.logit_cap,
            work: loader.checkpoint.architecture.work(),
            backend: loader.backend,
        })
    }

    /// The rows that logits are wanted of. `None` if it was interrupted.
    pub fn hidden(&mut self, chunks: &[Chunk<'_>], interrupt: Interrupt<'_>) -> Result<Option<Tensor>> {
        self.stack.forget_suspended();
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
        let stack = &self.stack;
        take(&mut self.backend, &|backend, prepared, interrupt| {
            let embed = |backend: &B, tokens: &[TokenId]| {
                backend.embed_step(tokens, prepared, &stack.embedding, stack.embedding_scale)
            };
            stack.run(backend, &Step { chunks, prepared, embed: &embed, drops_rows: true }, interrupt)
        })
    }

    pub fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        let logits = self.backend.matmul(hidden, self.head.as_ref().unwrap_or(&self.stack.embedding))?;
        self.logit_cap.map_or(Ok(logits.clone()), |cap| self.backend.soft_cap(&logits, cap))
    }

    /// It waits for the device even if there are no rows.
    fn emit_logits(&self, hidden: &Tensor, emit: &mut dyn FnMut(&[f32])) -> Result<()> {
        let rows = hidden.dim(0)?;
        for first in (0..rows).step_by(LOGIT_ROWS) {
            let logits = self.logits(&hidden.narrow(0, first, LOGIT_ROWS.min(rows - first))?)?;
            logits.flatten_all()?.to_vec1()?.chunks_exact(logits.dim(1)?).for_each(&mut *emit);
        }
        self.backend.device().synchronize()
    }
}

impl<B: Backend> Model for Decoder<B> {
    fn forward(
        &mut self,
        chunks: &[Chunk<'_>],
        emit: &mut dyn FnMut(&[f32]),
        interrupt: Interrupt<'_>,
    ) -> std::result::Result<Pass, ModelError> {
        self.stack.forget_suspended();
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

    fn kv_layout(&self) -> KvLayout {
        self.backend.kv_layout()
    }

    fn work(&self) -> Work {
        self.work
    }
}
