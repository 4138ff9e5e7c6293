//! `aloft status`, `aloft audit`, and the audit that is sent every day.

use std::time::Duration;

use aloft_ledger::Machine as Billed;
use aloft_policy::fleet::{Machine, State as MachineState, since};
use aloft_types::{HourlyRate, Named, NanoUsd, Pool, Span};
use jiff::Timestamp;
use jiff::tz::Offset;
use serde_json::{Value, json};

use super::{Dispatcher, State};

/// A machine is marked idle once it has had no request for this long, or for its `idle_timeout` if that is less.
const IDLE_AFTER: Duration = Duration::from_secs(5);
/// The daily audit names this many of the machines that are marked.
const MAX_NAMED: usize = 20;
const DAY: Duration = Duration::from_secs(24 * 3600);

/// One machine that is costing money.
pub struct Finding {
    pub machine: Billed,
    pub instance: Option<String>,
    pub state: &'static str,
    pub idle_for: Option<Duration>,
    /// No gateway is using it or waiting for it.
    pub orphaned: bool,
}

/// `problems` says where the list may be incomplete.
pub fn audit_json(findings: &[Finding], problems: &[String], now: Timestamp) -> Value {
    let entry = |Finding { machine, instance, state, idle_for, orphaned }: &Finding| {
        json!({
            "id": machine.id,
            "pool": machine.pool,
            "tier": machine.tier,
            "state": state,
            "instance": instance,
            "hourly_usd": machine.rate.map(HourlyRate::usd),
            "started_at": format!("{:.0}", machine.started_at),
            "age_seconds": since(machine.started_at, now).as_secs(),
            "billed_usd": machine.rate.map(|rate| rate.cost(since(machine.started_at, now)).usd()),
            "idle": idle_for.is_some(),
            "idle_seconds": idle_for.map(|time| time.as_secs()),
            "orphaned": orphaned,
        })
    };
    json!({
        "hourly_usd": hourly(findings.iter()).usd(),
        "idle_hourly_usd": hourly(findings.iter().filter(|finding| finding.idle_for.is_some())).usd(),
        "orphaned_hourly_usd": hourly(findings.iter().filter(|finding| finding.orphaned)).usd(),
        "machines": findings.iter().map(entry).collect::<Value>(),
        "problems": problems,
    })
}

impl Dispatcher {
    pub(crate) fn status(&self) -> Value {
        let (state, now) = (self.state.lock(), Timestamp::now());
        let model = |(index, model): (usize, &aloft_registry::Model)| {
            let coverage = state.fleet.coverage(index);
            json!({
                "name": model.name,
                "replicas": coverage.ready,
                "expected_replicas": coverage.expected,
                "running": coverage.running,
                "queued": coverage.waiting,
                "problem": coverage.obstacle,
            })
        };
        let pool = |(index, pool): (usize, &Pool)| {
            json!({
                "name": pool.name,
                "provider": pool.provider.name(),
                "tier": pool.tier.name(),
                "machines": state.fleet.machines().filter(|machine| machine.contract.pool == index).count(),
                "max_machines": pool.max_machines,
                "boot_seconds": state.fleet.boot_time(index).map(|time| time.as_millis() as f64 / 1e3),
                "problem": self.reconciler.problem(&pool.name).or(state.fleet.pause(now, index).map(String::from)),
            })
        };
        let decisions = state.decisions.iter().map(|decision| {
            json!({ "at": format!("{:.3}", decision.at), "action": decision.action, "subject": decision.subject, "reason": decision.reason })
        });
        let is_worker = |machine: &&Machine| !matches!(machine.state, MachineState::Away { .. } | MachineState::Ending);
        json!({
            "hourly_usd": state.fleet.hourly_cost().usd(),
            "max_hourly_usd": self.registry.fleet.max_rate.map(HourlyRate::usd),
            "models": self.registry.models.iter().enumerate().map(model).collect::<Value>(),
            "pools": self.pools().iter().enumerate().map(pool).collect::<Value>(),
            "workers": oldest_first(&state).iter().filter(|machine| is_worker(machine)).map(|machine| self.worker_json(&state, machine)).collect::<Value>(),
            "decisions": decisions.collect::<Value>(),
        })
    }

