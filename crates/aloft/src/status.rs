//! `aloft status` and `aloft drain`.

use std::collections::BTreeSet;

use aloft_registry::Registry;
use aloft_types::Named;
use aloft_wire::admin::{
    DecisionStatus, FleetStatus, LedgerStatus, ModelStatus, PoolStatus, RegistryState, RegistryStatus, Status,
    WorkerStatus,
};
use anyhow::{Context, Result};
use bytesize::ByteSize;
use serde::Deserialize;
use serde_json::Value;
use ureq::http::Method;

use crate::admin::Target;
use crate::output::{self, or_dash, printable, usd};
use crate::{Config, upstreams};

/// `--json` has more.
const SHOWN_DECISIONS: usize = 15;

const MOST_LISTED_ADAPTERS: usize = 20;

#[derive(clap::Args)]
pub struct Drain {
    /// Its id or its instance, from `aloft status`
    #[arg(value_parser = worker_id)]
    worker: String,
    #[command(flatten)]
    target: Target,
}

pub fn run(config: &Config, target: &Target) -> Result<()> {
    let status = ask(target, &target.registry_or_salvage(config)?, Method::GET, "status")?;
    Ok(if target.json { output::print_json(&status) } else { output::print(&as_text(&understood(&status)?)) }?)
}

pub fn drain(config: &Config, Drain { worker, target }: &Drain) -> Result<()> {
    let answer = ask(target, &target.registry_or_salvage(config)?, Method::DELETE, &format!("workers/{worker}"))?;
    let text = format!("{worker} takes no more requests, and ends once those that it has are finished or moved.\n");
    Ok(if target.json { output::print_json(&answer) } else { output::print(&text) }?)
}

pub fn ask(target: &Target, registry: &Registry, method: Method, path: &str) -> Result<Value> {
    target.ask(registry, method, path)?.with_context(|| {
        let place = registry.server.database.as_ref().map_or(registry.server.data_dir.display().to_string(), |_| "the database".into());
        format!("no gateway is running on {place}\n  help: start one with `aloft serve`, or name one with --url or --data-dir")
    })
}

pub fn understood<'a, T: Deserialize<'a>>(answer: &'a Value) -> Result<T> {
    T::deserialize(answer).context("the gateway's answer cannot be read; it may be from another version of aloft")
}

fn worker_id(text: &str) -> Result<String, &'static str> {
    let is_plain =
        !text.is_empty() && text.chars().all(|letter| letter.is_ascii_alphanumeric() || "._-:".contains(letter));
    is_plain.then(|| text.to_owned()).ok_or("a worker's id is like burst-3fa9c1d2")
}

fn as_text(status: &Status) -> String {
    let fleet = &status.fleet;
    let mut text = ledger_text(&status.ledger) + &registry_text(&status.registry);
    let header = ["model", "source", "precision", "replicas", "running", "queued"];
    text += &output::table(&header, 3, fleet.models.iter().map(model_row));
    text += &routes_text(status);
    let header = ["worker", "pool", "tier", "state", "instance", "device", "models", "memory", "sequences", "an hour"];
    text += &match fleet.machines().next() {
        Some(_) => format!("\n{}", output::table(&header, 7, fleet.machines().map(worker_row))),
        None => "\nThere are no workers.\n".into(),
    };
    text += &boots_text(fleet);
    text += &engines_text(fleet);
    text += &gpus_text(fleet);
    text += &upstreams::hourly_cost_text(status);

    let models = fleet.models.iter().map(|model| ("model", &model.name, &model.problem));
    let pools = fleet.pools.iter().map(|pool| ("pool", &pool.name, &pool.problem));
    let workers = fleet.workers.iter().map(|worker| ("worker", &worker.id, &worker.problem));
    for (kind, name, problem) in models.chain(pools).chain(workers) {
        if let Some(problem) = problem {
            text += &(printable(&format!("{kind} {name}: {problem}")) + "\n");
        }
    }
    let latest = fleet.decisions.iter().take(SHOWN_DECISIONS).rev().map(decision_row);
    text + "\n" + &output::table(&["time (UTC)", "decision", "on", "reason"], 4, latest)
}

fn model_row(model: &ModelStatus) -> Vec<String> {
    let replicas = match (model.replicas, model.expected_replicas) {
        (ready, expected) if ready == expected => ready.to_string(),
        (ready, expected) => format!("{ready} of {expected}"),
    };
    let [running, queued] = [model.running, model.queued].map(|count| count.to_string());
    vec![model.name.clone(), model.source.clone(), model.precision.clone(), replicas, running, queued]
}

fn worker_row(worker: &WorkerStatus) -> Vec<String> {
    vec![
        worker.id.clone(),
        worker.pool.clone(),
        worker.tier.clone(),
        worker.state.name().into(),
        or_dash(worker.instance.as_ref()),
        or_dash(worker.device.as_ref()),
        worker.models.join(","),
        or_dash(worker.memory_bytes.map(ByteSize)),
        worker.sequences.to_string(),
        usd(worker.hourly_usd),
    ]
}

fn decision_row(DecisionStatus { at, action, subject, reason }: &DecisionStatus) -> Vec<String> {
    vec![at.get(..19).unwrap_or_default().replace('T', " "), action.clone(), subject.clone(), reason.clone()]
}

