//! `aloft audit`.

use std::time::Duration;

use aloft_fleet::provider::Condition;
use aloft_gateway::{Finding, audit_json};
use aloft_ledger::{Machine, Rental};
use aloft_registry::Registry;
use aloft_types::{Named, Span};
use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde_json::Value;
use ureq::http::Method;

use crate::admin::Target;
use crate::output::{self, cell, dollars, items, printable};
use crate::{Config, block_on, data_dir, startup};

pub fn run(config: &Config, target: &Target) -> Result<()> {
    let registry = target.registry(config)?;
    let audit = match target.ask(&registry, Method::GET, "audit")? {
        Some(audit) => audit,
        None => block_on(ask_providers(&registry))?,
    };
    if target.json { output::print_json(&audit) } else { output::print(&as_text(&audit)) }?;
    ensure!(items(&audit["problems"]).next().is_none(), "the audit is not complete");
    Ok(())
}

/// With no gateway, every rented machine is an orphan.
async fn ask_providers(registry: &Registry) -> Result<Value> {
    let folder = &registry.server.data_dir;
    let ledger = data_dir::existing_ledger(&registry.server).await?.with_context(|| {
        format!("there is no gateway and no ledger in {}\n  help: name one with --url or --data-dir", folder.display())
    })?;
    eprintln!("No gateway is running, so the providers are asked directly.");
    let (rentals, now) = (ledger.rentals().await?, Timestamp::now());
    let site = startup::site(registry, startup::deployment(&ledger).await?, registry.server.listen);
    let orphan = |machine, instance| Finding { machine, instance, state: "lost", idle_for: None, orphaned: true };
    let (mut findings, mut problems, mut listed_pools) = (Vec::new(), Vec::new(), Vec::new());
    for pool in registry.pools.iter().filter(|pool| pool.provider.rents()) {
        match aloft_providers::list(pool, &site).await {
            Ok(instances) => {
                listed_pools.push(&pool.name);
                findings.extend(instances.into_iter().map(|listed| {
                    let known = rentals
                        .iter()
                        .find(|rental| rental.machine.id == listed.machine)
                        .map(|rental| Machine { rate: rental.bill.rate, ..rental.machine.clone() });
                    let (id, tier) = (listed.machine, pool.tier.name().into());
                    let unknown =
                        Machine { id, pool: pool.name.clone(), tier, rate: listed.rate.or(pool.rate), started_at: now };
                    let machine = known.unwrap_or(unknown);
                    let rate = if matches!(listed.condition, Condition::Unplaced(_)) { None } else { machine.rate };
                    orphan(Machine { rate, ..machine }, Some(listed.instance))
                }));
            }
            Err(problem) => problems.push(format!("The pool `{}` cannot be listed: {problem}", pool.name)),
        }
    }
    // Where no list could say otherwise, the ledger is believed.
    let unchecked = rentals.into_iter().filter(|rental| !listed_pools.contains(&&rental.machine.pool));
    findings.extend(unchecked.map(|Rental { machine, instance, .. }| orphan(machine, instance)));
    Ok(audit_json(&findings, &problems, now))
}

fn as_text(audit: &Value) -> String {
    let span = |seconds: &Value| seconds.as_u64().map(|seconds| Span(Duration::from_secs(seconds)));
    let row = |machine: &Value| {
        let mut row = ["id", "pool", "tier", "state", "instance"].map(|field| cell(&machine[field])).to_vec();
        let idle = span(&machine["idle_seconds"]).map(|time| format!("IDLE for {time}"));
        row.push(if machine["orphaned"] == true { "ORPHANED".into() } else { idle.unwrap_or_default() });
        row.extend(span(&machine["age_seconds"]).map(|age| age.to_string()));
        row.extend([dollars(&machine["hourly_usd"]), dollars(&machine["billed_usd"])]);
        row
    };
    let header = ["machine", "pool", "tier", "state", "instance", "mark", "age", "an hour", "so far"];
    let [all, idle, orphaned] =
        ["hourly_usd", "idle_hourly_usd", "orphaned_hourly_usd"].map(|field| dollars(&audit[field]));
    let text = match items(&audit["machines"]).next() {
        Some(_) => {
            let table = output::table(&header, 6, items(&audit["machines"]).map(row));
            format!("{table}\nIn all {all} an hour, of which {idle} is idle and {orphaned} is orphaned.\n")
        }
        None => "No machine was found.\n".into(),
    };
    items(&audit["problems"]).fold(text, |text, problem| text + &printable(&cell(problem)) + "\n")
}
