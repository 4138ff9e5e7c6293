//! The machines that are costing money, and which of them nobody is using.

use std::time::Duration;

use aloft_ledger::Machine;
use aloft_policy::since;
use aloft_types::{HourlyRate, NanoUsd, Span};
use aloft_wire::admin::{Audit, AuditedMachine, MachineState};
use jiff::Timestamp;

/// The daily audit names this many of the machines that are idle or orphaned.
const MAX_NAMED: usize = 20;

/// One machine that is costing money.
pub struct Finding {
    pub machine: Machine,
    pub instance: Option<String>,
    pub state: MachineState,
    pub idle_for: Option<Duration>,
    /// No gateway is using it or waiting for it.
    pub orphaned: bool,
}

impl Finding {
    pub fn orphan(machine: Machine, instance: Option<String>) -> Self {
        Self { machine, instance, state: MachineState::Disconnected, idle_for: None, orphaned: true }
    }
}

/// `problems` says where the list may be incomplete.
pub fn audit(findings: Vec<Finding>, problems: Vec<String>, now: Timestamp) -> Audit {
    let entry = |Finding { machine, instance, state, idle_for, orphaned }| {
        let age = since(machine.started_at, now);
        AuditedMachine {
            id: machine.id,
            pool: machine.pool,
            tier: machine.tier,
            state,
            instance,
            hourly_usd: machine.rate.map(HourlyRate::usd),
            started_at: format!("{:.0}", machine.started_at),
            age_seconds: age.as_secs(),
            billed_usd: machine.rate.map(|rate| rate.cost(age).usd()),
            idle: idle_for.is_some(),
            idle_seconds: idle_for.map(|time| time.as_secs()),
            orphaned,
        }
    };
    Audit {
        hourly_usd: hourly(findings.iter()).usd(),
        idle_hourly_usd: hourly(findings.iter().filter(|finding| finding.idle_for.is_some())).usd(),
        orphaned_hourly_usd: hourly(findings.iter().filter(|finding| finding.orphaned)).usd(),
        machines: findings.into_iter().map(entry).collect(),
        problems,
    }
}

pub(crate) fn daily_message(findings: &[Finding], problems: &[String]) -> String {
    let marked = || findings.iter().filter(|finding| finding.orphaned || finding.idle_for.is_some());
    let mut text =
        format!("Daily audit. Machines running: {}, at {} an hour.", findings.len(), hourly(findings.iter()));
    text += &format!(" Idle or orphaned: {}, at {} an hour.", marked().count(), hourly(marked()));
    for Finding { machine, idle_for, .. } in marked().take(MAX_NAMED) {
        let mark = idle_for.map_or("orphaned".into(), |time| format!("idle for {}", Span(time)));
        let price = machine.rate.map(|rate| format!(", {} an hour", rate.0)).unwrap_or_default();
        text += &format!("\n{} ({}{price}): {mark}", machine.id, machine.tier);
    }
    problems.iter().fold(text, |text, problem| text + "\n" + problem)
}

fn hourly<'a>(findings: impl Iterator<Item = &'a Finding>) -> NanoUsd {
    NanoUsd(findings.filter_map(|finding| finding.machine.rate).map(|rate| rate.0.0).sum())
}