    pub(crate) fn audit(&self) -> Value {
        audit_json(&self.findings(), &self.problems(), Timestamp::now())
    }

    pub(super) async fn audit_daily(&self) {
        let today = Offset::UTC.to_datetime(Timestamp::now()).date().to_datetime(self.registry.fleet.audit_at);
        let mut due = Offset::UTC.to_timestamp(today).unwrap_or_default();
        loop {
            while due <= Timestamp::now() {
                due += DAY;
            }
            while due > Timestamp::now() {
                tokio::time::sleep(since(Timestamp::now(), due)).await;
            }
            self.notifier.send(&self.audit_text());
        }
    }

    fn audit_text(&self) -> String {
        let findings = self.findings();
        let mut text =
            format!("Daily audit. Machines running: {}, at {} an hour.", findings.len(), hourly(findings.iter()));
        let marked = || findings.iter().filter(|finding| finding.orphaned || finding.idle_for.is_some());
        text += &format!(" Idle or orphaned: {}, at {} an hour.", marked().count(), hourly(marked()));
        for Finding { machine, idle_for, .. } in marked().take(MAX_NAMED) {
            let mark = idle_for.map_or("orphaned".into(), |time| format!("idle for {}", Span(time)));
            let price = machine.rate.map(|rate| format!(", {} an hour", rate.0)).unwrap_or_default();
            text += &format!("\n{} ({}{price}): {mark}", machine.id, machine.tier);
        }
        self.problems().iter().fold(text, |text, problem| text + "\n" + problem)
    }

    fn findings(&self) -> Vec<Finding> {
        let (state, now) = (self.state.lock(), Timestamp::now());
        let finding = |machine: &Machine| {
            let (id, unused) = (&machine.contract.id, since(machine.used_at, now));
            let threshold = IDLE_AFTER.min(self.pools()[machine.contract.pool].idle_timeout);
            Finding {
                machine: self.billed(&machine.contract),
                instance: state.instances.get(id).cloned(),
                state: state_name(machine),
                idle_for: (machine.state == MachineState::Ready && machine.sequences() == 0 && unused >= threshold)
                    .then_some(unused),
                orphaned: state.orphans.contains(id),
            }
        };
        oldest_first(&state).into_iter().map(finding).collect()
    }

    fn problems(&self) -> Vec<String> {
        let problem = |pool: &Pool| {
            Some(format!("The pool `{}` cannot be listed: {}", pool.name, self.reconciler.problem(&pool.name)?))
        };
        self.pools().iter().filter_map(problem).collect()
    }

    fn worker_json(&self, state: &State, machine: &Machine) -> Value {
        let contract = &machine.contract;
        let hello = state.links.get(&contract.id).map(|link| &link.host.hello);
        let models = self.registry.models.iter().enumerate().filter(|(index, _)| machine.serves(*index));
        json!({
            "id": contract.id,
            "pool": self.pools()[contract.pool].name,
            "tier": contract.tier.name(),
            "state": state_name(machine),
            "instance": state.instances.get(&contract.id),
            "hourly_usd": contract.rate.map(HourlyRate::usd),
            "started_at": format!("{:.0}", contract.started_at),
            "device": hello.map(|hello| &hello.device),
            "kernels": hello.map(|hello| hello.kernels.name()),
            "threads": hello.map(|hello| hello.threads),
            "memory_bytes": hello.map(|hello| hello.memory_bytes),
            "models": models.map(|(_, model)| &*model.name).collect::<Value>(),
            "sequences": machine.sequences(),
        })
    }
}

fn oldest_first(state: &State) -> Vec<&Machine> {
    let mut machines: Vec<_> = state.fleet.machines().collect();
    machines.sort_by_key(|machine| machine.contract.started_at);
    machines
}

fn state_name(machine: &Machine) -> &'static str {
    match machine.state {
        MachineState::Booting { .. } | MachineState::Loading { .. } => "booting",
        MachineState::Ready => "ready",
        MachineState::Draining { .. } => "draining",
        MachineState::Away { .. } => "lost",
        MachineState::Ending => "ending",
    }
}

fn hourly<'a>(findings: impl Iterator<Item = &'a Finding>) -> NanoUsd {
    NanoUsd(findings.filter_map(|finding| finding.machine.rate).map(|rate| rate.0.0).sum())
}
