//! Causal attention over a paged KV cache, with rotary positions and grouped heads.

mod attend;
mod cache;
mod plan;

use std::cell::RefCell;

use aloft_types::Precision;
use aloft_types::model::PAGE_TOKENS;
use bytemuck::cast_slice_mut;
use candle_core::{CpuStorage, CustomOp1, Layout, Result, Shape, Tensor, bail};
use half::f16;

pub use cache::{Heads, KvCache};
pub use plan::AttentionPlan;

use crate::memory::Divided;
use crate::simd::{Kernel, LANES, Simd};
use crate::{Cpu, rows_of};
use attend::Attend;
use cache::{Element, Geometry, Square};
use plan::Run;

impl Cpu {
    /// Stores the keys and values in `qkv`, then lets each of its queries attend to its own position
    /// and every earlier one.
    pub fn attention(&self, qkv: &Tensor, cache: &mut KvCache, layer: usize, plan: &AttentionPlan) -> Result<Tensor> {
        qkv.apply_op1_no_bwd(&Attention { cpu: self, cache: RefCell::new(cache), layer, plan })
    }
}

struct Attention<'a> {
    cpu: &'a Cpu,
    cache: RefCell<&'a mut KvCache>,
    layer: usize,
    plan: &'a AttentionPlan,
}

/// One KV head of one run, in one layer.
#[derive(Clone, Copy)]
struct Task<'a> {
    geometry: &'a Geometry,
    plan: &'a AttentionPlan,
    qkv: &'a [f32],
    layer: usize,
    run: &'a Run,
    kv_head: usize,
}

impl Task<'_> {
    /// Head `index` of a row, counting queries, then keys, then values.
    #[inline(always)]
    fn head(&self, row: usize, index: usize) -> &[f32] {
        let heads = &self.geometry.heads;
        &self.qkv[row * heads.qkv_width() + index * heads.dim..][..heads.dim]
    }
}

impl CustomOp1 for Attention<'_> {
    fn name(&self) -> &'static str {
        "aloft-paged-attention"
    }

    fn cpu_fwd(&self, qkv: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let mut cache = self.cache.borrow_mut();
        let KvCache { memory, geometry, precision } = &mut **cache;
        let (heads, rows) = (geometry.heads, self.plan.rows);
        let qkv = rows_of(qkv, layout, heads.qkv_width())?;
        if self.layer >= geometry.layers || qkv.len() != rows * heads.qkv_width() {
            bail!("layer {} and shape {:?} do not match the cache and the plan", self.layer, layout.shape());
        }
        let mut output = vec![0.0; rows * heads.query * heads.dim];
        match precision {
            Precision::Q8 => self.run::<f16>(geometry, cast_slice_mut(memory), qkv, &mut output),
            Precision::F32 => self.run::<f32>(geometry, cast_slice_mut(memory), qkv, &mut output),
        }
        Ok((CpuStorage::F32(output), (rows, heads.query * heads.dim).into()))
    }
}

impl Attention<'_> {
    fn run<E: Element>(&self, geometry: &Geometry, cache: &mut [Square<E>], qkv: &[f32], output: &mut [f32]) {
        let Self { cpu, layer, plan, .. } = *self;
        let runs = plan.runs.len();
        // A head at a time, so that pages which sequences share are still in the CPU's cache.
        let task =
            |index: usize| Task { geometry, plan, qkv, layer, run: &plan.runs[index % runs], kv_head: index / runs };

        let slots = Divided::new(cache);
        cpu.pool.for_each(geometry.heads.kv * runs, |index| {
            let task = task(index);
            let slot = geometry.slot(plan.own_page(task.run), layer, task.kv_head);
            // SAFETY: a slot is one head of one page, and the plan gives no two runs the same page.
            cpu.tier.run(Store { task, slot: unsafe { slots.part(slot, geometry.slot_squares()) } });
        });

        let (cache, output) = (&*cache, &Divided::new(output));
        cpu.pool.for_each(geometry.heads.kv * runs, |index| cpu.tier.run(Attend { task: task(index), cache, output }));
    }
}

struct Store<'a, E> {
    task: Task<'a>,
    slot: &'a mut [Square<E>],
}

impl<E: Element> Kernel for Store<'_, E> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Task { geometry, plan, run, kv_head, .. } = self.task;
        let heads = geometry.heads;
        let (keys, values) = self.slot.split_at_mut(heads.squares());
        let mut head = vec![[0.0; LANES]; heads.squares()];
        for (row, position) in (run.first_row..).zip(run.positions.clone()) {
            let lane = position % PAGE_TOKENS;
            plan.rotate(row, self.task.head(row, heads.query + kv_head), head.as_flattened_mut());
            for (square, dimensions) in keys.iter_mut().zip(&head) {
                for (positions, key) in square.iter_mut().zip(E::narrow(simd, dimensions)) {
                    positions[lane] = key;
                }
            }
            head.as_flattened_mut()[..heads.dim].copy_from_slice(self.task.head(row, heads.query + heads.kv + kv_head));
            for (square, dimensions) in values.iter_mut().zip(&head) {
                square[lane] = E::narrow(simd, dimensions);
            }
        }
    }
}
