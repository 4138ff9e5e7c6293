//! A model that embeds or scores. Texts lie end to end in a step, with no padding.

use aloft_checkpoint::{self as described, Linear};
use aloft_types::TokenId;
use aloft_types::model::{AdapterLoader, Chunk, KvLayout, Model, ModelError, Pass, SECOND_SEGMENT, Work};
use candle_core::{Result, Tensor};

use crate::backend::{Backend, Interrupt, Loader, is_lost};
use crate::readout::Readout;
use crate::stack::{Stack, Step};

pub struct Encoder<B: Backend> {
    stack: Stack<B>,
    tables: Tables<B>,
    readout: Readout<B>,
    adapter_loader: AdapterLoader,
    work: Work,
    /// Last, so that a GPU's memory is given back after the weights have been dropped.
    backend: B,
}

/// What is added to a token's embedding.
struct Tables<B: Backend> {
    positions: Option<B::Matrix>,
    first_position: usize,
    segments: Option<B::Matrix>,
    has_second_segment: bool,
}

impl<B: Backend> Encoder<B> {
    pub fn load(mut loader: Loader<'_, B>, encoder: &described::Encoder) -> Result<Self> {
        let mut table = |table: &Option<Linear>| table.as_ref().map(|table| loader.matrix(table)).transpose();
        let tables = Tables {
            positions: table(&encoder.positions)?,
            first_position: encoder.first_position,
            segments: table(&encoder.segments)?,
            has_second_segment: encoder.segments.as_ref().is_some_and(|table| table.rows() > 1),
        };
        Ok(Self {
            tables,
            stack: Stack::load(&mut loader)?,
            readout: Readout::load(&mut loader, &encoder.readout)?,
            adapter_loader: loader.backend.adapters().loader(&loader.checkpoint.architecture),
            work: loader.checkpoint.architecture.work(),
            backend: loader.backend,
        })
    }

    fn pass(&mut self, chunks: &[Chunk<'_>], emit: &mut dyn FnMut(&[f32]), interrupt: Interrupt<'_>) -> Result<Pass> {
        let Self { stack, tables, backend, .. } = self;
        let embed = |backend: &B, tokens: &[TokenId]| {
            tables.add_to(
                backend,
                (backend.embed(tokens, &stack.embedding)? * f64::from(stack.embedding_scale))?,
                chunks,
            )
        };
        let prepared = &backend.prepare(chunks)?;
        let Some(hidden) =
            stack.run(backend, &Step { chunks, prepared, embed: &embed, drops_rows: false }, interrupt)?
        else {
            return backend.device().synchronize().map(|()| Pass::Suspended);
        };
        let lengths = chunks.iter().map(|chunk| chunk.tokens.len());
        self.readout.run(backend, &hidden, lengths)?.iter().for_each(|vector| emit(vector));
        Ok(Pass::Complete)
    }
}

impl<B: Backend> Tables<B> {
    fn add_to(&self, backend: &B, mut sum: Tensor, chunks: &[Chunk<'_>]) -> Result<Tensor> {
        if let Some(table) = &self.segments {
            let segment = |token: &TokenId| u32::from(self.has_second_segment && token & SECOND_SEGMENT != 0);
            let rows: Vec<u32> = chunks.iter().flat_map(|chunk| chunk.tokens).map(segment).collect();
            sum = (sum + backend.embed(&rows, table)?)?;
        }
        if let Some(table) = &self.positions {
            let rows: Vec<u32> =
                chunks.iter().flat_map(Chunk::positions).map(|at| (self.first_position + at) as u32).collect();
            sum = (sum + backend.embed(&rows, table)?)?;
        }
        Ok(sum)
    }
}

impl<B: Backend> Model for Encoder<B> {
    fn forward(
        &mut self,
        chunks: &[Chunk<'_>],
        emit: &mut dyn FnMut(&[f32]),
        interrupt: &mut dyn FnMut() -> bool,
    ) -> std::result::Result<Pass, ModelError> {
        self.stack.forget_suspended();
        self.resume(chunks, emit, interrupt)
    }

    fn resume(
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

    fn is_lost(&self) -> bool {
        is_lost(self.backend.device())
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

    fn is_encoder(&self) -> bool {
        true
    }
}
