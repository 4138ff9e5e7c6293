//! How long one worker takes over a step, and how much it holds.

use std::path::Path;
use std::time::Duration;

use aloft_scheduler::PrefillBudget;
use aloft_types::model::{KvLayout, Speed};
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::fields::{self, within};

/// A worker times a prompt of this length when it loads a model.
const TRIAL_TOKENS: usize = 32;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Profile {
    /// A decode-only step, by the number of sequences in it. Between two points it is a line.
    pub step_ms: Vec<(usize, f64)>,
    /// What a step gains for each token of a prompt.
    pub prompt_token_ms: f64,
    /// And for each position that a prompt's token, or an answer's, attends to.
    #[serde(default)]
    pub prompt_attention_us: f64,
    #[serde(default)]
    pub answer_attention_us: f64,
    /// Outside the engine, before the first token.
    #[serde(default)]
    pub overhead_ms: f64,
    pub batch_sequences: usize,
    pub batch_tokens: usize,
    /// The time that a step with decoding sequences is held to, by doing less prefill: aloft's `slo.per_token`.
    pub paced_step_ms: Option<f64>,
    /// `None` where it was never seen to run out.
    pub kv_tokens: Option<usize>,
    /// How sequences use those. Only a plan, which reads the model, knows it.
    #[serde(skip)]
    pub kv_layout: KvLayout,
    /// For a plan's check that the model fits: a GPU's name, or a size.
    pub gpu: Option<String>,
    #[serde(default, deserialize_with = "fields::some_bytes", skip_serializing)]
    pub memory: Option<u64>,
}

/// Factors on a profile's times.
#[derive(Clone, Copy)]
pub(crate) struct Slowdown {
    pub prefill: f64,
    pub decode: f64,
}

impl Profile {
    pub fn read(path: &Path) -> Result<Self> {
        let profile: Self = fields::read_toml(path)?;
        profile.check().with_context(|| path.display().to_string()).map(|()| profile)
    }

    pub(crate) fn check(&self) -> Result<()> {
        let is_in_order =
            self.step_ms.is_sorted_by(|a, b| a.0 < b.0) && self.step_ms.first().is_some_and(|point| point.0 == 1);
        ensure!(
            is_in_order,
            "`step_ms` must be pairs of sequences and milliseconds, rising from 1, like [[1, 20], [64, 45]]"
        );
        self.step_ms.iter().try_for_each(|point| within("step_ms", point.1, 0.01..=1e6))?;
        within("prompt_token_ms", self.prompt_token_ms, 1e-5..=1e4)?;
        within("prompt_attention_us", self.prompt_attention_us, 0.0..=1e4)?;
        within("answer_attention_us", self.answer_attention_us, 0.0..=1e4)?;
        within("overhead_ms", self.overhead_ms, 0.0..=1e6)?;
        within("paced_step_ms", self.paced_step_ms.unwrap_or(0.0), 0.0..=1e9)?;
        within("batch_tokens", self.batch_tokens as f64, 1.0..=1e6)?;
        within("batch_sequences", self.batch_sequences as f64, 1.0..=self.batch_tokens as f64)?;
        within("kv_tokens", self.kv_tokens() as f64, 2.0..=1e12)
    }

    /// Its times are rounded to three figures.
    pub(crate) fn slowed(&self, Slowdown { prefill, decode }: Slowdown) -> Self {
        let rounded = |time: f64| format!("{time:.2e}").parse().unwrap_or(time);
        Self {
            step_ms: self.step_ms.iter().map(|&(sequences, ms)| (sequences, rounded(ms * decode))).collect(),
            prompt_token_ms: rounded(self.prompt_token_ms * prefill).max(1e-5),
            prompt_attention_us: rounded(self.prompt_attention_us * prefill),
            answer_attention_us: rounded(self.answer_attention_us * decode),
            overhead_ms: rounded(self.overhead_ms * prefill),
            ..self.clone()
        }
    }

    pub fn kv_tokens(&self) -> usize {
        self.kv_tokens.unwrap_or(1 << 32)
    }

    pub fn longest_sequence(&self) -> usize {
        self.kv_layout.longest_sequence(self.kv_tokens())
    }

    /// One token for each of `sequences`, which have `positions` between them.
    pub fn decode_seconds(&self, sequences: usize, positions: f64) -> f64 {
        let points = &self.step_ms;
        let upper = points.iter().position(|point| point.0 >= sequences).unwrap_or(points.len() - 1);
        let ((from, low), (to, high)) = (points[upper.saturating_sub(1)], points[upper]);
        let ms = match sequences {
            0 => return 0.0,
            _ if to == from => high * sequences as f64,
            _ => (low + (high - low) * (sequences - from) as f64 / (to - from) as f64).max(low.min(high)),
        };
        ms / 1e3 + positions * self.answer_attention_us / 1e6
    }

    /// `tokens` of a prompt, from the position `start`.
    pub fn prefill_seconds(&self, start: usize, tokens: usize) -> f64 {
        let attended = start as f64 + tokens as f64 / 2.0;
        tokens as f64 * (self.prompt_token_ms / 1e3 + attended * self.prompt_attention_us / 1e6)
    }

    /// No step is shorter than that of a lone sequence: it reads all the weights too.
    pub fn step(&self, decode_seconds: f64, prefill_seconds: f64) -> f64 {
        (decode_seconds + prefill_seconds).max(self.step_ms[0].1 / 1e3)
    }

    /// About how many tokens a step prefills beside so many decoding sequences.
    pub(crate) fn chunk_beside(&self, sequences: usize) -> usize {
        let mut prefill_budget = PrefillBudget::default();
        prefill_budget.observe(
            TRIAL_TOKENS,
            TRIAL_TOKENS,
            Duration::from_secs_f64(self.prefill_seconds(0, TRIAL_TOKENS)),
        );
        self.budget(&prefill_budget, sequences).saturating_sub(sequences).max(1)
    }

    /// The tokens of a step that has so many decoding sequences.
    pub(crate) fn budget(&self, prefill_budget: &PrefillBudget, sequences: usize) -> usize {
        let limit = self.paced_step_ms.filter(|_| sequences > 0).map(|ms| Duration::from_secs_f64(ms / 1e3));
        limit.map_or(usize::MAX, |limit| prefill_budget.budget(sequences, limit)).min(self.batch_tokens)
    }

    /// What a worker would report when it loads the model.
    pub fn speed(&self) -> Speed {
        let trial = self.step(0.0, self.prefill_seconds(0, TRIAL_TOKENS)) / TRIAL_TOKENS as f64;
        Speed {
            per_input_token: Duration::from_secs_f64(trial),
            per_output_token: Duration::from_secs_f64(self.decode_seconds(1, 0.0)),
        }
    }
}
