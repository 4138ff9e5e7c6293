//! How much of a batch is left, and what is in its way.

use std::collections::HashMap;

use aloft_ledger::Batch;
use aloft_policy::{BatchBacklog, since};
use aloft_types::{ApiError, ErrorKind, Usage};
use aloft_wire::batch::Line;
use jiff::Timestamp;

use crate::backend::Backend;
use crate::catalog::Catalog;

/// Until some lines have been answered.
const BYTES_PER_TOKEN: f64 = 4.0;
const GUESSED_OUTPUT_TOKENS: u64 = 256;
/// The guess counts as this many answers. The first to end are the shortest.
const GUESS_WEIGHT: f64 = 8.0;

#[derive(Default)]
pub struct Progress {
    /// By the name that the lines give.
    models: HashMap<String, Remainder>,
    known_at: Timestamp,
    /// What the latest line to be put off was told, until one is answered.
    setback: Option<ApiError>,
}

#[derive(Default)]
struct Remainder {
    lines: usize,
    guessed: Totals,
    answered: Totals,
}

#[derive(Default)]
struct Totals {
    lines: f64,
    input_tokens: f64,
    output_tokens: f64,
}

impl Progress {
    pub fn starting(now: Timestamp) -> Self {
        Self { known_at: now, ..Self::default() }
    }

    pub fn expect(&mut self, line: &Line) {
        let remainder = self.models.entry(line.model.clone()).or_default();
        let output_tokens = line.max_tokens.unwrap_or(u64::MAX).min(GUESSED_OUTPUT_TOKENS);
        remainder.lines += 1;
        remainder.guessed.add(line.bytes() as f64 / BYTES_PER_TOKEN, output_tokens as f64);
    }

    /// Each model's name, and how many of its lines are left.
    pub fn remaining(&self) -> Vec<(String, usize)> {
        self.models.iter().map(|(name, remainder)| (name.clone(), remainder.lines)).collect()
    }

    /// `usage` is `None` for a line that was refused.
    pub fn finish(&mut self, line: &Line, usage: Option<Usage>) {
        let Some(remainder) = self.models.get_mut(&line.model) else { return };
        remainder.lines = remainder.lines.saturating_sub(1);
        if let Some(usage) = usage {
            remainder.answered.add((usage.prompt_tokens - usage.cached_tokens) as f64, usage.completion_tokens as f64);
            self.setback = None;
        }
    }

    pub fn set_back(&mut self, setback: ApiError) {
        self.setback = Some(setback);
    }

    /// The workload may spend again. Without this, no worker might ever come to answer a line.
    pub fn lift_bar(&mut self) {
        if self.is_barred() {
            self.setback = None;
        }
    }

    pub fn obstacle(&self, catalog: &Catalog) -> Option<String> {
        let unserved = self.targets(catalog).find_map(|(target, ..)| match target {
            Backend::Native(model) if model.coverage().expected == 0 => Some(format!(
                "no worker has `{}`: {}",
                model.name(),
                model
                    .coverage()
                    .obstacle
                    .as_deref()
                    .unwrap_or("one is rented only off-peak, or to keep the completion window")
            )),
            _ => None,
        });
        self.setback
            .as_ref()
            .filter(|_| self.is_barred() || unserved.is_none())
            .map(|error| error.message.clone())
            .or(unserved)
    }

    /// Nothing is rented for lines that would not be let in.
    pub fn backlogs(&self, batch: &Batch, catalog: &Catalog) -> Vec<BatchBacklog> {
        let backlog = |(target, share, remainder): (Backend, f64, &Remainder)| {
            let Backend::Native(model) = target else { return None };
            let (lines, (input, output)) = (remainder.lines as f64 * share, remainder.tokens_per_line());
            Some(BatchBacklog {
                model: model.version.slot,
                workload: batch.workload.as_str().into(),
                lines: lines.ceil() as usize,
                input_tokens: lines * input,
                output_tokens: lines * output,
                guess: model.guessed_speed,
                known_at: self.known_at,
                due: batch.expires_at,
                window: since(batch.created_at, batch.expires_at),
            })
        };
        self.targets(catalog).filter(|_| !self.is_barred()).filter_map(backlog).collect()
    }

    fn is_barred(&self) -> bool {
        let bars = |error: &ApiError| {
            matches!(error.kind, ErrorKind::OverBudget | ErrorKind::Forbidden) && error.retry_after.is_none()
        };
        self.setback.as_ref().is_some_and(bars)
    }

    /// Each model that has lines left, with its share of them.
    fn targets(&self, catalog: &Catalog) -> impl Iterator<Item = (Backend, f64, &Remainder)> {
        self.models.iter().filter(|(_, remainder)| remainder.lines > 0).flat_map(|(name, remainder)| {
            let shares = catalog.find(name).unwrap_or_default();
            let whole: usize = shares.iter().map(|(_, weight)| weight).sum();
            shares.into_iter().map(move |(target, weight)| (target, weight as f64 / whole as f64, remainder))
        })
    }
}

impl Remainder {
    fn tokens_per_line(&self) -> (f64, f64) {
        let Self { guessed, answered, .. } = self;
        let mean =
            |guess: f64, seen: f64| (guess / guessed.lines * GUESS_WEIGHT + seen) / (GUESS_WEIGHT + answered.lines);
        (mean(guessed.input_tokens, answered.input_tokens), mean(guessed.output_tokens, answered.output_tokens))
    }
}

impl Totals {
    fn add(&mut self, input_tokens: f64, output_tokens: f64) {
        self.lines += 1.0;
        self.input_tokens += input_tokens;
        self.output_tokens += output_tokens;
    }
}
