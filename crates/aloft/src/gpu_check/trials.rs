//! One model on one device: its logits beside the CPU's, and its speed through the real engine.

use std::ops::Range;
use std::time::{Duration, Instant};

use aloft_checkpoint::{Allotment, Checkpoint, Demand};
use aloft_engine::{Engine, Forced, run_forced};
use aloft_fleet::allot;
use aloft_models::Compute;
use aloft_types::memory::DeviceSize;
use aloft_types::model::{Chunk, PAGE_TOKENS};
use aloft_types::protocol::{Report, Sequence, Update};
use aloft_types::{BatchSettings, KvPrecision, Named, Precision, TokenId};
use anyhow::{Context, Result, anyhow, bail};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::random_model::POSITIONS;

/// Of a row's root mean square. The CPU rounds the inputs of quantized products, which alone accounts for 3%.
pub const TOLERANCE: f32 = 0.08;
pub const DECODE_TOKENS: usize = 32;
/// On a CPU. A GPU has its own default, as it would in serving.
const CPU_BATCH_TOKENS: usize = 2_048;
const LONG_PROMPT_TOKENS: usize = POSITIONS - PAGE_TOKENS;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Peak {
    pub bytes_per_second: f64,
    pub flops: f64,
    pub quantized_flops: f64,
}

/// Times prefill and decode of one model, through the engine.
pub struct SpeedTest {
    pub checkpoint: Checkpoint,
    pub precision: Precision,
    pub is_on_gpu: bool,
    pub memory_bytes: u64,
    pub peak: Option<Peak>,
    pub prompt_tokens: usize,
}

impl SpeedTest {
    /// Publishes a row for each number of `sequences`, and on a GPU one for a long prompt. A batch that does not fit in
    /// the device has no figures.
    pub fn speeds(&self, compute: &Compute, sequences: &[usize], publish: &dyn Fn(Value) -> Result<()>) -> Result<()> {
        let precision = self.precision.name();
        let context = self.prompt_tokens + DECODE_TOKENS;
        let most = sequences.iter().copied().filter(|&count| self.memory(count, context).is_some()).max();
        let with_long_prompt = most.and_then(|most| self.memory(most, POSITIONS)).filter(|_| self.is_on_gpu);
        let memory = with_long_prompt.or_else(|| self.memory(most?, context));
        let load = |memory: Allotment| {
            let model = compute.load(&self.checkpoint, self.precision, &memory)?;
            anyhow::Ok((Engine::new(model, memory.batch, memory.kv_pages), memory))
        };
        let mut loaded = memory.map(load).transpose()?;
        let vocabulary = self.checkpoint.architecture.vocabulary;

        for (round, &count) in (0..).zip(sequences) {
            let mut row = json!({ "precision": precision, "sequences": count, "fits": Some(count) <= most });
            if let Some((engine, memory)) = loaded.as_mut().filter(|_| Some(count) <= most) {
                let [prefill, decode] = time(engine, vocabulary, [count, self.prompt_tokens], round)?;
                row["prefill"] = self.figures(memory, prefill, count, 0..self.prompt_tokens);
                let middle = self.prompt_tokens + DECODE_TOKENS / 2;
                row["decode"] = self.figures(memory, decode, count, middle..middle + 1);
            }
            publish(json!({ "speeds": [row] }))?;
        }
        if let Some((engine, memory)) = loaded.as_mut().filter(|_| with_long_prompt.is_some()) {
            let prompt = Sequence::greedy(0, &random_tokens(vocabulary, LONG_PROMPT_TOKENS, u64::MAX), 1);
            let time = finish(engine, [prompt].into_iter())?.iter().map(|(time, _)| time).sum();
            let prefill = self.figures(memory, time, 1, 0..LONG_PROMPT_TOKENS);
            publish(
                json!({ "long_prompts": [{ "precision": precision, "tokens": LONG_PROMPT_TOKENS, "prefill": prefill }] }),
            )?;
        }
        Ok(())
    }

    /// With room for the timed prompts and answers of that many sequences, and for one of `longest`. `None` if that
    /// does not fit.
    fn memory(&self, sequences: usize, longest: usize) -> Option<Allotment> {
        let batch = BatchSettings { tokens: (!self.is_on_gpu).then_some(CPU_BATCH_TOKENS), sequences: Some(sequences) };
        let demand = Demand { batch, ..demand(&self.checkpoint, self.precision, longest) };
        let most = allot(&[demand], DeviceSize { memory_bytes: self.memory_bytes, is_gpu: self.is_on_gpu }).ok()?[0];
        let layout = most.footprint.kv_layout;
        let batch_pages = layout.kv_pages_for(sequences, self.prompt_tokens + DECODE_TOKENS);
        let kv_pages = batch_pages.max(layout.kv_pages_for(1, longest));
        (kv_pages <= most.kv_pages).then_some(Allotment { kv_pages, ..most })
    }

