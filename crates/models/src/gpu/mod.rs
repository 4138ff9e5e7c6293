//! The backend on our GPU kernels.

pub mod check;
mod experts;
mod graphs;
mod operation;
mod operations;
mod pages;
mod pipeline;

use aloft_checkpoint::{self as described, Allotment, Architecture, Linear, Mixer, Role, Tensors};
use aloft_kernels::StatePlan;
use aloft_kernels::gpu::{Cache, Plan, RmsNorm, Samples};
use aloft_types::TokenId;
use aloft_types::arithmetic::{Activation, DeltaRule, Encoding};
use aloft_types::model::{Chunk, KvLayout};
use candle_core::{Device, Result, Tensor};

pub use operation::Operation;
pub(crate) use operations::Operations;
pub(crate) use pipeline::GpuDecoder;

use crate::backend::{Attention, Backend, Interrupt, Layers, Loader, Norm, label};
use crate::experts::HostRouted;
use crate::heads::{for_each_table, page_contents};
use crate::lora::{Adapters, CandleFormat};
use crate::stored::with_source;
use crate::{plain_delta, reference};
use experts::GroupedExperts;
use graphs::Graphs;
use operations::{GpuRope, Weights, plain_attention};

pub(crate) struct OnGpu {
    adapters: Adapters<CandleFormat>,
    layout: KvLayout,
    cache: Cache,
    ropes: Vec<GpuRope>,
    vocabulary: usize,
    /// Some mixture of experts takes the plain path.
    routes_on_host: bool,
    /// Some part of a layer runs on candle's operations, which copy from the host, and so cannot be recorded.
    has_plain_parts: bool,
    graphs: Graphs,
    /// The draws that have been queued and not yet collected. The next step's pending tokens come from them.
    samples: Option<Samples>,
    /// Last, so that the GPU's memory is given back after the tensors above have been dropped.
    operations: Operations,
}

pub(crate) struct GpuStep {
    /// For each table. They have the same tokens.
    plans: Vec<Plan>,
    states: StatePlan,
    /// The number of its rows that are real, if a graph is to run it.
    graph_rows: Option<usize>,
}

pub(crate) struct GpuMatrix {
    label: (String, usize),
    weights: Weights,
    bias: Option<Tensor>,
    activation: Option<Activation>,
    gated: bool,
}

pub(crate) enum GpuExperts {
    Grouped(GroupedExperts),
    /// The plain path. It waits for the GPU in every layer, so its steps cannot be recorded.
    HostRouted(HostRouted<OnGpu>),
}

impl OnGpu {
    pub fn new(mut operations: Operations, architecture: &Architecture, memory: &Allotment) -> Result<Self> {
        let (heads, layers) = page_contents(architecture)[0];
        let layout = memory.footprint.kv_layout;
        let cache = Cache::new(&operations.gpu, layers, heads, memory.kv_pages * layout.tables())?;
        if !cache.has_kernel() {
            tracing::warn!(head_dim = heads.dim, "no GPU kernel takes such heads, so attention will be slow");
            operations.avoided.push(Operation::Attention);
        }
        let ropes = architecture.ropes(memory.context).into_iter();
        Ok(Self {
            ropes: ropes.map(|rope| GpuRope::new(rope, operations.gpu.device())).collect::<Result<_>>()?,
            adapters: Adapters::new(operations.adapter_format()),
            layout,
            cache,
            vocabulary: architecture.vocabulary,
            routes_on_host: false,
            has_plain_parts: architecture.stack.layers.iter().any(|layer| has_plain_parts(layer, memory.context)),
            graphs: Graphs::default(),
            samples: None,
            operations,
        })
    }

    /// With rows that only fill out a batch, which leave the KV cache alone.
    fn record_graphs(&mut self, layers: Layers<'_, Self>, memory: &Allotment) {
        if self.routes_on_host
            || self.has_plain_parts
            || !self.operations.avoided.iter().all(|avoided| avoided.is_outside_graphs())
        {
            return;
        }
        let gpu = self.operations.gpu.clone();
        let mut graphs = Graphs::default();
        let outcome = Graphs::sizes(memory.batch.sequences).into_iter().try_for_each(|rows| {
            graphs.record(&gpu, &self.plans(&[], rows)?, memory.context, &mut |plans| {
                let step = GpuStep { plans: plans.to_vec(), states: StatePlan::default(), graph_rows: None };
                let hidden = layers(self, &step, &mut || false)?;
                hidden.ok_or_else(|| candle_core::Error::msg("a step stopped with no reason to"))
            })
        });
        match outcome {
            Ok(()) => self.graphs = graphs,
            Err(error) => tracing::warn!(%error, "a CUDA graph could not be recorded, so this model uses none"),
        }
    }

    fn plans(&self, chunks: &[Chunk<'_>], rows: usize) -> Result<Vec<Plan>> {
        for_each_table(&self.layout, chunks, |chunks| {
            self.operations.gpu.plan(chunks, rows, &self.cache, self.vocabulary, self.samples.as_ref())
        })
    }
}

impl Backend for OnGpu {
    type Matrix = GpuMatrix;
    type Vector = Tensor;
    type Experts = GpuExperts;
    type AdapterFormat = CandleFormat;
    type Step = GpuStep;

