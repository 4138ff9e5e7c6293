//! A model that generates: its layers, and then its logits.

use aloft_checkpoint as described;
use aloft_types::TokenId;
use aloft_types::model::{AdapterLoader, Chunk, KvLayout, LOGIT_ROWS, Model, ModelError, Pass, Rows, Work};
use candle_core::{Device, Result, Storage, Tensor, bail};

use crate::backend::{Backend, Interrupt, Layers, Loader, is_lost};
use crate::stack::{Stack, Step};

pub struct Decoder<B: Backend> {
    stack: Stack<B>,
    head: Option<B::Matrix>,
    /// That of the matrix that gives the logits.
    head_name: String,
    logit_cap: Option<f32>,
    adapter_loader: AdapterLoader,
    vocabulary: usize,
    work: Work,
    /// Last, so that a GPU's memory is given back after the weights have been dropped.
    pub backend: B,
}

impl<B: Backend> Decoder<B> {
    pub fn load(mut loader: Loader<'_, B>, decoder: &described::Decoder) -> Result<Self> {
        Ok(Self {
            stack: Stack::load(&mut loader)?,
            head: decoder.head.as_ref().map(|head| loader.matrix(head)).transpose()?,
            head_name: decoder.head.as_ref().unwrap_or(&loader.checkpoint.architecture.embedding).name().into(),
            logit_cap: decoder.logit_cap,
            adapter_loader: loader.backend.adapters().loader(&loader.checkpoint.architecture),
            vocabulary: loader.checkpoint.architecture.vocabulary,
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
        self.backend.adapters().select(chunks, |chunk| chunk.logits);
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

    /// Of `count` rows of `hidden`, from `first`.
    pub fn logits(&self, hidden: &Tensor, first: usize, count: usize) -> Result<Tensor> {
        let (hidden, adapters) = (hidden.narrow(0, first, count)?, self.backend.adapters());
        adapters.start_from(first);
        let logits = self.backend.matmul(&hidden, self.head.as_ref().unwrap_or(&self.stack.embedding))?;
        adapters.replace_logits(&self.head_name, &hidden, &logits)?;
        self.logit_cap.map_or(Ok(logits.clone()), |cap| self.backend.soft_cap(&logits, cap))
    }

    /// It waits for the device even if there are no rows.
    fn emit_logits(&self, hidden: &Tensor, emit: &mut dyn FnMut(Rows<'_>)) -> Result<()> {
        let rows = hidden.dim(0)?;
        for first in (0..rows).step_by(LOGIT_ROWS) {
            let logits = self.logits(hidden, first, LOGIT_ROWS.min(rows - first))?.to_device(&Device::Cpu)?;
            let (storage, layout) = logits.storage_and_layout();
            let (Storage::Cpu(storage), Some((start, end))) = (&*storage, layout.contiguous_offsets()) else {
                bail!("the logits are not contiguous");
            };
            let (values, width) = (&storage.as_slice()?[start..end], logits.dim(1)?);
            emit(Rows { values, width, for_each: &|tasks, run| self.backend.for_each(tasks, run) });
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
        self.run(chunks, false, &mut |rows| rows.values.chunks_exact(rows.width).for_each(&mut *emit), interrupt)
    }

    fn resume(
        &mut self,
        chunks: &[Chunk<'_>],
        emit: &mut dyn FnMut(&[f32]),
        interrupt: Interrupt<'_>,
    ) -> std::result::Result<Pass, ModelError> {
        self.run(chunks, true, &mut |rows| rows.values.chunks_exact(rows.width).for_each(&mut *emit), interrupt)
    }

    fn run(
        &mut self,
        chunks: &[Chunk<'_>],
        is_resumed: bool,
        emit: &mut dyn FnMut(Rows<'_>),
        interrupt: Interrupt<'_>,
    ) -> std::result::Result<Pass, ModelError> {
        if !is_resumed {
            self.stack.forget_suspended();
        }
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

    fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    fn kv_layout(&self) -> KvLayout {
        self.backend.kv_layout()
    }

    fn adapter_loader(&self) -> Option<AdapterLoader> {
        Some(self.adapter_loader.clone())
    }

    fn work(&self) -> Work {
        self.work
    }
}
