//! Steps that only write, replayed as CUDA graphs. A batch is filled out to the next of a few sizes, which each have one.

use std::collections::HashMap;
use std::sync::Arc;

use aloft_kernels::gpu::{Gpu, Graph, Plan};
use aloft_types::model::Chunk;
use candle_core::{Result, Tensor};

/// Past this a step is so long that its launches cost nothing.
const MAX_ROWS: usize = 512;
/// Recordings that may fail before no more are tried.
const MAX_FAILURES: usize = 3;

pub struct Graphs {
    gpu: Arc<Gpu>,
    context: usize,
    by_rows: HashMap<usize, Recorded>,
    failures: usize,
}

/// Each run reads `plan`, and writes `output`.
struct Recorded {
    graph: Graph,
    plan: Plan,
    output: Tensor,
}

type Work<'a> = &'a mut dyn FnMut(&Plan) -> Result<Tensor>;

impl Graphs {
    pub fn new(gpu: Arc<Gpu>, context: usize) -> Self {
        Self { gpu, context, by_rows: HashMap::new(), failures: 0 }
    }

    /// The rows that a step is to be filled out to. `None` if it is not one for a graph.
    pub fn bucket(&self, chunks: &[Chunk<'_>]) -> Option<usize> {
        let (rows, whole) = (chunks.len(), chunks.len().next_power_of_two());
        let only_writes = chunks.iter().all(|chunk| (chunk.tokens.len(), chunk.logits) == (1, 1));
        (only_writes && rows <= MAX_ROWS && self.failures < MAX_FAILURES)
            .then(|| whole.min(rows.next_multiple_of((whole / 8).max(8))))
    }

    /// What it returns is overwritten by the next run.
    pub fn run(&mut self, plan: &Plan, work: Work<'_>) -> Result<Tensor> {
        if let Some(recorded) = self.by_rows.get_mut(&plan.rows()) {
            let fits = recorded.plan.overwrite(plan)?;
            return if fits { recorded.graph.run().map(|()| recorded.output.clone()) } else { work(plan) };
        }
        // The first step of a size runs as it is, since cuBLAS and the driver load code on its first use.
        let output = work(plan)?;
        match self.record(plan, output.zeros_like()?, work) {
            Ok(recorded) => _ = self.by_rows.insert(plan.rows(), recorded),
            Err(error) => {
                tracing::warn!(%error, rows = plan.rows(), "a step could not be recorded as a CUDA graph");
                self.failures += 1;
            }
        }
        Ok(output)
    }

    pub fn is_empty(&self) -> bool {
        self.by_rows.is_empty()
    }

    /// They hold on to the KV cache that they were recorded with.
    pub fn clear(&mut self) {
        self.by_rows.clear();
    }

    fn record(&self, plan: &Plan, output: Tensor, work: Work<'_>) -> Result<Recorded> {
        let plan = plan.with_room(self.context)?;
        let graph = self.gpu.record(&mut || self.gpu.copy(&output, &work(&plan)?))?;
        Ok(Recorded { graph, plan, output })
    }
}