    fn device(&self) -> &Device {
        self.operations.gpu.device()
    }

    fn adapters(&self) -> &Adapters<CandleFormat> {
        &self.adapters
    }

    fn load(&mut self, linear: &Linear, encoding: Encoding, tensors: &Tensors) -> Result<GpuMatrix> {
        let is_exact = linear.role == Role::Exact;
        with_source(linear, encoding, tensors, |source| {
            let weights = if is_exact { self.operations.upload_plain(source) } else { self.operations.upload(source) }?;
            let bias = source.bias.map(|bias| Tensor::new(bias, self.device())).transpose()?;
            Ok(GpuMatrix { label: label(linear), weights, bias, activation: linear.activation, gated: linear.gated })
        })
    }

    fn load_experts(loader: &mut Loader<'_, Self>, experts: &described::Experts) -> Result<GpuExperts> {
        let Loader { backend, checkpoint, encodings, .. } = &*loader;
        if let Some(grouped) = GroupedExperts::load(&backend.operations, experts, encodings, &checkpoint.tensors)? {
            return Ok(GpuExperts::Grouped(grouped));
        }
        loader.backend.routes_on_host = true;
        HostRouted::load(loader, experts).map(GpuExperts::HostRouted)
    }

    fn vector(&self, values: Vec<f32>) -> Result<Tensor> {
        Tensor::new(values, self.device())
    }

    fn kv_layout(&self) -> KvLayout {
        self.layout
    }

    fn resize_cache(&mut self, kv_pages: usize) -> Result<()> {
        let pages = kv_pages * self.layout.tables();
        if pages == self.cache.pages() {
            return Ok(());
        }
        self.cache.resize(pages)?;
        self.operations.gpu.trim()
    }

    fn prepare(&self, chunks: &[Chunk<'_>]) -> Result<Self::Step> {
        let rows = self.graphs.rows_for(chunks);
        let (plans, states) = (self.plans(chunks, rows.unwrap_or(0))?, StatePlan::new(chunks)?);
        Ok(GpuStep { plans, states, graph_rows: rows.and(Some(chunks.len())) })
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
        let product = self.adapters.add_to(self.operations.multiply(input, &matrix.weights)?, &matrix.label, input)?;
        self.operations.finish(product, matrix.bias.as_ref(), matrix.activation, matrix.gated)
    }

    fn attend(&mut self, qkv: &Tensor, how: &Attention<Self>, step: &GpuStep) -> Result<Tensor> {
        let norms = how.head_norms.as_ref().map(|norms| norms.each_ref().map(Norm::rms));
        let (layer, plan) = ((&self.cache, how.place.layer), &step.plans[how.place.table]);
        let queries =
            self.operations.rotate_and_store(qkv, norms, how.rope.map(|rope| &self.ropes[rope]), layer, plan)?;
        if how.has_gpu_kernel {
            self.operations.attend(&queries, how.reach, how.scoring.scale, layer, plan)
        } else {
            plain_attention(&queries, how.reach, &how.scoring, layer, plan)
        }
    }

    fn delta_rule(&mut self, inputs: [&Tensor; 2], rule: &DeltaRule, step: &GpuStep) -> Result<Tensor> {
        plain_delta::delta_rule(inputs, self.cache.layers(), rule, &step.states)
    }

    fn add_experts(&self, sum: Tensor, routed: &Tensor, input: &Tensor, experts: &GpuExperts) -> Result<Tensor> {
        match experts {
            GpuExperts::Grouped(experts) => experts.add_to(&self.operations.gpu, sum, routed, input),
            GpuExperts::HostRouted(experts) => experts.add_to(self, sum, routed, input),
        }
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

    fn embed_step(&self, _: &[TokenId], step: &GpuStep, table: &GpuMatrix, scale: f32) -> Result<Tensor> {
        self.operations.gather(&table.weights, &step.plans[0].tokens(), scale)
    }

    fn run(&mut self, layers: Layers<'_, Self>, step: &Self::Step, interrupt: Interrupt<'_>) -> Result<Option<Tensor>> {
        let Some(real_rows) = step.graph_rows else { return layers(self, step, interrupt) };
        // A graph cannot stop part of the way through.
        if interrupt() {
            return Ok(None);
        }
        let hidden = match self.graphs.replay(&step.plans)? {
            Some(hidden) => Some(hidden),
            None => layers(self, step, interrupt)?,
        };
        hidden.map(|hidden| hidden.narrow(0, 0, real_rows)).transpose()
    }
}

fn has_plain_parts(layer: &described::Layer, context: usize) -> bool {
    let Mixer::Attention(attention) = &layer.mixer else { return true };
    let has_separate_norms = attention.norms[0].is_some() && !attention.has_head_norms();
    has_separate_norms || attention.gate.is_some() || layer.mlp_norm.is_none() || !attention.has_gpu_kernel(context)
}

impl Norm<OnGpu> {
    fn rms(&self) -> RmsNorm<'_> {
        RmsNorm { weight: &self.weight, epsilon: self.epsilon }
    }
}
