//! A request as the ledger and the log have it.

use std::time::Duration;

use aloft_ledger::{Labels, Measures, RequestRow};
use aloft_types::NanoUsd;

use super::stats::{MachineUsage, RequestStats};
use crate::stream::CacheState;
use crate::telemetry::Trace;

pub fn measures(stats: &RequestStats) -> Measures {
    let usage = stats.usage.unwrap_or_default();
    let (whole, reused) = (stats.outcome == Some(Ok(())), stats.cache == Some(CacheState::Hit));
    Measures {
        requests: 1,
        failures: u64::from(!whole),
        cache_hits: u64::from(whole && reused),
        input_tokens: usage.prompt_tokens as u64,
        output_tokens: usage.completion_tokens as u64,
        prefix_tokens: if reused { 0 } else { usage.cached_tokens as u64 },
        saved_nano_usd: stats.saved.0,
        ..Measures::default()
    }
}

/// Each machine's row has the time and the answer's tokens that were its own. The first has all the rest.
pub fn by_machine(request: RequestRow, stats: &RequestStats) -> Vec<RequestRow> {
    let mut machines: Vec<_> = stats.machines.iter().filter(|usage| usage.has_worked()).collect();
    if machines.is_empty() {
        let Some(first) = stats.machines.first() else { return vec![request] };
        machines.push(first);
    }
    let is_whole = stats.outcome == Some(Ok(()));
    (0..).zip(machines).map(|(leg, usage)| on_machine(&request, leg, usage, is_whole)).collect()
}

pub fn on_machine(request: &RequestRow, leg: u32, usage: &MachineUsage, is_whole: bool) -> RequestRow {
    let output_tokens = usage.output_tokens as u64;
    let measures = Measures {
        output_tokens,
        computed_input_tokens: usage.used.prefill_tokens as u64,
        useful_tokens: if is_whole { output_tokens } else { 0 },
        used_ns: usage.used.total().as_nanos() as u64,
        used_nano_usd: usage.cost.0,
        input_nano_usd: usage.input_cost.0,
        ..if leg == 0 { request.measures } else { Measures::default() }
    };
    let machine = &usage.machine;
    let labels = Labels { pool: machine.pool.clone(), tier: machine.tier.clone(), ..request.labels.clone() };
    RequestRow { leg, machine: machine.id.clone(), labels, measures, ..request.clone() }
}

/// Only `client_request_id` is text from a client. The names of the fields are released interface.
pub fn log(
    row: &RequestRow,
    RequestStats { model, fallback_from, usage, worker, machines, .. }: &RequestStats,
    trace: Option<&Trace>,
) {
    let milliseconds = |time: Duration| time.as_micros() as f64 / 1e3;
    let cost = usage.and_then(|usage| usage.cost);
    tracing::info!(
        request_id = row.id,
        client_request_id = row.client_request_id.as_deref(),
        trace_id = trace.map(Trace::id),
        workload = row.labels.workload,
        model = model.as_deref(),
        passed_over = fallback_from.as_ref().map(|(model, _)| model.as_str()),
        passed_over_for = fallback_from.as_ref().map(|(_, cause)| cause.code()),
        worker = worker.as_deref().or(machines.first().map(|first| &*first.machine.id)),
        workers = (machines.len() > 1).then_some(machines.len()),
        outcome = &*row.outcome,
        cache = row.cache.as_deref(),
        prompt_tokens = usage.map(|usage| usage.prompt_tokens),
        cached_tokens = usage.map(|usage| usage.cached_tokens),
        completion_tokens = usage.map(|usage| usage.completion_tokens),
        queue_ms = row.queued.map(milliseconds),
        first_token_ms = row.first_token.map(milliseconds),
        total_ms = milliseconds(row.total),
        used_ms = (!machines.is_empty()).then(|| milliseconds(machines.iter().map(|each| each.used.total()).sum())),
        cost_usd = cost.map(NanoUsd::usd),
        usd_per_million_tokens = cost.zip(*usage).and_then(|(cost, usage)| cost.usd_per_million(usage.total_tokens())),
        "request",
    );
}
