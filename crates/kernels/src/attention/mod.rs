//! Attention over a paged KV cache, with rotary positions and grouped heads.

mod attend;
mod cache;
mod head;
mod plan;

use std::cell::RefCell;
use std::marker::PhantomData;

use aloft_types::arithmetic::Attending;
use aloft_types::model::PAGE_TOKENS;
use bytemuck::{cast_slice_mut, zeroed_vec};
use candle_core::{CpuStorage, CustomOp1, Layout, Result, Shape, Tensor, bail};

pub use cache::{Heads, KvCache};
pub use plan::{AttentionPlan, checked_pages};

use crate::memory::Divided;
use crate::number::Number;
use crate::simd::{Kernel, LANES, Lanes, Simd};
use crate::{Cpu, rows_of};
use attend::Attend;
use cache::{Geometry, Half};
use head::Head;
use plan::Run;

impl Cpu {
    /// Stores the keys and values in `qkv`, then lets each of its queries attend.
    pub fn attention(
        &self,
        qkv: &Tensor,
        heads: Heads,
        cache: &mut KvCache,
        how: Attending<'_>,
        plan: &AttentionPlan,
    ) -> Result<Tensor> {
        qkv.apply_op1_no_bwd(&Attention { cpu: self, heads, cache: RefCell::new(cache), how, plan })
    }
}

struct Attention<'a> {
    cpu: &'a Cpu,
    heads: Heads,
    cache: RefCell<&'a mut KvCache>,
    how: Attending<'a>,
    plan: &'a AttentionPlan,
}

impl CustomOp1 for Attention<'_> {
    fn name(&self) -> &'static str {
        "aloft-paged-attention"
    }

    fn cpu_fwd(&self, qkv: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let mut cache = self.cache.borrow_mut();
        let (heads, rows, pages) = (self.heads, self.plan.rows, cache.pages());
        let geometry = &Geometry { heads, page_lines: cache.page_lines, bits: cache.bits };
        let memory = &mut cache.memory;
        let qkv = rows_of(qkv, layout, heads.qkv_width())?;
        if geometry.slot(0, self.how.layer + 1, 0) > geometry.page_lines
            || qkv.len() != rows * heads.qkv_width()
            || self.how.rotations.len() > rows * heads.dim
            || self.plan.kv_pages != pages
        {
            bail!("layer {} and shape {:?} do not match the cache and the plan", self.how.layer, layout.shape());
        }
        let mut output = self.cpu.pool.zeroed(rows * heads.query * heads.dim);
        match geometry.bits {
            8 => self.run::<i8>(geometry, cast_slice_mut(memory), qkv, &mut output),
            16 => self.run::<i16>(geometry, cast_slice_mut(memory), qkv, &mut output),
            32 => self.run::<f32>(geometry, cast_slice_mut(memory), qkv, &mut output),
            bits => bail!("no KV cache has {bits} bits"),
        }
        Ok((CpuStorage::F32(output), (rows, heads.query * heads.dim).into()))
    }
}

impl Attention<'_> {
    fn run<N: Number>(&self, geometry: &Geometry, cache: &mut [Lanes], qkv: &[f32], output: &mut [f32]) {
        let Self { cpu, how, plan, .. } = *self;
        let tasks = plan.bundles.len();
        // A head at a time, so that pages which sequences share are still in the CPU's cache.
        let task = |index: usize| {
            (Head { geometry, plan, qkv, how, kv_head: index / tasks }, &plan.runs[plan.bundles[index % tasks].clone()])
        };

        let slots = Divided::new(cache);
        cpu.pool.for_each(if how.stores { geometry.heads.kv * tasks } else { 0 }, |index| {
            let (head, runs) = task(index);
            for run in runs {
                let start = geometry.slot(plan.own_page(run), how.layer, head.kv_head);
                // SAFETY: a slot is one head of one page, and the plan gives no two runs the same page.
                let slot = unsafe { slots.part(start, 2 * geometry.half_slot()) };
                cpu.isa.run(Store::<N> { head, run, slot, number: PhantomData });
            }
        });

        let (cache, output) = (&*cache, &Divided::new(output));
        cpu.pool.for_each(geometry.heads.kv * tasks, |index| {
            let (head, runs) = task(index);
            cpu.isa.run(Attend::<N> { head, runs, cache, output, number: PhantomData });
        });
    }
}

struct Store<'a, N> {
    head: Head<'a>,
    run: &'a Run,
    slot: &'a mut [Lanes],
    number: PhantomData<N>,
}

impl<N: Number> Kernel for Store<'_, N> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let (heads, kv_head) = (self.head.geometry.heads, self.head.kv_head);
        let (keys, values) = self.slot.split_at_mut(self.slot.len() / 2);
        if self.run.positions.start.is_multiple_of(PAGE_TOKENS) {
            // The page's last sequence may have left a NaN, which no weight of zero would hide.
            values.fill([0.0; LANES]);
        }
        let ((key_steps, keys), (value_steps, values)) = (Half::<N>::to_write(keys), Half::<N>::to_write(values));
        let (mut head, mut counts) = (vec![[0.0; LANES]; heads.squares()], zeroed_vec(heads.squares()));
        for (row, position) in self.run.rows() {
            let at = position % PAGE_TOKENS;
            self.head.rotate(row, heads.query + kv_head, head.as_flattened_mut());
            key_steps[at] = N::count_steps(simd, &head, N::magnitude(simd, &head), &mut counts);
            for (square, counts) in keys.iter_mut().zip(&counts) {
                for dimension in 0..LANES {
                    *N::place(&mut square[dimension / 2], at, dimension % 2) = counts[dimension];
                }
            }
            head.as_flattened_mut()[..heads.dim]
                .copy_from_slice(self.head.given(row, heads.query + heads.kv + kv_head));
            value_steps[at] = N::count_steps(simd, &head, N::magnitude(simd, &head), &mut counts);
            for (square, counts) in values.iter_mut().zip(&counts) {
                for dimension in 0..LANES {
                    *N::place(&mut square[at / 2], dimension, at % 2) = counts[dimension];
                }
            }
        }
    }
}