/// Each pool's latest boot, and the workers that are older than the gateway.
fn boots_text(fleet: &FleetStatus) -> String {
    let row = |pool: &PoolStatus| {
        let phases = pool.boot_phases?.named().map(|(_, seconds)| format!("{seconds:.1} s"));
        let preemptions = or_dash(pool.preemptions_per_hour.map(|rate| format!("{rate:.2}")));
        Some([pool.name.clone()].into_iter().chain(phases).chain([preemptions]).collect::<Vec<_>>())
    };
    let rows: Vec<_> = fleet.pools.iter().filter_map(row).collect();
    let header = ["latest boot in", "launch", "start", "download", "load", "warm-up", "preemptions an hour"];
    let mut text = if rows.is_empty() { String::new() } else { format!("\n{}", output::table(&header, 1, rows)) };
    let outdated = Vec::from_iter(fleet.workers.iter().filter(|worker| worker.outdated).map(|worker| &*worker.id));
    if !outdated.is_empty() {
        text += &printable(&format!("These workers run an older aloft than the gateway: {}.", outdated.join(", ")));
        text += "\n";
    }
    text
}

fn engines_text(fleet: &FleetStatus) -> String {
    let (mut rows, mut warnings) = (Vec::new(), BTreeSet::new());
    for (worker, replica) in
        fleet.workers.iter().flat_map(|worker| worker.replicas.iter().map(move |each| (worker, each)))
    {
        let (Some(engine), Some(speed)) = (&replica.engine, &replica.speed) else { continue };
        let kind = fleet.models.iter().find(|model| model.name == replica.model).map_or("", |model| &model.engine);
        let counts = [engine.instances, engine.context, replica.kv_cache_tokens, replica.batch_sequences];
        let rates = [speed.prefill_tokens_per_second, speed.decode_tokens_per_second];
        let names = [worker.id.clone(), replica.model.clone(), format!("{kind} {}", engine.version)];
        rows.push([&names[..], &counts.map(|count| count.to_string()), &rates.map(|rate| rate.to_string())].concat());
        let restarting =
            |problem| format!("worker {}: a copy of {} is restarting: {problem}", worker.id, replica.model);
        warnings.extend(engine.down.iter().map(|problem| printable(&restarting(problem)) + "\n"));
        warnings.extend(
            engine.warning.iter().map(|warning| printable(&format!("model {}: {warning}", replica.model)) + "\n"),
        );
    }
    let header = ["worker", "model", "engine", "copies", "context", "KV tokens", "sequences", "prefill/s", "decode/s"];
    let table = if rows.is_empty() { String::new() } else { format!("\n{}", output::table(&header, 3, rows)) };
    warnings.into_iter().fold(table, |text, warning| text + &warning)
}

fn gpus_text(fleet: &FleetStatus) -> String {
    let mut rows = Vec::new();
    for worker in &fleet.workers {
        rows.extend(worker.gpus.iter().map(|gpu| {
            vec![
                worker.id.clone(),
                format!("cuda:{}", gpu.index),
                or_dash(gpu.memory_used_bytes.map(ByteSize)),
                or_dash(gpu.memory_bytes.map(ByteSize)),
                or_dash(gpu.utilization.map(|share| format!("{:.0}%", share * 100.0))),
                or_dash(gpu.power_watts.map(|watts| format!("{watts:.0} W"))),
            ]
        }));
    }
    let header = ["worker", "gpu", "memory used", "of", "utilization", "power"];
    if rows.is_empty() { String::new() } else { format!("\n{}", output::table(&header, 2, rows)) }
}

fn ledger_text(LedgerStatus { problem, outage, waiting_requests, .. }: &LedgerStatus) -> String {
    if let Some(problem) = problem {
        format!("The ledger cannot be written, so requests are refused: {}\n\n", printable(problem))
    } else if let Some(outage) = outage {
        format!("The database is away, and {waiting_requests} requests' rows wait on disk: {}\n\n", printable(outage))
    } else {
        String::new()
    }
}

fn registry_text(registry: &RegistryStatus) -> String {
    let mut text = String::new();
    if let Some(problem) = &registry.problem {
        let lines: Vec<String> = problem.lines().map(printable).collect();
        text +=
            &format!("The latest edit was refused, and the last good registry is serving:\n{}\n\n", lines.join("\n"));
    }
    if registry.state == RegistryState::Reloading {
        text += "A reload is under way.\n\n";
    }
    if !registry.needs_restart.is_empty() {
        text += &format!("These changes take a restart: {}.\n\n", registry.needs_restart.join(", "));
    }
    text
}

/// Upstreams, adapters and splits.
fn routes_text(status: &Status) -> String {
    let mut text = upstreams::status_table(status);
    for model in &status.fleet.models {
        let names = Vec::from_iter(status.adapters.iter().filter(|own| own.base == model.name).map(|own| &*own.name));
        if !names.is_empty() {
            let more = names
                .get(MOST_LISTED_ADAPTERS..)
                .filter(|rest| !rest.is_empty())
                .map(|rest| format!(", and {} more", rest.len()));
            let listed = names[..names.len().min(MOST_LISTED_ADAPTERS)].join(", ");
            text += &format!("\n{} has the adapters {listed}{}\n", model.name, more.unwrap_or_default());
        }
    }
    for split in &status.splits {
        let weights: Vec<_> = split.weights.iter().map(|(name, weight)| format!("{name} {weight}")).collect();
        text += &format!("\n{} is split: {}\n", split.name, weights.join(", "));
        for (arm, error) in &split.dropped {
            text += &(printable(&format!("{arm} is failing, and is taken out: {}", output::cell(error))) + "\n");
        }
    }
    text
}
