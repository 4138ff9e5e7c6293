//! Measuring a worker's profile from outside, with a few requests that each isolate one of its terms.

use aloft_types::BatchLimits;
use aloft_types::model::KvLayout;
use anyhow::{Result, bail};
use futures_util::future::join_all;
use tokio::time::Instant;

use super::server::{Measurement, Server};
use super::trial::Progress;
use crate::outcome::Outcome;
use crate::profile::Profile;
use crate::traffic::RequestSpec;

const SHORT_PROMPT: usize = 32;
/// A long one is at least this, if the model takes it, so that attention shows.
const LONG_PROMPTS: [usize; 2] = [1_024, 4_096];
/// The whole is measured this often, since a machine's speed wanders.
const PASSES: usize = 3;
const BATCH_SIZES: [usize; 9] = [1, 2, 4, 8, 16, 32, 64, 128, 256];
/// No larger batch is tried once a step takes this long.
const SLOWEST_STEP: f64 = 0.5;
/// A batch's answers last about this long, so that all its requests overlap.
const BATCH_SECONDS: f64 = 1.5;
const LONG_PROMPT_BATCH: usize = 4;
const TRIES: usize = 3;

/// `batch_tokens` cannot be seen from outside.
pub async fn profile(
    server: &Server,
    usual_prompt: usize,
    batch_tokens: usize,
    progress: Progress<'_>,
) -> Result<Profile> {
    let mut passes = Vec::new();
    for number in 1..=PASSES {
        passes.push(
            pass(server, usual_prompt, batch_tokens, &|line| progress(&format!("pass {number} of {PASSES}: {line}")))
                .await?,
        );
    }
    passes.sort_by_key(|pass| (pass.batch_sequences, pass.step_ms.len()));
    let usual = |term: &dyn Fn(&Profile) -> f64| median(&mut passes.iter().map(term).collect::<Vec<_>>());
    let middle = &passes[PASSES / 2];
    Ok(Profile {
        step_ms: middle
            .step_ms
            .iter()
            .map(|&(size, _)| (size, usual(&|pass| pass.decode_seconds(size, 0.0) * 1e3)))
            .collect(),
        prompt_token_ms: usual(&|pass| pass.prompt_token_ms),
        prompt_attention_us: usual(&|pass| pass.prompt_attention_us),
        answer_attention_us: usual(&|pass| pass.answer_attention_us),
        overhead_ms: usual(&|pass| pass.overhead_ms),
        ..middle.clone()
    })
}

async fn pass(server: &Server, usual_prompt: usize, batch_tokens: usize, progress: Progress<'_>) -> Result<Profile> {
    progress("timing prompts");
    let mut long = usual_prompt.clamp(LONG_PROMPTS[0], LONG_PROMPTS[1]);
    while long > 4 * SHORT_PROMPT && send_together(server, 1, long + 128, 1).await.is_err() {
        long /= 2;
    }
    let mut prompts = [(0.0, 0.0); 3];
    for (point, length) in prompts.iter_mut().zip([SHORT_PROMPT, (long / 3).max(2 * SHORT_PROMPT), long]) {
        *point = (length as f64, send_together(server, 1, length, 1).await?[0].outcome.first_token);
    }

    let (mut step_ms, mut batch_limit, mut step) = (Vec::new(), None, 0.05);
    for size in BATCH_SIZES {
        progress(&format!("timing {size} answers at once"));
        let measurements = match send_together(server, size, 4, ((BATCH_SECONDS / step) as usize).clamp(24, 256)).await
        {
            Err(_) if size > 1 => break,
            measurements => measurements?,
        };
        let together = most_at_once(measurements.iter().map(|measurement| &measurement.outcome), |_| 1);
        batch_limit = (together < measurements.len() * 3 / 4 + 1 && size > 1).then_some(together.max(size / 2));
        step = usual_gap(&measurements).max(2e-5);
        let sequences = batch_limit.unwrap_or(size);
        if sequences > size / 2 {
            step_ms.push((sequences, step * 1e3));
        }
        if batch_limit.is_some() || step > SLOWEST_STEP {
            break;
        }
    }
    let largest = step_ms.last().map_or(1, |point| point.0);
    let [overhead, per_token, per_position] = parabola(prompts);
    let mut profile = Profile {
        step_ms,
        prompt_token_ms: (per_token * 1e3).max(1e-5),
        prompt_attention_us: per_position * 2e6,
        answer_attention_us: 0.0,
        overhead_ms: overhead * 1e3,
        batch_sequences: batch_limit.unwrap_or(largest.max(BatchLimits::default().sequences)).min(batch_tokens),
        batch_tokens,
        paced_step_ms: None,
        kv_tokens: None,
        kv_layout: KvLayout::default(),
        gpu: None,
        memory: None,
    };

    progress("timing answers to long prompts");
    let measurements = send_together(server, LONG_PROMPT_BATCH.min(largest), long, 96).await?;
    let together = most_at_once(measurements.iter().map(|measurement| &measurement.outcome), |_| 1).max(1);
    let extra = (usual_gap(&measurements) - profile.decode_seconds(together, 0.0)).max(0.0);
    profile.answer_attention_us = extra / (together * long) as f64 * 1e6;
    Ok(profile)
}

