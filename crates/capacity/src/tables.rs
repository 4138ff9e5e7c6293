//! The words and figures of reports, the same in a terminal and on a page.

use crate::latency::{Spread, Summary};
use crate::load::{Sweep, Trial};
use crate::simulate::Run;

pub struct Table {
    pub header: &'static [&'static str],
    pub rows: Vec<Vec<String>>,
}

/// To about three figures.
pub fn figure(value: f64) -> String {
    let decimals = if value > 0.0 { (2.0 - value.log10().floor()).clamp(0.0, 9.0) } else { 0.0 };
    format!("{value:.*}", decimals as usize)
}

/// Rounded down, so that 98.999% does not pass for 99%.
pub fn percent(share: f64) -> String {
    format!("{:.2}%", (share * 1e4 + 1e-6).floor() / 1e2)
}

pub fn dollars(usd: f64) -> String {
    if usd < 0.1 { format!("${}", figure(usd)) } else { format!("${usd:.*}", if usd < 100.0 { 2 } else { 0 }) }
}

pub fn latencies(summary: &Summary) -> Table {
    let spreads = [
        ("first token", summary.first_token_ms),
        ("each later token", summary.per_token_ms),
        ("whole answer", summary.latency_ms),
    ];
    let row = |(name, spread): (&str, Option<Spread>)| {
        let Spread { mean, p50, p90, p99, max } = spread?;
        Some([name.to_owned()].into_iter().chain([mean, p50, p90, p99, max].map(figure)).collect())
    };
    Table { header: &["ms", "mean", "p50", "p90", "p99", "max"], rows: spreads.into_iter().filter_map(row).collect() }
}

pub fn trials(sweep: &Sweep) -> Table {
    let row = |Trial { summary, meets_slo, generator_kept_up, .. }: &Trial| {
        let p99 = |spread: Option<Spread>| spread.map_or("-".into(), |spread| figure(spread.p99));
        let verdict = match (generator_kept_up, meets_slo) {
            (false, _) => "was sent late",
            (true, true) => "meets the SLO",
            (true, false) => "misses it",
        };
        let (rate, goodput) = (figure(summary.offered_per_second), figure(summary.goodput_per_second));
        vec![
            verdict.into(),
            rate,
            summary.requests.to_string(),
            percent(summary.slo_attainment),
            goodput,
            p99(summary.first_token_ms),
            p99(summary.per_token_ms),
        ]
    };
    let header =
        &["trial", "sent a second", "requests", "within SLO", "goodput", "p99 first token, ms", "p99 per token, ms"];
    Table { header, rows: sweep.trials.iter().map(row).collect() }
}

pub fn verdict(sweep: &Sweep) -> String {
    let found = sweep.max_rate.map_or("No rate met the SLO".into(), |rate| {
        format!("The highest rate that meets the SLO is {} a second", figure(rate))
    });
    format!(
        "{found}. {} {}.",
        if sweep.limit.is_some() { "The limit is" } else { "No limit was found:" },
        sweep.explanation
    )
}

pub fn warnings(trial: &Trial) -> Vec<String> {
    let errors = trial.summary.errors.iter().map(|(kind, count)| format!("{count} failed with: {kind}"));
    let first = trial.first_error.iter().map(|complaint| format!("The first failure said: {complaint}"));
    let lag = (!trial.generator_kept_up).then(|| {
        format!(
            "The generator sent requests up to {:.0} ms late, and that is in the latencies.",
            trial.generator_lag_ms
        )
    });
    let batch =
        trial.batch_lines_per_second.map(|rate| format!("The batch beside it got {} lines a second.", figure(rate)));
    let short =
        (trial.short_answers > 0).then(|| format!("{} answers were shorter than was asked.", trial.short_answers));
    let lumps = (trial.lumpy_answers > 0).then(|| {
        format!("{} answers came many tokens at a time, so their time for each reads low.", trial.lumpy_answers)
    });
    errors.chain(first).chain(lag).chain(short).chain(lumps).chain(batch).collect()
}

pub fn policies(runs: &[(&str, Run)]) -> Table {
    let bound = runs.iter().find(|(_, run)| run.traffic.is_none()).map(|(_, run)| run.billed_usd);
    let row = |(name, run): &(&str, Run)| {
        let name = run.target.map_or(name.to_string(), |target| format!("{name}, at {} a second", figure(target)));
        let over = bound.map_or("-".into(), |bound| format!("{:.2}×", run.billed_usd / bound));
        let counts = [run.peak_machines, run.launches, run.preemptions].map(|count| count.to_string());
        [name, dollars(run.billed_usd), over, percent(run.slo_attainment), format!("{:.0}%", run.utilization * 100.0)]
            .into_iter()
            .chain(counts)
            .collect()
    };
    let header =
        &["policy", "billed", "of the bound", "within SLO", "utilization", "most machines", "launches", "preemptions"];
    Table { header, rows: runs.iter().map(row).collect() }
}

/// What the table of policies leaves unsaid.
pub fn notes(runs: &[(&str, Run)]) -> Vec<String> {
    let parts = runs.iter().find_map(|(_, run)| run.parts);
    let sampled = |parts| {
        format!(
            "One of {parts} equal parts of the fleet was simulated, so the bills err high. --exact simulates all of it."
        )
    };
    let mut notes = Vec::from_iter(parts.map(sampled));
    for (name, run) in runs {
        if let Some(fallback) = run.fallback {
            let (share, price) = (percent(run.fallback_share()), dollars(fallback.billed_usd));
            notes.push(format!("Under {name}, {share} of requests go to the fallback, for {price} of the bill."));
        }
    }
    notes
}

/// `None` for a scenario with no `[models]`.
pub fn models(run: &Run) -> Option<Table> {
    let mut rows = Vec::new();
    for (name, model) in &run.models {
        let traffic = model.traffic.as_ref();
        let or_dash = |cell: Option<String>| cell.unwrap_or("-".into());
        let first_token = traffic.and_then(|traffic| traffic.first_token_ms);
        let per_token = traffic.and_then(|traffic| traffic.per_token_ms);
        rows.push(vec![
            name.clone(),
            traffic.map_or(0, |traffic| traffic.requests).to_string(),
            traffic.map_or(0, |traffic| traffic.failed).to_string(),
            or_dash(traffic.map(|traffic| percent(traffic.slo_attainment))),
            or_dash(first_token.map(|spread| figure(spread.p99))),
            or_dash(per_token.map(|spread| figure(spread.p99))),
            model.peak_replicas.to_string(),
            model.loads.to_string(),
        ]);
    }
    let header = &[
        "model",
        "requests",
        "failed",
        "within SLO",
        "p99 first token, ms",
        "p99 per token, ms",
        "most replicas",
        "loads",
    ];
    (!rows.is_empty()).then_some(Table { header, rows })
}
