//! One model on one device: its logits beside the CPU's, and its speed through the real engine.

use std::time::{Duration, Instant};

use aloft_checkpoint::{Allotment, Architecture, Checkpoint, Footprint};
use aloft_models::Compute;
use aloft_types::model::{Chunk, PAGE_TOKENS, PageId};
use aloft_types::protocol::{Ending, Report, Sequence, Update};
use aloft_types::{BatchLimits, KvPrecision, Named, Precision, TokenId};
use aloft_worker::Engine;
use anyhow::{Context, Result, anyhow, bail};
use serde_json::{Value, json};

/// Of a row's root mean square. The CPU rounds the inputs of quantized products, which alone accounts for 3%.
pub const TOLERANCE: f32 = 0.08;
pub const ANSWER_TOKENS: usize = 32;
const BATCH_TOKENS: usize = 2_048;

/// Each second.
#[derive(Clone, Copy)]
pub struct Peak {
    pub bytes: f64,
    /// Multiply-adds.
    pub products: f64,
    pub quantized_products: f64,
}

pub struct Bench {
    pub compute: Compute,
    /// What its logits are held to.
    pub standard: Compute,
    pub memory_bytes: u64,
    pub peak: Peak,
    pub prompt_tokens: usize,
}

impl Bench {
    /// The worst row's.
    pub fn logit_error(&self, checkpoint: &Checkpoint, precision: Precision) -> Result<f32> {
        let (actual, expected) =
            (logits(&self.compute, checkpoint, precision)?, logits(&self.standard, checkpoint, precision)?);
        let error = |(actual, expected): (&Vec<f32>, &Vec<f32>)| {
            let difference: f32 =
                actual.iter().zip(expected).map(|(actual, expected)| (actual - expected).powi(2)).sum();
            let error = (difference / expected.iter().map(|value| value * value).sum::<f32>()).sqrt();
            if error.is_nan() { f32::INFINITY } else { error }
        };
        Ok(actual.iter().zip(&expected).map(error).fold(0.0, f32::max))
    }

    /// A row for each number of `sequences`. One that does not fit in the device has no figures.
    pub fn speeds(&self, checkpoint: &Checkpoint, precision: Precision, sequences: &[usize]) -> Result<Vec<Value>> {
        let memory =
            |count: usize| allotment(&checkpoint.architecture, precision, count, self.prompt_tokens + ANSWER_TOKENS);
        let most = sequences.iter().copied().filter(|&count| memory(count).total_bytes() <= self.memory_bytes).max();
        let load = |most| self.compute.load(checkpoint, precision, &memory(most)).map(|model| (most, model));
        let mut engine = most.map(load).transpose()?.map(|(most, model)| {
            Engine::new(model, BatchLimits { tokens: BATCH_TOKENS, sequences: most }, memory(most).kv_pages)
        });
        let row = |(round, &count): (usize, &usize)| {
            let mut row = json!({ "precision": precision.name(), "sequences": count, "fits": Some(count) <= most });
            if let Some(engine) = engine.as_mut().filter(|_| Some(count) <= most) {
                let times =
                    time(engine, checkpoint.architecture.vocabulary, [count, self.prompt_tokens], round as u64)?;
                let figures = self.figures(&checkpoint.architecture, precision, count, times);
                [row["prefill"], row["decode"]] = figures;
            }
            Ok(row)
        };
        sequences.iter().enumerate().map(row).collect()
    }

    /// From the time to read all the prompts, and that of one step of all the answers.
    fn figures(
        &self,
        architecture: &Architecture,
        precision: Precision,
        count: usize,
        [prefill, decode]: [Duration; 2],
    ) -> [Value; 2] {
        let (work, footprint, context) = (
            architecture.work(),
            allotment(architecture, precision, 1, 1).footprint,
            self.prompt_tokens + ANSWER_TOKENS / 2,
        );
        // Of the embedding, a step reads only its own rows.
        let weights =
            footprint.weights as f64 * (work.per_token + work.per_logit_row) as f64 / architecture.parameters() as f64;
        let kv_per_token =
            (architecture.kv_layers() * architecture.kv_heads * architecture.head_dim * 2 * footprint.kv_bits / 8)
                as f64;
        let peak_products =
            if precision == Precision::Bf16 { self.peak.products } else { self.peak.quantized_products };
        // The last layer stops after attention, but for the rows that give logits.
        let qkv = architecture.hidden * (architecture.query_heads + 2 * architecture.kv_heads) * architecture.head_dim;
        let skipped = work.per_token / architecture.kv_layers() as u64 - qkv as u64;
        let figures = |time: Duration, start: usize, tokens: usize| {
            let (seconds, steps) = (time.as_secs_f64(), (count * tokens).div_ceil(BATCH_TOKENS));
            let chunk = Chunk { tokens: &vec![0; tokens], start, pages: &[], logits: 1 };
            let products = (work.of(&chunk) - skipped * (tokens as u64 - 1)) * count as u64;
            let bytes = weights * steps as f64 + kv_per_token * (count * (start + tokens)) as f64;
            json!({
                "tokens_per_second": (count * tokens) as f64 / seconds,
                "bandwidth_share": bytes / seconds / self.peak.bytes,
                "arithmetic_share": products as f64 / seconds / peak_products,
            })
        };
        [figures(prefill, 0, self.prompt_tokens), figures(decode, context, 1)]
    }
}