/// The highest sum of `weight` over the answers that were decoding at one time.
pub fn most_at_once<'a>(outcomes: impl Iterator<Item = &'a Outcome>, weight: impl Fn(&Outcome) -> usize) -> usize {
    let edges = |outcome: &Outcome| {
        [
            (outcome.due + outcome.first_token, weight(outcome) as i64),
            (outcome.due + outcome.last_token, -(weight(outcome) as i64)),
        ]
    };
    let mut edges: Vec<_> = outcomes.filter(|outcome| outcome.error.is_none()).flat_map(edges).collect();
    edges.sort_by(|a, b| a.0.total_cmp(&b.0));
    edges.iter().fold((0, 0), |(sum, most), (_, change)| (sum + change, most.max(sum + change))).1 as usize
}

/// Those that were answered, which are most of them.
async fn send_together(
    server: &Server,
    size: usize,
    input_tokens: usize,
    output_tokens: usize,
) -> Result<Vec<Measurement>> {
    let (spec, mut complaint) = (RequestSpec { input_tokens, output_tokens, ..RequestSpec::default() }, None);
    for _ in 0..TRIES {
        let origin = Instant::now();
        let mut measurements = join_all((0..size).map(|_| server.ask(&spec, origin, 0))).await;
        complaint = measurements
            .iter()
            .find_map(|measurement| measurement.outcome.error.clone().zip(measurement.complaint.clone()));
        measurements.retain(|measurement| measurement.complaint.is_none());
        if measurements.len() * 4 >= size * 3 {
            return Ok(measurements);
        }
    }
    let (kind, words) = complaint.unwrap_or_default();
    bail!("requests of {input_tokens} tokens in and {output_tokens} out keep failing: {kind}: {words}")
}

fn usual_gap(measurements: &[Measurement]) -> f64 {
    median(&mut measurements.iter().map(|measurement| measurement.usual_gap).collect::<Vec<_>>())
}

fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(0.0)
}

/// The terms of `a + b·x + c·x²` through three points. Noise may not make any of them negative.
fn parabola([short, middle, long]: [(f64, f64); 3]) -> [f64; 3] {
    let slope = |from: (f64, f64), to: (f64, f64)| (to.1 - from.1) / (to.0 - from.0);
    let whole = slope(short, long).max(0.0);
    let square = ((slope(middle, long) - slope(short, middle)) / (long.0 - short.0))
        .clamp(0.0, whole / (short.0 + long.0) / 2.0);
    let linear = whole - square * (short.0 + long.0);
    [(short.1 - linear * short.0 - square * short.0 * short.0).max(0.0), linear, square]
}
