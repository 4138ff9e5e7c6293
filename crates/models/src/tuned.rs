//! The backend on our own CPU kernels.

use std::sync::Arc;

use aloft_checkpoint::{self as described, Allotment, Architecture, Linear, Rope, Tensors};
use aloft_kernels::{AttentionPlan, Cpu, KvCache, Matrix, PackedFile, StatePlan, Weights};
use aloft_types::Precision;
use aloft_types::arithmetic::{Clamp, DeltaRule, Encoding};
use aloft_types::model::{Chunk, KvLayout, Task};
use candle_core::{Device, Result, Tensor, bail};

use crate::backend::{Attention, Backend, Loader, Norm, label};
use crate::experts::HostRouted;
use crate::heads::{Rotations, for_each_table, page_contents};
use crate::lora::{Adapters, CpuFormat};
use crate::stored::with_source;

pub struct Tuned {
    cpu: Arc<Cpu>,
    weights: Weights,
    ropes: Vec<Rope>,
    adapters: Adapters<CpuFormat>,
    layout: KvLayout,
    cache: KvCache,
}

pub struct TunedMatrix {
    label: (String, usize),
    packed: Matrix,
}

pub struct TunedStep {
    tables: Vec<AttentionPlan>,
    states: StatePlan,
    rotations: Rotations,
}

impl Tuned {
    pub fn new(
        cpu: Arc<Cpu>,
        architecture: &Architecture,
        precision: Precision,
        memory: &Allotment,
        packed: Option<Arc<PackedFile>>,
    ) -> Result<Self> {
        let layout = memory.footprint.kv_layout;
        let pages = memory.kv_pages * layout.tables();
        let cache = KvCache::reserve(memory.footprint.kv_bits, &page_contents(architecture), pages)?;
        let bytes = cache.bytes();
        if bytes as u64 != memory.kv_bytes() {
            bail!("the KV cache takes {bytes} bytes, but {} were counted for it", memory.kv_bytes());
        }
        let mut weights = Weights::reserve(memory.footprint.weights as usize)?;
        weights.set_packed_file(packed);
        let adapters = Adapters::new(CpuFormat { cpu: Arc::clone(&cpu), precision });
        Ok(Self { cpu, weights, adapters, ropes: architecture.ropes(memory.context), layout, cache })
    }
}

impl Backend for Tuned {
    type Matrix = TunedMatrix;
    type Vector = Vec<f32>;
    type Experts = HostRouted<Self>;
    type AdapterFormat = CpuFormat;
    type Step = TunedStep;

    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn adapters(&self) -> &Adapters<CpuFormat> {
        &self.adapters
    }

    fn load(&mut self, linear: &Linear, encoding: Encoding, tensors: &Tensors) -> Result<TunedMatrix> {
        let packed = with_source(linear, encoding, tensors, |source| self.weights.pack(&self.cpu, source))?;
        Ok(TunedMatrix { label: label(linear), packed })
    }

    fn load_experts(loader: &mut Loader<'_, Self>, experts: &described::Experts) -> Result<Self::Experts> {
        HostRouted::load(loader, experts)
    }

    fn vector(&self, values: Vec<f32>) -> Result<Vec<f32>> {
        Ok(values)
    }

    fn kv_layout(&self) -> KvLayout {
        self.layout
    }

    fn resize_cache(&mut self, kv_pages: usize) -> Result<()> {
        self.cache.resize(kv_pages * self.layout.tables())
    }

    fn prepare(&self, chunks: &[Chunk<'_>]) -> Result<TunedStep> {
        Ok(TunedStep {
            tables: for_each_table(&self.layout, chunks, |chunks| AttentionPlan::new(&self.cache, chunks))?,
            states: StatePlan::new(chunks)?,
            rotations: Rotations::new(&self.ropes, chunks),
        })
    }

    fn embed(&self, rows: &[u32], table: &TunedMatrix) -> Result<Tensor> {
        self.weights.rows(&table.packed, rows)
    }

    fn norm(&self, input: &Tensor, norm: &Norm<Self>) -> Result<Tensor> {
        self.cpu.norm(input, &norm.weight, norm.bias.as_deref(), norm.epsilon)
    }

    fn matmul(&self, input: &Tensor, matrix: &TunedMatrix) -> Result<Tensor> {
        self.cpu.matmul(input, &self.weights, &matrix.packed, self.adapters.addend(&matrix.label, input)?.as_ref())
    }

    fn add_matmul(&self, sum: Tensor, input: &Tensor, matrix: &TunedMatrix) -> Result<Tensor> {
        self.cpu
            .add_matmul(
                &sum,
                input,
                &self.weights,
                &matrix.packed,
                self.adapters.addend(&matrix.label, input)?.as_ref(),
            )
            .map(|()| sum)
    }

    fn for_each(&self, tasks: usize, run: Task<'_>) {
        self.cpu.for_each(tasks, run);
    }

    fn soft_cap(&self, input: &Tensor, cap: f32) -> Result<Tensor> {
        self.cpu.soft_cap(input, cap)
    }

    fn clamped_gate(&self, input: &Tensor, clamp: Clamp) -> Result<Tensor> {
        self.cpu.clamped_gate(input, clamp)
    }

    fn add_experts(&self, sum: Tensor, routed: &Tensor, input: &Tensor, experts: &Self::Experts) -> Result<Tensor> {
        experts.add_to(self, sum, routed, input)
    }

    fn gate(&self, values: &Tensor, gates: &Tensor) -> Result<Tensor> {
        values.broadcast_mul(&self.cpu.sigmoid(gates)?)
    }

    fn attend(&mut self, qkv: &Tensor, how: &Attention<Self>, step: &TunedStep) -> Result<Tensor> {
        let (qkv, plan) = (how.norm_heads(self, qkv)?, &step.tables[how.place.table]);
        self.cpu.attention(&qkv, how.heads, &mut self.cache, how.attending(&step.rotations), plan)
    }

    fn delta_rule(&mut self, inputs: [&Tensor; 2], rule: &DeltaRule, step: &TunedStep) -> Result<Tensor> {
        self.cpu.delta_rule(inputs, &mut self.cache, rule, &step.states)
    }
}
