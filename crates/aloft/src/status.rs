//! `aloft status` and `aloft drain`.

use aloft_registry::Registry;
use anyhow::{Context, Result};
use bytesize::ByteSize;
use serde_json::Value;
use ureq::http::Method;

use crate::Config;
use crate::admin::Target;
use crate::output::{self, cell, dollars, items, printable};

/// `--json` has more.
const SHOWN_DECISIONS: usize = 15;

#[derive(clap::Args)]
pub struct Drain {
    /// Its id or its instance, from `aloft status`
    #[arg(value_parser = worker_id)]
    worker: String,
    #[command(flatten)]
    target: Target,
}

pub fn run(config: &Config, target: &Target) -> Result<()> {
    let status = ask(target, &target.registry_or_guess(config)?, Method::GET, "status")?;
    Ok(if target.json { output::print_json(&status) } else { output::print(&as_text(&status)) }?)
}

pub fn drain(config: &Config, Drain { worker, target }: &Drain) -> Result<()> {
    let answer = ask(target, &target.registry_or_guess(config)?, Method::DELETE, &format!("workers/{worker}"))?;
    let text = format!("{worker} takes no more requests, and ends once those that it has are finished or moved.\n");
    Ok(if target.json { output::print_json(&answer) } else { output::print(&text) }?)
}

pub fn ask(target: &Target, registry: &Registry, method: Method, path: &str) -> Result<Value> {
    target.ask(registry, method, path)?.with_context(|| {
        let place = registry.server.database.as_ref().map_or(registry.server.data_dir.display().to_string(), |_| "the database".into());
        format!("no gateway is running on {place}\n  help: start one with `aloft serve`, or name one with --url or --data-dir")
    })
}

fn worker_id(text: &str) -> Result<String, &'static str> {
    let is_plain =
        !text.is_empty() && text.chars().all(|letter| letter.is_ascii_alphanumeric() || "._-:".contains(letter));
    is_plain.then(|| text.to_owned()).ok_or("a worker's id is like burst-3fa9c1d2")
}

fn as_text(status: &Value) -> String {
    let model = |model: &Value| {
        let replicas = match (&model["replicas"], &model["expected_replicas"]) {
            (ready, expected) if ready == expected => ready.to_string(),
            (ready, expected) => format!("{ready} of {expected}"),
        };
        vec![
            cell(&model["name"]),
            cell(&model["source"]),
            cell(&model["precision"]),
            replicas,
            model["running"].to_string(),
            model["queued"].to_string(),
        ]
    };
    let worker = |worker: &Value| {
        let mut row = ["id", "pool", "tier", "state", "instance", "device"].map(|field| cell(&worker[field])).to_vec();
        row.push(items(&worker["models"]).map(cell).collect::<Vec<_>>().join(","));
        row.push(worker["memory_bytes"].as_u64().map_or("-".into(), |bytes| ByteSize(bytes).to_string()));
        row.extend([worker["sequences"].to_string(), dollars(&worker["hourly_usd"])]);
        row
    };
    let mut text = ledger_text(&status["ledger"]) + &registry_text(&status["registry"]);
    text += &output::table(
        &["model", "source", "precision", "replicas", "running", "queued"],
        3,
        items(&status["models"]).map(model),
    );
    text += &routes_text(status);
    let machines = || items(&status["workers"]).chain(items(&status["departing"]));
    let header = ["worker", "pool", "tier", "state", "instance", "device", "models", "memory", "sequences", "an hour"];
    text += &match machines().next() {
        Some(_) => format!("\n{}", output::table(&header, 7, machines().map(worker))),
        None => "\nThere are no workers.\n".into(),
    };
    text += &gpus_text(status);
    let cap = status["max_hourly_usd"].as_f64().map(|_| format!(", of at most {}", dollars(&status["max_hourly_usd"])));
    text += &format!("\nThe fleet costs {} an hour{}.\n", dollars(&status["hourly_usd"]), cap.unwrap_or_default());
    for (kind, list) in [("model", "models"), ("pool", "pools")] {
        for item in items(&status[list]).filter(|item| item["problem"].is_string()) {
            text += &(printable(&format!("{kind} {}: {}", cell(&item["name"]), cell(&item["problem"]))) + "\n");
        }
    }
    let decision = |decision: &Value| {
        let at = cell(&decision["at"]).get(..19).unwrap_or_default().replace('T', " ");
        [at].into_iter().chain(["action", "subject", "reason"].map(|field| cell(&decision[field]))).collect()
    };
    let latest = items(&status["decisions"]).take(SHOWN_DECISIONS).rev().map(decision);
    text + "\n" + &output::table(&["time (UTC)", "decision", "on", "reason"], 4, latest)
}

