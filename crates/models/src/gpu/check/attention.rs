//! The checks that need a KV cache.

use std::ops::Range;

use aloft_checkpoint::Rope;
use aloft_kernels::Heads;
use aloft_kernels::gpu::{Cache, Plan, RmsNorm};
use aloft_types::arithmetic::{Encoding, Reach};
use aloft_types::model::{Chunk, PAGE_TOKENS, PageId};
use candle_core::{Result, Tensor, bail};

use super::{Check, difference, worst};
use crate::gpu::graphs::Graphs;
use crate::gpu::operations::{GpuRope, Operations};

/// One for each kernel, and one that does not fill its kernel.
pub const SHAPES: [(Heads, Reach); 4] = [
    (Heads { query: 8, kv: 1, dim: 64 }, Reach::Causal),
    (Heads { query: 6, kv: 2, dim: 128 }, Reach::Causal),
    (Heads { query: 2, kv: 2, dim: 256 }, Reach::Window(20)),
    (Heads { query: 3, kv: 3, dim: 80 }, Reach::Everywhere),
];
const VOCABULARY: usize = 70;

/// Sequences at some positions, in pages that are out of order.
struct Batch {
    sequences: Vec<(Range<usize>, Vec<PageId>)>,
    tokens: Vec<u32>,
    pages: usize,
}

impl Check {
    /// For any shape. A lone token has a context of `longest`, and a prompt has almost as much.
    pub fn attention(&self, heads: Heads, reach: Reach, longest: usize) -> Result<f32> {
        let prompt = longest.saturating_sub(75)..longest - 3;
        let batch = self.batch([0..1, 0..37, 15..16, 21..39, 16..17, longest - 1..longest, 31..33, prompt]);
        let cache = self.filled_cache(heads, &batch)?;
        let plan = self.plan(&batch, &cache, 0, Range::clone)?;
        let queries = self.tensor(&[plan.rows(), heads.query * heads.dim])?.to_dtype(self.gpu().half())?;
        // Sharp enough that a few positions decide each row, so that a wrong one shows.
        let scale = 2.0 / (heads.dim as f32).sqrt();
        self.compare(|way| Ok([way.attend(&queries, reach, scale, (&cache, 0), &plan)?]))
    }

    pub(super) fn rope_and_store(&self, heads: Heads) -> Result<f32> {
        let batch = self.batch([0..19, 15..16, 290..300]);
        let weights = [self.tensor(&[heads.dim])?, self.tensor(&[heads.dim])?];
        let qkv = self.tensor(&[30, (heads.query + 2 * heads.kv) * heads.dim])?;
        let norms = weights.each_ref().map(|weight| RmsNorm { weight, epsilon: 0.1 });
        let whole = self.gpu_rope(heads.dim / 2)?;
        let partial = self.gpu_rope(heads.dim / 8)?;
        worst([(None, None), (None, Some(&whole)), (Some(norms), Some(&partial))].map(|(norms, gpu_rope)| {
            self.compare(|way| {
                let cache = Cache::new(self.gpu(), 1, heads, batch.pages)?;
                let queries = way.rotate_and_store(
                    &qkv,
                    norms,
                    gpu_rope,
                    (&cache, 0),
                    &self.plan(&batch, &cache, 0, Range::clone)?,
                )?;
                Ok([queries, cache.layer(0).clone()])
            })
        }))
    }

    /// A layer is recorded with no sequence, and replayed for several batches.
    pub(super) fn graphs(&self) -> Result<f32> {
        let heads = Heads { query: 2, kv: 1, dim: 64 };
        let weight = self.tensor(&[300])?;
        let [table, _] = self.matrix(Encoding::Q8, VOCABULARY, 300)?;
        let [qkv, _] = self.matrix(Encoding::Bf16, 256, 300)?;
        let mut batch = self.batch([5..6, 40..41, 16..17, 90..91]);
        let cache = self.filled_cache(heads, &batch)?;
        let gpu_rope = self.gpu_rope(32)?;
        let (way, norm): (&Operations, _) = (&self.ours, RmsNorm { weight: &weight, epsilon: 0.1 });
        let layer = |plan: &Plan| {
            let [_, normed] = way.add_norm(way.gather(&table, &plan.tokens(), 1.0)?, None, None, norm)?;
            let queries =
                way.rotate_and_store(&way.multiply(&normed, &qkv)?, None, Some(&gpu_rope), (&cache, 0), plan)?;
            way.attend(&queries, Reach::Causal, 1e-3, (&cache, 0), plan)
        };
        let mut graphs = Graphs::default();
        graphs.record(self.gpu(), &[self.gpu().plan(&[], 4, &cache, VOCABULARY, None)?], 100, &mut |plans| {
            layer(&plans[0])
        })?;
        worst([0, 1, 2].map(|_| {
            let plan = self.plan(&batch, &cache, 4, Range::clone)?;
            batch.sequences.remove(0);
            let Some(replayed) = graphs.replay(std::slice::from_ref(&plan))? else {
                bail!("a graph could not be replayed")
            };
            difference(&replayed, &layer(&plan)?)
        }))
    }

    fn batch<const N: usize>(&self, positions: [Range<usize>; N]) -> Batch {
        let counts = positions.each_ref().map(|positions| positions.end.div_ceil(PAGE_TOKENS));
        let (pages, mut random) = (counts.iter().sum::<usize>(), self.random.borrow_mut());
        let mut free = Vec::from_iter(0..pages as PageId);
        random.shuffle(&mut free);
        Batch {
            sequences: positions.into_iter().zip(counts.map(|count| free.drain(..count).collect())).collect(),
            tokens: (0..pages * PAGE_TOKENS).map(|_| random.u32(..VOCABULARY as u32)).collect(),
            pages,
        }
    }

    /// `span` gives a sequence's positions in this step, from its own.
    fn plan(&self, batch: &Batch, cache: &Cache, rows: usize, span: fn(&Range<usize>) -> Range<usize>) -> Result<Plan> {
        let chunks = batch.sequences.iter().map(|(own, pages)| Chunk {
            tokens: &batch.tokens[span(own)],
            start: span(own).start,
            pages,
            logits: 0,
            ..Chunk::default()
        });
        self.gpu().plan(&chunks.collect::<Vec<_>>(), rows, cache, VOCABULARY, None)
    }

    /// What lies past each sequence's end is not a number, as a failed step may have left it.
    fn filled_cache(&self, heads: Heads, batch: &Batch) -> Result<Cache> {
        let cache = Cache::new(self.gpu(), 1, heads, batch.pages)?;
        let layer = cache.layer(0);
        layer.slice_set(
            &Tensor::full(f32::NAN, layer.shape(), layer.device())?.contiguous()?.to_dtype(layer.dtype())?,
            0,
            0,
        )?;
        let plan = self.plan(batch, &cache, 0, |own| 0..own.end)?;
        let qkv = self.tensor(&[plan.rows(), (heads.query + 2 * heads.kv) * heads.dim])?;
        self.plain.rotate_and_store(&qkv, None, None, (&cache, 0), &plan)?;
        Ok(cache)
    }

    fn gpu_rope(&self, pairs: usize) -> Result<GpuRope> {
        let frequencies = (0..pairs).map(|pair| 1e4f32.powf(-(pair as f32) / pairs as f32)).collect();
        GpuRope::new(Rope::from_frequencies(frequencies, 1.25), self.gpu().device())
    }
}
