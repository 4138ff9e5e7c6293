//! Decode steps, replayed as CUDA graphs. A batch is filled out to the next of a few sizes, which each have one.

use std::collections::BTreeMap;

use aloft_kernels::gpu::{Gpu, Graph, Plan};
use aloft_types::model::Chunk;
use candle_core::{Result, Tensor};

/// Past this a step is so long that its launches cost nothing.
const MAX_ROWS: usize = 512;

/// By their number of rows.
#[derive(Default)]
pub struct Graphs(BTreeMap<usize, Recorded>);

/// Each run reads `plans`, and writes `output`.
struct Recorded {
    graph: Graph,
    /// For each table of the KV cache.
    plans: Vec<Plan>,
    output: Tensor,
}

impl Graphs {
    /// The sizes that cover batches of up to `sequences`, largest first, so that the smaller ones reuse its memory.
    pub fn sizes(sequences: usize) -> Vec<usize> {
        let size = |rows: usize| {
            let whole = rows.next_power_of_two();
            whole.min(rows.next_multiple_of((whole / 8).max(8))).min(sequences)
        };
        let mut sizes: Vec<_> = (1..=sequences.min(MAX_ROWS)).rev().map(size).collect();
        sizes.dedup();
        sizes
    }

    /// Records `work` for plans of these ones' shape, with sequences of up to `context`.
    pub fn record(
        &mut self,
        gpu: &Gpu,
        plans: &[Plan],
        context: usize,
        work: &mut dyn FnMut(&[Plan]) -> Result<Tensor>,
    ) -> Result<()> {
        // It runs as it is first, since cuBLAS and the driver load code on its first use.
        let output = work(plans)?.zeros_like()?;
        let plans = plans.iter().map(|plan| plan.with_room(context)).collect::<Result<Vec<_>>>()?;
        let graph = gpu.record(&mut || gpu.copy(&output, &work(&plans)?))?;
        // The first run uploads the graph and maps its memory.
        graph.run()?;
        self.0.insert(plans[0].rows(), Recorded { graph, plans, output });
        Ok(())
    }

    /// The rows that a step is to be filled out to. `None` if it is not one for a graph.
    pub fn rows_for(&self, chunks: &[Chunk<'_>]) -> Option<usize> {
        let only_decodes =
            chunks.iter().all(|chunk| (chunk.tokens.len(), chunk.logits) == (1, 1) && chunk.adapter.is_none());
        self.0.range(chunks.len()..).next().filter(|_| only_decodes).map(|(&rows, _)| rows)
    }

    /// What it returns is overwritten by the next run. `None` means that the caller must launch the step itself.
    pub fn replay(&mut self, plans: &[Plan]) -> Result<Option<Tensor>> {
        let Some(recorded) = self.0.get(&plans[0].rows()) else { return Ok(None) };
        for (own, plan) in recorded.plans.iter().zip(plans) {
            if !own.overwrite(plan)? {
                return Ok(None);
            }
        }
        match recorded.graph.run() {
            Ok(()) => Ok(Some(recorded.output.clone())),
            Err(error) => {
                tracing::warn!(%error, rows = plans[0].rows(), "a CUDA graph failed to launch, so this model stops using graphs");
                self.0.clear();
                Ok(None)
            }
        }
    }
}
