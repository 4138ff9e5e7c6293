//! `aloft status`, `aloft audit`, and the audit that is sent every day.

use std::time::Duration;

use aloft_ledger::{Machine as Billed, Rental};
use aloft_policy::fleet::{Machine, State as MachineState, since};
use aloft_types::{HourlyRate, Named, NanoUsd, Pool, Span};
use jiff::Timestamp;
use jiff::tz::Offset;
use serde_json::{Value, json};

use super::{Dispatcher, State, Version, vitals};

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
    /// `models` are the versions that names lead to now.
    pub(crate) fn status<'a>(&self, models: impl Iterator<Item = &'a Version>) -> Value {
        let (state, now) = (self.state.lock(), Timestamp::now());
        let model = |Version { slot, id, settings, .. }: &Version| {
            let coverage = state.fleet.coverage(*slot);
            json!({
                "name": settings.name,
                "version": id,
                "source": settings.source.to_string(),
                "precision": settings.precision.name(),
                "kv_precision": settings.kv_precision.name(),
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
        let is_current = |&(index, pool): &(usize, &Pool)| {
            state.layout.listed_pools.contains(&pool.name)
                || state.fleet.machines().any(|machine| machine.contract.pool == index)
        };
        let is_worker =
            |machine: &&Machine| !matches!(machine.state, MachineState::Disconnected { .. } | MachineState::Ending);
        let (workers, departing): (Vec<_>, Vec<_>) = oldest_first(&state).into_iter().partition(is_worker);
        let listed = |machines: Vec<&Machine>| {
            machines.into_iter().map(|machine| worker_json(&state, machine, self.rate_now(machine))).collect::<Value>()
        };
        let hourly =
            NanoUsd(state.fleet.machines().filter_map(|machine| self.rate_now(machine)).map(|rate| rate.0.0).sum());
        json!({
            "hourly_usd": hourly.usd(),
            "max_hourly_usd": state.layout.settings.max_rate.map(HourlyRate::usd),
            "models": models.map(model).collect::<Value>(),
            "pools": state.layout.pools.iter().enumerate().filter(is_current).map(pool).collect::<Value>(),
            "workers": listed(workers),
            "departing": listed(departing),
            "decisions": decisions.collect::<Value>(),
        })
    }

    pub(crate) fn audit(&self) -> Value {
        audit_json(&self.findings(), &self.problems(), Timestamp::now())
    }

    pub(super) async fn audit_daily(&self) {
        let mut looked_at = Timestamp::now();
        loop {
            // The time is read again and again, since a reload may change it.
            tokio::time::sleep(Duration::from_secs(1)).await;
            let (now, time) = (Timestamp::now(), self.state.lock().layout.settings.audit_at);
            let today =
                Offset::UTC.to_timestamp(Offset::UTC.to_datetime(now).date().to_datetime(time)).unwrap_or_default();
            if [today, today - DAY].iter().any(|&due| looked_at < due && due <= now) {
                self.notifier.send(&self.audit_text());
            }
            looked_at = looked_at.max(now);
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
            let threshold = IDLE_AFTER.min(state.layout.pools[machine.contract.pool].idle_timeout);
            Finding {
                machine: Billed { rate: self.rate_now(machine), ..state.billed(&machine.contract) },
                instance: state.instances.get(id).cloned(),
                state: state_name(machine),
                idle_for: (machine.state == MachineState::Ready && machine.sequences() == 0 && unused >= threshold)
                    .then_some(unused),
                orphaned: state.orphans.contains(id),
            }
        };
        let stray = |Rental { machine, instance, .. }| Finding {
            machine,
            instance,
            state: "lost",
            idle_for: None,
            orphaned: true,
        };
        oldest_first(&state).into_iter().map(finding).chain(self.reconciler.strays().into_iter().map(stray)).collect()
    }

    fn rate_now(&self, Machine { contract, .. }: &Machine) -> Option<HourlyRate> {
        contract.rate.map(|rate| if self.reconciler.is_unplaced(&contract.id) { HourlyRate(NanoUsd(0)) } else { rate })
    }

    fn problems(&self) -> Vec<String> {
        let problem = |pool: &Pool| {
            Some(format!("The pool `{}` cannot be listed: {}", pool.name, self.reconciler.problem(&pool.name)?))
        };
        self.state.lock().layout.pools.iter().filter_map(problem).collect()
    }
}

fn worker_json(state: &State, machine: &Machine, rate: Option<HourlyRate>) -> Value {
    let contract = &machine.contract;
    let link = state.links.get(&contract.id);
    let hello = link.map(|link| &link.host.hello);
    let models = state.layout.versions.iter().flatten().filter(|version| machine.serves(version.slot));
    json!({
        "id": contract.id,
        "pool": state.layout.pools[contract.pool].name,
        "tier": contract.tier.name(),
        "state": state_name(machine),
        "instance": state.instances.get(&contract.id),
        "hourly_usd": rate.map(HourlyRate::usd),
        "started_at": format!("{:.0}", contract.started_at),
        "device": hello.map(|hello| &hello.device),
        "devices": hello.map(|hello| hello.devices),
        "gpus": link.map_or(&[][..], |link| &link.pulse.cards),
        "kernels": hello.map(|hello| hello.kernels.name()),
        "threads": hello.map(|hello| hello.threads),
        "memory_bytes": link.map(|link| link.device.memory_bytes),
        "models": models.map(|version| &*version.settings.name).collect::<Value>(),
        "sequences": machine.sequences(),
        "memory": link.map(|link| vitals::memory_json(link, machine, &state.layout)),
        "last_minute": link.map(|link| link.pulse.to_json(Timestamp::now())),
    })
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
        MachineState::Disconnected { .. } => "lost",
        MachineState::Ending => "ending",
    }
}

fn hourly<'a>(findings: impl Iterator<Item = &'a Finding>) -> NanoUsd {
    NanoUsd(findings.filter_map(|finding| finding.machine.rate).map(|rate| rate.0.0).sum())
}