    /// From the `time` that `count` sequences took, each over those positions.
    fn figures(&self, memory: &Allotment, time: Duration, count: usize, positions: Range<usize>) -> Value {
        let architecture = &self.checkpoint.architecture;
        let footprint = memory.footprint;
        let tokens = positions.len();
        let work = architecture.work();
        let layers = architecture.stack.layers.len();
        let seconds = time.as_secs_f64();
        // Of the embedding, a step reads only its own rows.
        let read_share = (work.per_token + work.per_logit_row) as f64 / architecture.parameters() as f64;
        let steps = (count * tokens).div_ceil(memory.batch.tokens);
        let kv_numbers = architecture.stack.attentions().map(|layer| 2 * layer.kv_heads.count * layer.kv_heads.dim);
        let kv_per_token = kv_numbers.sum::<usize>() * footprint.kv_bits / 8;
        let bytes =
            footprint.weights as f64 * read_share * steps as f64 + (kv_per_token * count * positions.end) as f64;

        // The last layer stops after attention, but for the rows that give logits.
        let qkv = architecture.hidden * architecture.stack.layers[layers - 1].mixer.input().rows();
        let skipped = work.per_token / layers as u64 - qkv as u64;
        let chunk =
            Chunk { tokens: &vec![0; tokens], start: positions.start, pages: &[], logits: 1, ..Chunk::default() };
        let flops = 2 * (work.of(&chunk) - skipped * (tokens as u64 - 1)) * count as u64;
        let peak_flops = |peak: Peak| if self.precision == Precision::Bf16 { peak.flops } else { peak.quantized_flops };
        json!({
            "tokens_per_second": (count * tokens) as f64 / seconds,
            "bandwidth_share": self.peak.map(|peak| bytes / seconds / peak.bytes_per_second),
            "arithmetic_share": self.peak.map(|peak| flops as f64 / seconds / peak_flops(peak)),
        })
    }
}

/// The worst row's, from the logits that `standard` gives.
pub fn logit_error(
    compute: &Compute,
    standard: &Compute,
    checkpoint: &Checkpoint,
    precision: Precision,
) -> Result<f32> {
    let actual = logits(compute, checkpoint, precision)?;
    let expected = logits(standard, checkpoint, precision)?;
    let error = |(actual, expected): (&Vec<f32>, &Vec<f32>)| {
        let difference: f32 = actual.iter().zip(expected).map(|(actual, expected)| (actual - expected).powi(2)).sum();
        let error = (difference / expected.iter().map(|value| value * value).sum::<f32>()).sqrt();
        if error.is_nan() { f32::INFINITY } else { error }
    };
    Ok(actual.iter().zip(&expected).map(error).fold(0.0, f32::max))
}

fn demand(checkpoint: &Checkpoint, precision: Precision, context: usize) -> Demand<'_> {
    Demand {
        name: "check",
        architecture: &checkpoint.architecture,
        precision,
        kv_precision: KvPrecision::Auto,
        context: Some(context),
        kv_bytes: None,
        batch: BatchSettings::default(),
        draft: None,
        adapter_bytes: 0,
    }
}

fn random_tokens(vocabulary: usize, count: usize, seed: u64) -> Vec<TokenId> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| random.u32(..vocabulary as u32)).collect()
}

/// Of three prompts in one step, and then of steps of one token each, which replay a graph that has a row to spare.
fn logits(compute: &Compute, checkpoint: &Checkpoint, precision: Precision) -> Result<Vec<Vec<f32>>> {
    const PROMPTS: [usize; 3] = [3, 15, 50];
    const CONTEXT: usize = 64;
    let batch = BatchSettings { tokens: None, sequences: Some(PROMPTS.len() + 1) };
    let memory = allot(
        &[Demand { batch, ..demand(checkpoint, precision, CONTEXT) }],
        DeviceSize { memory_bytes: u64::MAX, is_gpu: false },
    )?[0];
    let mut model = compute.load(checkpoint, precision, &memory)?;
    let mut rows = Vec::new();
    let tokens = random_tokens(checkpoint.architecture.vocabulary, CONTEXT, 0);
    let sequences = PROMPTS.map(|length| Forced {
        prompt: &tokens[..length],
        logits_from: length - 1,
        decoded: &tokens[length..length + 3],
    });
    run_forced(&mut *model, (memory.batch, memory.kv_pages), &sequences, &mut |row| rows.push(row.to_vec()), &|| ())
        .map_err(|error| anyhow!(error))?;
    Ok(rows)
}

/// The time to prefill `count` new prompts of `length`, and the median of the steps that decode a token for each.
fn time(engine: &mut Engine, vocabulary: usize, [count, length]: [usize; 2], round: u64) -> Result<[Duration; 2]> {
    let mut run = |batch: u64, max_tokens: usize| {
        let prompts = random_tokens(vocabulary, count * length, 2 * round + batch);
        finish(engine, prompts.chunks(length).zip(0..).map(|(prompt, id)| Sequence::greedy(id, prompt, max_tokens)))
    };
    // The first batch warms up. The second is still in the prefix cache when it comes again.
    run(0, 1)?;
    let prefill = run(1, 1)?.iter().map(|(time, _)| time).sum();
    let mut steps: Vec<_> = run(1, DECODE_TOKENS)?.into_iter().filter(|&(_, decoded)| decoded == count).collect();
    steps.sort_unstable();
    Ok([prefill, steps.get(steps.len() / 2).context("the sequences were never all in one step")?.0])
}

/// Each step's time, and how many tokens it decoded if it did no prefill.
fn finish(engine: &mut Engine, sequences: impl Iterator<Item = Sequence>) -> Result<Vec<(Duration, usize)>> {
    let (mut report, mut steps) = (Report::new(), Vec::new());
    for sequence in sequences {
        engine.start(sequence, None, &mut report);
    }
    while engine.urgency().is_some() {
        let started = Instant::now();
        engine.step(&mut |more| report.extend(more), &mut |_| false);
        let (time, activity) = (started.elapsed(), engine.take_activity());
        steps.push((time, if activity.prefill.is_zero() { activity.sequences as usize } else { 0 }));
    }
    for (_, update) in report {
        if let Update::Ended(ending) = &update
            && let Some(problem) = ending.problem()
        {
            bail!("a step failed: {problem}");
        }
    }
    Ok(steps)
}
