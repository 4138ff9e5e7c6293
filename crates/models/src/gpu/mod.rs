//! The backend on our GPU kernels.

pub mod check;
mod graphs;
mod operations;
mod pages;

use std::sync::Arc;

use aloft_checkpoint::{Allotment, Architecture, Linear, Role, Task, Tensors};
use aloft_kernels::gpu::{Cache, Plan, RmsNorm};
use aloft_types::TokenId;
use aloft_types::arithmetic::{Activation, Encoding};
use aloft_types::draw::Reader;
use aloft_types::model::Chunk;
use candle_core::{Device, Result, Tensor};

pub(crate) use check::distrusted;
pub use operations::Operation;
pub(crate) use operations::Operations;

use crate::backend::{Attention, Backend, Interrupt, Layers, emit_logits};
use crate::heads::heads_of;
use crate::parts::Norm;
use crate::reference;
use crate::stored::with_source;
use graphs::Graphs;
use operations::{Turning, Weights};

pub(crate) struct OnGpu {
    operations: Operations,
    cache: Cache,
    ropes: Vec<Turning>,
    vocabulary: usize,
    /// `None` where steps cannot be recorded, or are not to be.
    graphs: Option<Graphs>,
}

pub(crate) struct GpuMatrix {
    weights: Weights,
    bias: Option<Tensor>,
    activation: Option<Activation>,
    gated: bool,
}

impl OnGpu {
    pub fn new(mut operations: Operations, architecture: &Architecture, memory: &Allotment) -> Result<Self> {
        let gpu = Arc::clone(&operations.gpu);
        let cache = Cache::new(&gpu, architecture.kv_layers(), heads_of(architecture), memory.kv_pages)?;
        if !cache.has_kernel() {
            tracing::warn!(
                head_dim = architecture.head_dim,
                "no GPU kernel takes such heads, so attention will be slow"
            );
            operations.avoided.push(Operation::Attention);
        }
        // Sampling comes after the graph. Any other plain operation would be inside it.
        let is_recordable = architecture.task() == Task::Generate
            && operations.avoided.iter().all(|&avoided| avoided == Operation::Sampling);
        let ropes = architecture.ropes(memory.context).into_iter().map(|rope| Turning::new(rope, gpu.device()));
        Ok(Self {
            ropes: ropes.collect::<Result<_>>()?,
            vocabulary: architecture.vocabulary,
            graphs: is_recordable.then(|| Graphs::new(gpu, memory.context)),
            operations,
            cache,
        })
    }
}

impl Backend for OnGpu {
    type Matrix = GpuMatrix;
    type Vector = Tensor;
    /// With the number of its rows that are real, if a graph is to run it.
    type Step = (Plan, Option<usize>);

    fn device(&self) -> &Device {
        self.operations.gpu.device()
    }

    fn load(&mut self, linear: &Linear, encoding: Encoding, tensors: &Tensors) -> Result<GpuMatrix> {
        let is_exact = linear.role == Role::Exact;
        // In a decoder it is a router, whose choices the host makes in the middle of each step.
        self.graphs.take_if(|_| is_exact);
        with_source(linear, encoding, tensors, |source| {
            let weights = if is_exact { self.operations.upload_plain(source) } else { self.operations.upload(source) }?;
            let bias = source.bias.map(|bias| Tensor::new(bias, self.device())).transpose()?;
            Ok(GpuMatrix { weights, bias, activation: linear.activation, gated: linear.gated })
        })
    }

    fn vector(&self, values: Vec<f32>) -> Result<Tensor> {
        Tensor::new(values, self.device())
    }

    fn resize_cache(&mut self, kv_pages: usize) -> Result<()> {
        if kv_pages == self.cache.pages() {
            return Ok(());
        }
        self.graphs.iter_mut().for_each(Graphs::clear);
        self.cache.resize(kv_pages)
    }

