//! Attention over a paged KV cache, with rotary positions and grouped heads.

mod attend;
mod cache;
mod plan;

use std::cell::RefCell;

use aloft_types::arithmetic::Attending;
use aloft_types::model::PAGE_TOKENS;
use bytemuck::cast_slice_mut;
use candle_core::{CpuStorage, CustomOp1, Layout, Result, Shape, Tensor, bail};
use half::f16;

pub use cache::{Heads, KvCache};
pub use plan::AttentionPlan;

use crate::memory::Divided;
use crate::simd::{Element, Kernel, LANES, Simd};
use crate::{Cpu, rows_of};
use attend::Attend;
use cache::{Geometry, Square};
use plan::Run;

impl Cpu {
    /// Stores the keys and values in `qkv`, then lets each of its queries attend.
    pub fn attention(
        &self,
        qkv: &Tensor,
        cache: &mut KvCache,
        how: Attending<'_>,
        plan: &AttentionPlan,
    ) -> Result<Tensor> {
        qkv.apply_op1_no_bwd(&Attention { cpu: self, cache: RefCell::new(cache), how, plan })
    }
}

struct Attention<'a> {
    cpu: &'a Cpu,
    cache: RefCell<&'a mut KvCache>,
    how: Attending<'a>,
    plan: &'a AttentionPlan,
}

/// One KV head of one run, in one layer.
#[derive(Clone, Copy)]
struct Task<'a> {
    geometry: &'a Geometry,
    plan: &'a AttentionPlan,
    qkv: &'a [f32],
    how: Attending<'a>,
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

    /// Writes that head, turned to its row's position, to the start of `rotated`.
    #[inline(always)]
    fn rotate(&self, row: usize, index: usize, rotated: &mut [f32]) {
        let (head, half) = (self.head(row, index), self.how.rotations.len() / self.plan.rows / 2);
        let (cos, sin) = self.how.rotations[row * 2 * half..][..2 * half].split_at(half);
        let (x, y) = head[..2 * half].split_at(half);
        let (new_x, new_y) = rotated[..2 * half].split_at_mut(half);
        for at in 0..half {
            new_x[at] = x[at] * cos[at] - y[at] * sin[at];
            new_y[at] = x[at] * sin[at] + y[at] * cos[at];
        }
        if 2 * half < head.len() {
            rotated[2 * half..head.len()].copy_from_slice(&head[2 * half..]);
        }
    }
}

impl CustomOp1 for Attention<'_> {
    fn name(&self) -> &'static str {
        "aloft-paged-attention"
    }

    fn cpu_fwd(&self, qkv: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let mut cache = self.cache.borrow_mut();
        let KvCache { memory, geometry, is_wide } = &mut **cache;
        let (heads, rows) = (geometry.heads, self.plan.rows);
        let qkv = rows_of(qkv, layout, heads.qkv_width())?;
        if self.how.layer >= geometry.layers
            || qkv.len() != rows * heads.qkv_width()
            || self.how.rotations.len() > rows * heads.dim
            || self.plan.kv_pages != geometry.pages
        {
            bail!("layer {} and shape {:?} do not match the cache and the plan", self.how.layer, layout.shape());
        }
        let mut output = vec![0.0; rows * heads.query * heads.dim];
        if *is_wide {
            self.run::<f32>(geometry, cast_slice_mut(memory), qkv, &mut output);
        } else {
            self.run::<f16>(geometry, cast_slice_mut(memory), qkv, &mut output);
        }
        Ok((CpuStorage::F32(output), (rows, heads.query * heads.dim).into()))
    }
}

impl Attention<'_> {
    fn run<E: Element>(&self, geometry: &Geometry, cache: &mut [Square<E>], qkv: &[f32], output: &mut [f32]) {
        let Self { cpu, how, plan, .. } = *self;
        let runs = plan.runs.len();
        // A head at a time, so that pages which sequences share are still in the CPU's cache.
        let task =
            |index: usize| Task { geometry, plan, qkv, how, run: &plan.runs[index % runs], kv_head: index / runs };

        let slots = Divided::new(cache);
        cpu.pool.for_each(geometry.heads.kv * runs, |index| {
            let task = task(index);
            let slot = geometry.slot(plan.own_page(task.run), how.layer, task.kv_head);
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
        let Task { geometry, run, kv_head, .. } = self.task;
        let heads = geometry.heads;
        let (keys, values) = self.slot.split_at_mut(heads.squares());
        let mut head = vec![[0.0; LANES]; heads.squares()];
        for (row, position) in (run.first_row..).zip(run.positions.clone()) {
            let lane = position % PAGE_TOKENS;
            self.task.rotate(row, heads.query + kv_head, head.as_flattened_mut());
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
