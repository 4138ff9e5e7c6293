//! A decoder on a GPU, where the host only queues each part of a step.

use aloft_checkpoint::Allotment;
use aloft_types::draw::{Draw, Drawn};
use aloft_types::model::{AdapterLoader, Chunk, KvLayout, Model, ModelError, Pass, Pipeline, Work};
use candle_core::Tensor;

use super::{OnGpu, Operation};
use crate::backend::Interrupt;
use crate::decoder::Decoder;

pub struct GpuDecoder {
    /// The rows that logits are wanted of, in the step that was launched last.
    hidden: Option<Tensor>,
    decoder: Decoder<OnGpu>,
}

impl GpuDecoder {
    /// It records every graph now, so that no request waits for one.
    pub fn new(mut decoder: Decoder<OnGpu>, memory: &Allotment) -> Self {
        decoder.with_layers(&[], |backend, layers| backend.record_graphs(layers, memory));
        Self { hidden: None, decoder }
    }
}

impl Model for GpuDecoder {
    fn forward(
        &mut self,
        chunks: &[Chunk<'_>],
        emit: &mut dyn FnMut(&[f32]),
        interrupt: Interrupt<'_>,
    ) -> Result<Pass, ModelError> {
        self.decoder.forward(chunks, emit, interrupt)
    }

    fn resume(
        &mut self,
        chunks: &[Chunk<'_>],
        emit: &mut dyn FnMut(&[f32]),
        interrupt: Interrupt<'_>,
    ) -> Result<Pass, ModelError> {
        self.decoder.resume(chunks, emit, interrupt)
    }

    fn pipeline(&mut self) -> Option<&mut dyn Pipeline> {
        self.decoder.backend.operations.trusts(Operation::Sampling).then_some(self)
    }

    fn resize_cache(&mut self, kv_pages: usize) -> Result<(), ModelError> {
        self.decoder.resize_cache(kv_pages)
    }

    fn is_lost(&self) -> bool {
        self.decoder.is_lost()
    }

    fn vocabulary(&self) -> usize {
        self.decoder.vocabulary()
    }

    fn kv_layout(&self) -> KvLayout {
        self.decoder.kv_layout()
    }

    fn adapter_loader(&self) -> Option<AdapterLoader> {
        self.decoder.adapter_loader()
    }

    fn work(&self) -> Work {
        self.decoder.work()
    }
}

impl Pipeline for GpuDecoder {
    fn launch(&mut self, chunks: &[Chunk<'_>], interrupt: Interrupt<'_>) -> Result<Pass, ModelError> {
        self.hidden = self.decoder.hidden(chunks, interrupt)?;
        Ok(if self.hidden.is_some() { Pass::Complete } else { Pass::Interrupted })
    }

    fn sample(&mut self, draws: &[Draw]) -> Result<(), ModelError> {
        let hidden = self.hidden.take().ok_or("no step was launched")?;
        let backend = &self.decoder.backend;
        let logits = |first, count| self.decoder.logits(&hidden, first, count);
        self.decoder.backend.samples = Some(backend.operations.gpu.sample(draws, backend.vocabulary, &logits)?);
        Ok(())
    }

    fn launch_waits(&self) -> bool {
        self.decoder.backend.routes_on_host || self.kv_layout().state_pages > 0
    }

    fn collect(&mut self) -> Result<Vec<Option<Drawn>>, ModelError> {
        Ok(self.decoder.backend.samples.take().ok_or("no step was sampled")?.wait()?)
    }
}
