//! The control plane's state.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use aloft_ledger::{Machine, Meter, Recorder};
use aloft_policy::{Contract, Controller, Decision, MachineId, RoutingTable};
use aloft_types::protocol::LoadTimes;
use aloft_types::{EngineReport, Named, Pool, Tier};
use aloft_wire::admin::BootPhases;
use jiff::Timestamp;
use tokio::sync::{Notify, watch};

use super::data_plane::{DataPlane, Host, Observer, WorkerLink};
use super::stats_window::StatsWindow;
use super::version::Version;
use crate::audit::Finding;
use crate::reconciler::Reconciler;

const KEPT_DECISIONS: usize = 100;
/// Of a worker's or a provider's own words, in a decision or a status.
const MAX_QUOTED_CHARACTERS: usize = 1_000;

/// One thread owns it. Others reach it through a [`ControlHandle`](super::ControlHandle).
pub struct ControlPlane {
    pub(super) controller: Controller,
    pub(super) reconciler: Arc<Reconciler>,
    pub(super) data_plane: Arc<dyn DataPlane>,
    pub(super) table: watch::Sender<Arc<RoutingTable>>,
    pub(super) recorder: Recorder,
    pub(super) observer: Box<dyn Observer>,
    /// False until the gateway is ready, and once it is stopping.
    pub(super) is_deciding: bool,
    /// None is ever removed, since machines are known by their pool's place.
    pub(super) pools: Vec<Pool>,
    /// The names of those that are in the registry.
    pub(super) listed_pools: Vec<String>,
    /// For each pool, the latest worker to join, whose devices the next is expected to have.
    pub(super) latest_hosts: HashMap<usize, Arc<Host>>,
    pub(super) settings: aloft_registry::Fleet,
    pub(super) versions: Vec<Option<Arc<Version>>>,
    pub(super) connections: HashMap<MachineId, Connection>,
    pub(super) connections_made: u64,
    /// Providers' names for their machines, and manual workers' for their own.
    pub(super) instances: HashMap<MachineId, String>,
    /// For the machines whose price has changed since they started.
    pub(super) bills: HashMap<MachineId, Machine>,
    pub(super) boots: HashMap<MachineId, Boot>,
    /// Of each pool's latest boot.
    pub(super) boot_phases: HashMap<usize, BootPhases>,
    /// What an earlier gateway measured of pools and models that this one has yet to have.
    pub(super) stored: Stored,
    /// Says that there is something new to store.
    pub(super) has_measured: Arc<Notify>,
    pub(super) orphans: Vec<MachineId>,
    /// Newest first.
    pub(super) decisions: VecDeque<Decision>,
    /// Lists the machines that cost money by the hour and that are no part of the fleet.
    pub(super) other_machines: Box<dyn Fn(Timestamp) -> Vec<Finding> + Send>,
    /// No daily audit is owed for any time up to this.
    pub(super) audited_until: Timestamp,
}

pub(super) struct Connection {
    pub link: Arc<dyn WorkerLink>,
    pub host: Arc<Host>,
    /// Tells it from an earlier one of the same machine.
    pub number: u64,
    pub stats: StatsWindow,
    /// What each version's managed engine has said of itself.
    pub engines: HashMap<usize, EngineReport>,
    /// A rented machine's is the reconciler's.
    pub meter: Option<Meter>,
}

/// What has been heard of a machine that is booting.
#[derive(Default)]
pub(super) struct Boot {
    /// When its provider answered, and when its worker had found its devices and joined.
    pub launched_at: Option<Timestamp>,
    pub joined_at: Option<Timestamp>,
    /// Of all the models that it has loaded.
    pub loads: LoadTimes,
}

/// Measurements as JSON, by subject.
pub(super) type Stored = BTreeMap<String, String>;

impl ControlPlane {
    /// Has every audit include the machines that `list` gives. They do not count towards `max_hourly_usd`.
    pub fn audit_also(&mut self, list: impl Fn(Timestamp) -> Vec<Finding> + Send + 'static) {
        self.other_machines = Box::new(list);
    }

    pub(super) fn pool_named(&self, name: &str) -> Option<usize> {
        self.pools.iter().position(|pool| pool.name == name)
    }

    pub(super) fn version(&self, id: &str) -> Option<&Arc<Version>> {
        self.versions.iter().flatten().find(|version| version.id == id)
    }

    pub(super) fn record(&mut self, mut decision: Decision) {
        if decision.action == "ready" {
            self.note_boot(&mut decision);
        }
        if matches!(decision.action, "ready" | "end") {
            self.has_measured.notify_one();
        }
        let Decision { at, action, subject, reason, notable } = &decision;
        tracing::info!(action, subject, reason, "decision");
        self.observer.count_decision(action);
        if *notable {
            self.observer.notify(&format!("{subject}: {reason}"));
        }
        let (action, subject, reason) = (action.to_string(), subject.clone(), reason.clone());
        self.recorder.record_decision(aloft_ledger::Decision { at: *at, action, subject, reason });
        self.decisions.truncate(KEPT_DECISIONS - 1);
        self.decisions.push_front(decision);
    }

    /// A machine as the ledger has it.
    pub(super) fn billed(&self, Contract { id, pool, tier, rate, started_at }: &Contract) -> Machine {
        let pool = self.pools[*pool].name.clone();
        Machine { id: id.to_string(), pool, tier: tier.name().into(), rate: *rate, started_at: *started_at }
    }

    /// From now on the machine's time is charged to `bill`. Requests under way keep the price that they began at.
    pub(super) fn rebill(&mut self, id: &str, bill: Machine) {
        let Some(Contract { id, tier, .. }) = self.controller.machine(id).map(|machine| machine.contract.clone())
        else {
            return;
        };
        self.controller.reprice(&id, Tier::from_name(&bill.tier).unwrap_or(tier), bill.rate);
        if let Some(Connection { link, host, .. }) = self.connections.get_mut(&id) {
            *host = Arc::new(Host { id: Arc::clone(&id), bill: bill.clone(), hello: host.hello.clone() });
            link.set_host(Arc::clone(host));
        }
        self.bills.insert(id, bill);
    }

    pub(super) fn shut_down_worker(&mut self, machine: &str) {
        if let Some(connection) = self.connections.remove(machine) {
            connection.link.shut_down();
        }
    }

    pub(super) fn forget(&mut self, machine: &str) {
        self.controller.gone(machine);
        self.shut_down_worker(machine);
        self.instances.remove(machine);
        self.bills.remove(machine);
        self.boots.remove(machine);
        self.orphans.retain(|orphan| **orphan != *machine);
    }
}

pub(super) fn quoted(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(MAX_QUOTED_CHARACTERS).collect()
}