fn allotment(architecture: &Architecture, precision: Precision, sequences: usize, context: usize) -> Allotment {
    let batch = BatchLimits { tokens: BATCH_TOKENS, sequences };
    let footprint = Footprint::of(architecture, precision, KvPrecision::Auto, batch);
    Allotment { footprint, kv_pages: sequences * context.div_ceil(PAGE_TOKENS), context }
}

fn random_tokens(vocabulary: usize, count: usize, seed: u64) -> Vec<TokenId> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| random.u32(..vocabulary as u32)).collect()
}

/// Of three prompts in one step, and then of enough steps of one token each for a graph to be replayed.
fn logits(compute: &Compute, checkpoint: &Checkpoint, precision: Precision) -> Result<Vec<Vec<f32>>> {
    const PROMPTS: [usize; 3] = [3, 15, 50];
    const CONTEXT: usize = 64;
    let memory = allotment(&checkpoint.architecture, precision, PROMPTS.len(), CONTEXT);
    let (mut model, mut rows) = (compute.load(checkpoint, precision, &memory)?, Vec::new());
    let (tokens, pages) = (
        random_tokens(checkpoint.architecture.vocabulary, CONTEXT, 0),
        Vec::from_iter((0..memory.kv_pages as PageId).rev()),
    );
    for step in 0..4 {
        let chunks = PROMPTS.iter().zip(pages.chunks(CONTEXT / PAGE_TOKENS)).map(|(&prompt, pages)| {
            let start = if step == 0 { 0 } else { prompt + step - 1 };
            Chunk { tokens: &tokens[start..prompt + step], start, pages, logits: 1 }
        });
        let outcome = model.forward(&Vec::from_iter(chunks), &mut |row| rows.push(row.to_vec()), &mut || false);
        outcome.map_err(|error| anyhow!(error))?;
    }
    Ok(rows)
}

/// The time to read `count` new prompts of `length`, and the median of the steps that write a token for each.
fn time(engine: &mut Engine, vocabulary: usize, [count, length]: [usize; 2], round: u64) -> Result<[Duration; 2]> {
    let mut run = |lot: u64, max_tokens: usize| {
        let prompts = random_tokens(vocabulary, count * length, 2 * round + lot);
        finish(engine, prompts.chunks(length).zip(0..).map(|(prompt, id)| Sequence::greedy(id, prompt, max_tokens)))
    };
    // The first lot warms up. The second is still in the prefix cache when it comes again.
    run(0, 1)?;
    let prefill = run(1, 1)?.iter().map(|(time, _)| time).sum();
    let mut steps: Vec<_> = run(1, ANSWER_TOKENS)?.into_iter().filter(|&(_, written)| written == count).collect();
    steps.sort_unstable();
    Ok([prefill, steps.get(steps.len() / 2).context("the sequences were never all in one step")?.0])
}

/// Each step's time, and how many tokens it wrote if it read none.
fn finish(engine: &mut Engine, sequences: impl Iterator<Item = Sequence>) -> Result<Vec<(Duration, usize)>> {
    let (mut report, mut steps) = (Report::new(), Vec::new());
    sequences.for_each(|sequence| engine.start(sequence, None, &mut report));
    while engine.urgency().is_some() {
        let started = Instant::now();
        engine.step(&mut |more| report.extend(more), &mut |_| false);
        let (time, activity) = (started.elapsed(), engine.take_activity());
        steps.push((time, if activity.reading.is_zero() { activity.sequences as usize } else { 0 }));
    }
    for (_, update) in report {
        if let Update::Ended(Ending::Failed(problem)) = update {
            bail!("a step failed: {problem}");
        }
    }
    Ok(steps)
}