    fn prepare(&self, chunks: &[Chunk<'_>]) -> Result<Self::Step> {
        let bucket = self.graphs.as_ref().and_then(|graphs| graphs.bucket(chunks));
        let plan = self.operations.gpu.plan(chunks, bucket.unwrap_or(0), &self.cache, self.vocabulary)?;
        Ok((plan, bucket.and(Some(chunks.len()))))
    }

    fn embed(&self, rows: &[u32], table: &GpuMatrix) -> Result<Tensor> {
        self.operations.gather(&table.weights, &self.operations.gpu.ids(rows, table.weights.rows()?)?, 1.0)
    }

    fn norm(&self, input: &Tensor, norm: &Norm<Self>) -> Result<Tensor> {
        match &norm.bias {
            // An encoder's, which gives the running sum itself.
            Some(bias) => reference::norm(input, &norm.weight, Some(bias), norm.epsilon),
            None => self.operations.add_norm(input.clone(), None, None, norm.rms()).map(|[_, normed]| normed),
        }
    }

    fn matmul(&self, input: &Tensor, matrix: &GpuMatrix) -> Result<Tensor> {
        let product = self.operations.multiply(input, &matrix.weights)?;
        self.operations.finish(product, matrix.bias.as_ref(), matrix.activation, matrix.gated)
    }

    fn attend(&mut self, qkv: &Tensor, how: &Attention<Self>, (plan, _): &Self::Step) -> Result<Tensor> {
        let (norms, layer) =
            (how.head_norms.as_ref().map(|norms| norms.each_ref().map(Norm::rms)), (&self.cache, how.layer));
        let queries =
            self.operations.rotate_and_store(qkv, norms, how.rope.map(|rope| &self.ropes[rope]), layer, plan)?;
        self.operations.attend(&queries, how.reach, how.scale, layer, plan)
    }

    fn add_and_norm(
        &self,
        sum: Tensor,
        (input, matrix): (&Tensor, &GpuMatrix),
        own: Option<&Norm<Self>>,
        next: &Norm<Self>,
    ) -> Result<[Tensor; 2]> {
        self.operations.add_norm(sum, Some(&self.matmul(input, matrix)?), own.map(Norm::rms), next.rms())
    }

    fn embed_step(&self, _: &[TokenId], (plan, _): &Self::Step, table: &GpuMatrix, scale: f32) -> Result<Tensor> {
        self.operations.gather(&table.weights, &plan.tokens(), scale)
    }

    fn run(&mut self, layers: Layers<'_, Self>, step: &Self::Step, interrupt: Interrupt<'_>) -> Result<Option<Tensor>> {
        let Some((rows, mut graphs)) = step.1.and_then(|rows| Some((rows, self.graphs.take()?))) else {
            return layers(self, step, interrupt);
        };
        // A graph cannot stop part of the way through.
        let hidden = (!interrupt()).then(|| {
            graphs.run(&step.0, &mut |plan| {
                let hidden = layers(self, &(plan.clone(), None), &mut || false)?;
                hidden.ok_or_else(|| candle_core::Error::msg("a step stopped with no reason to"))
            })
        });
        self.graphs = Some(graphs);
        hidden.map(|hidden| hidden?.narrow(0, 0, rows)).transpose()
    }

    fn deliver(&self, hidden: &Tensor, head: &GpuMatrix, reader: &mut dyn Reader) -> Result<()> {
        if !self.operations.trusts(Operation::Sampling) {
            return emit_logits(self, hidden, head, &mut |row| reader.take_row(row));
        }
        // The device is still at the layers, so the grammars' masks are worked out in its shadow.
        let logits = |first, count| self.matmul(&hidden.narrow(0, first, count)?, head);
        let drawn = self.operations.gpu.sample(&reader.draws(), self.vocabulary, &logits)?;
        drawn.into_iter().for_each(|drawn| reader.take_drawn(drawn));
        Ok(())
    }
}

impl Norm<OnGpu> {
    fn rms(&self) -> RmsNorm<'_> {
        RmsNorm { weight: &self.weight, epsilon: self.epsilon }
    }
}
