//! `aloft audit`.

use std::time::Duration;

use aloft_fleet::provider::Condition;
use aloft_fleet::{Finding, audit};
use aloft_ledger::{Machine, Rental};
use aloft_registry::{HourlyServer, Registry};
use aloft_types::{Named, Span};
use aloft_wire::admin::{Audit, AuditedMachine};
use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use ureq::http::Method;

use crate::admin::Target;
use crate::output::{self, or_dash, printable, usd};
use crate::status::understood;
use crate::{Config, block_on, data_dir, startup};

pub fn run(config: &Config, target: &Target) -> Result<()> {
    let registry = target.registry(config)?;
    let json = match target.ask(&registry, Method::GET, "audit")? {
        Some(json) => json,
        None => serde_json::to_value(block_on(ask_providers(&registry))?)?,
    };
    let audit: Audit = understood(&json)?;
    if target.json { output::print_json(&json) } else { output::print(&as_text(&audit)) }?;
    ensure!(audit.problems.is_empty(), "the audit is not complete");
    Ok(())
}

/// With no gateway, every rented machine is an orphan, and so is every upstream server that is paid for by the hour.
async fn ask_providers(registry: &Registry) -> Result<Audit> {
    let folder = &registry.server.data_dir;
    let ledger = data_dir::existing_ledger(&registry.server).await?.with_context(|| {
        format!("there is no gateway and no ledger in {}\n  help: name one with --url or --data-dir", folder.display())
    })?;
    eprintln!("No gateway is running, so the providers are asked directly.");
    let (rentals, now) = (ledger.rentals().await?, Timestamp::now());
    let info = startup::deployment_info(registry, startup::deployment(&ledger).await?, registry.server.listen);
    let (mut findings, mut problems, mut listed_pools) = (Vec::new(), Vec::new(), Vec::new());
    for pool in registry.pools.iter().filter(|pool| pool.provider.rents()) {
        match aloft_providers::list(pool, &info).await {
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
                    Finding::orphan(Machine { rate, ..machine }, Some(listed.instance))
                }));
            }
            Err(problem) => problems.push(format!("The pool `{}` cannot be listed: {problem}", pool.name)),
        }
    }
    // Where no list could say otherwise, the ledger is believed.
    let unchecked = rentals.into_iter().filter(|rental| !listed_pools.contains(&&rental.machine.pool));
    findings.extend(unchecked.map(|Rental { machine, instance, .. }| Finding::orphan(machine, instance)));
    for HourlyServer { url, pool, rate, tier } in HourlyServer::all_of(&registry.upstreams) {
        let machine = Machine { id: url.clone(), pool, tier: tier.name().into(), rate: Some(rate), started_at: now };
        findings.push(Finding::orphan(machine, Some(url)));
    }
    Ok(audit(findings, problems, now))
}

fn as_text(audit: &Audit) -> String {
    let span = |seconds: u64| Span(Duration::from_secs(seconds));
    let row = |machine: &AuditedMachine| {
        let idle = machine.idle_seconds.map(|seconds| format!("IDLE for {}", span(seconds)));
        vec![
            machine.id.clone(),
            machine.pool.clone(),
            machine.tier.clone(),
            machine.state.name().into(),
            or_dash(machine.instance.as_ref()),
            if machine.orphaned { "ORPHANED".into() } else { idle.unwrap_or_default() },
            span(machine.age_seconds).to_string(),
            usd(machine.hourly_usd),
            usd(machine.billed_usd),
        ]
    };
    let header = ["machine", "pool", "tier", "state", "instance", "mark", "age", "an hour", "so far"];
    let [all, idle, orphaned] = [audit.hourly_usd, audit.idle_hourly_usd, audit.orphaned_hourly_usd].map(usd);
    let text = if audit.machines.is_empty() {
        "No machine was found.\n".into()
    } else {
        let table = output::table(&header, 6, audit.machines.iter().map(row));
        format!("{table}\nIn all {all} an hour, of which {idle} is idle and {orphaned} is orphaned.\n")
    };
    audit.problems.iter().fold(text, |text, problem| text + &printable(problem) + "\n")
}