fn gpus_text(status: &Value) -> String {
    let row = |worker: &Value, gpu: &Value| {
        let bytes = |field: &str| gpu[field].as_u64().map(|bytes| ByteSize(bytes).to_string());
        let figures = [
            bytes("memory_used_bytes"),
            bytes("memory_bytes"),
            gpu["utilization"].as_f64().map(|share| format!("{:.0}%", share * 100.0)),
            gpu["power_watts"].as_f64().map(|watts| format!("{watts:.0} W")),
        ];
        let figures = figures.map(|figure| figure.unwrap_or("-".into()));
        [cell(&worker["id"]), format!("cuda:{}", gpu["index"])].into_iter().chain(figures).collect()
    };
    let rows: Vec<_> =
        items(&status["workers"]).flat_map(|worker| items(&worker["gpus"]).map(move |gpu| row(worker, gpu))).collect();
    let header = ["worker", "gpu", "memory used", "of", "utilization", "power"];
    if rows.is_empty() { String::new() } else { format!("\n{}", output::table(&header, 2, rows)) }
}

fn ledger_text(ledger: &Value) -> String {
    let waiting = &ledger["waiting_requests"];
    match (ledger["problem"].as_str(), ledger["outage"].as_str()) {
        (Some(problem), _) => {
            format!("The ledger cannot be written, so requests are refused: {}\n\n", printable(problem))
        }
        (_, Some(outage)) => {
            format!("The database is away, and {waiting} requests' rows wait on disk: {}\n\n", printable(outage))
        }
        _ => String::new(),
    }
}

fn registry_text(registry: &Value) -> String {
    let mut text = String::new();
    if let Some(problem) = registry["problem"].as_str() {
        let lines: Vec<String> = problem.lines().map(printable).collect();
        text +=
            &format!("The latest edit was refused, and the last good registry is serving:\n{}\n\n", lines.join("\n"));
    }
    if registry["state"] == "reloading" {
        text += "A reload is under way.\n\n";
    }
    let pending: Vec<String> = items(&registry["needs_restart"]).map(cell).collect();
    if !pending.is_empty() {
        text += &format!("These changes take a restart: {}.\n\n", pending.join(", "));
    }
    text
}

/// Upstreams and splits.
fn routes_text(status: &Value) -> String {
    let (mut text, mut rows) = (String::new(), Vec::new());
    for upstream in items(&status["upstreams"]) {
        rows.extend(items(&upstream["servers"]).map(|server| {
            let health = match (server["problem"].as_str(), server["last_failure"].as_str()) {
                (Some(problem), _) => format!("ejected: it {problem}"),
                (None, Some(failure)) => format!("failing: it {failure}"),
                (None, None) => "in use".into(),
            };
            vec![cell(&upstream["name"]), cell(&server["url"]), health, server["running"].to_string()]
        }));
    }
    if !rows.is_empty() {
        text += &format!("\n{}", output::table(&["upstream", "url", "state", "running"], 3, rows));
    }
    for split in items(&status["splits"]) {
        let weights =
            split["weights"].as_object().into_iter().flatten().map(|(name, weight)| format!("{name} {weight}"));
        text += &format!("\n{} is split: {}\n", cell(&split["name"]), weights.collect::<Vec<_>>().join(", "));
    }
    text
}
