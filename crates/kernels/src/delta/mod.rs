//! Linear attention by the [gated delta rule](DeltaRule), with each sequence's state in pages of the KV cache.
//!
//! Tokens are taken one at a time, so a sequence gets the same bits however it is cut into chunks. Each task has one part
//! of the state, for every sequence in turn. A chunk may therefore start from a snapshot that an earlier one saves.

mod convolve;
mod layer;
mod plan;
mod recur;
mod states;

use std::cell::RefCell;

use aloft_types::arithmetic::{DeltaRule, STATE_LANES};
use bytemuck::cast_slice_mut;
use candle_core::{CpuStorage, CustomOp2, Layout, Result, Shape, Tensor, bail};

pub use plan::{StatePlan, StateSequence};

use crate::memory::Divided;
use crate::simd::{LANES, Lanes};
use crate::{Cpu, KvCache, rows_of};
use convolve::Convolve;
use layer::Layer;
use recur::{Finish, Recur};
use states::PagedStates;

const _: () = assert!(STATE_LANES == LANES);

impl Cpu {
    /// Each row of `qkvz` has a token's queries, keys, values and gates.
    pub fn delta_rule(
        &self,
        [qkvz, rates]: [&Tensor; 2],
        cache: &mut KvCache,
        rule: &DeltaRule,
        plan: &StatePlan,
    ) -> Result<Tensor> {
        qkvz.apply_op2_no_bwd(rates, &Delta { cpu: self, cache: RefCell::new(cache), rule, plan })
    }
}

struct Delta<'a> {
    cpu: &'a Cpu,
    cache: RefCell<&'a mut KvCache>,
    rule: &'a DeltaRule,
    plan: &'a StatePlan,
}

impl CustomOp2 for Delta<'_> {
    fn name(&self) -> &'static str {
        "aloft-delta-rule"
    }

    fn cpu_fwd(
        &self,
        qkvz: &CpuStorage,
        layout: &Layout,
        rates: &CpuStorage,
        of_rates: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let Self { cpu, rule, plan, .. } = *self;
        let (heads, rows) = (rule.heads, plan.rows());
        let outputs = heads.values * heads.value_dim;
        let (qkvz, rates) =
            (rows_of(qkvz, layout, heads.channels() + outputs)?, rows_of(rates, of_rates, 2 * heads.values)?);
        let mut cache = self.cache.borrow_mut();
        let (first, page_vectors) = (rule.slot * heads.state_vectors(), cache.page_lines);
        let is_too_small = |state: &[u32]| state.len() * page_vectors < first + heads.state_vectors();
        if [layout.dims()[0], of_rates.dims()[0]] != [rows; 2] || plan.states().any(is_too_small) {
            bail!("linear-attention layer {} and shape {:?} do not match the plan", rule.slot, layout.shape());
        }
        let states = PagedStates { cache: Divided::new(cast_slice_mut(&mut cache.memory)), page_vectors, first };
        let layer = &Layer { rule, plan, states, qkvz, rows };

        // As `[head, row, vector]`, and `[value head, row]`.
        let mut convolved: Vec<Lanes> = cpu.pool.zeroed(rows * heads.channel_vectors());
        let mut factors = vec![[0.0; 2]; heads.values * rows];
        let (all_convolved, all_factors) = (Divided::new(&mut convolved), Divided::new(&mut factors));
        cpu.pool.for_each(2 * heads.keys + heads.values, |index| {
            let head = layer.head(index);
            // SAFETY: each head has its own vectors, and one task.
            let output = unsafe { all_convolved.part(head.first_vector * rows, head.vectors() * rows) };
            cpu.isa.run(Convolve { layer, index, output });
            if let Some(value_head) = index.checked_sub(2 * heads.keys) {
                // SAFETY: likewise.
                let factors = unsafe { all_factors.part(value_head * rows, rows) };
                for (factors, rates) in factors.iter_mut().zip(rates.chunks_exact(2 * heads.values)) {
                    *factors = rule.strength_and_decay(rates, value_head);
                }
            }
        });

        // As `[value head, vector, row]`.
        let mut read: Vec<Lanes> = cpu.pool.zeroed(heads.values * heads.value_dim.div_ceil(LANES) * rows);
        cpu.pool.for_each_chunk(&mut read, rows, |strip, output| {
            cpu.isa.run(Recur { layer, strip, convolved: &convolved, factors: &factors, output });
        });

        let mut output = cpu.pool.zeroed(rows * outputs);
        cpu.pool.for_each_chunk(&mut output, outputs, |row, output| {
            cpu.isa.run(Finish { layer, row, read: &read, output })
        });
        Ok((CpuStorage::F32(output), (rows, outputs).into()))
    }
}
