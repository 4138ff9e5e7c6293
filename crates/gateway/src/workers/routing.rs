//! The router, behind a short lock, and the links that its choices lead to.

use std::collections::HashMap;
use std::sync::Arc;

use aloft_fleet::{ControlHandle, DataPlane};
use aloft_policy::{Health, LoadReport, MachineId, ReplicaId, RequestId, Router, RoutingTable};
use aloft_types::Capabilities;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::mpsc::WeakUnboundedSender;
use tokio::sync::oneshot;

use super::adapter_files::AdapterFiles;
use super::link::{Delivery, Link};
use crate::telemetry::Metrics;

/// The fleet, as requests and workers meet it.
pub struct Workers {
    pub adapters: AdapterFiles,
    pub control: ControlHandle,
    pub routing: Arc<Routing>,
    pub metrics: Arc<Metrics>,
}

#[derive(Default)]
pub struct Routing(pub(super) Mutex<State>);

#[derive(Default)]
pub(super) struct State {
    pub router: Router,
    pub links: HashMap<MachineId, Arc<Link>>,
    /// How to tell each request's present attempt to migrate.
    pub attempts: HashMap<RequestId, WeakUnboundedSender<Delivery>>,
    /// The requests that have no replica, each with its model.
    pub waiting: HashMap<RequestId, (usize, oneshot::Sender<()>)>,
}

impl State {
    /// Follows any call that may have made room on a replica.
    pub fn wake_dispatched(&mut self) {
        for (_, waiter) in self.router.take_dispatched().iter().filter_map(|request| self.waiting.remove(request)) {
            let _ = waiter.send(());
        }
    }
}

impl Routing {
    /// Does nothing if the replica has gone.
    pub fn update_health(&self, replica: ReplicaId, update: impl FnOnce(&mut Health)) {
        if let Some(health) = self.0.lock().router.health_mut(replica) {
            update(health);
        }
    }

    /// Why a model's replicas are ejected, if it has some and all of them are.
    pub fn outage(&self, model: usize) -> Option<String> {
        self.0.lock().router.outage(Timestamp::now(), model).map(String::from)
    }

    /// Whether a model has replicas, and none that has or will have these capabilities.
    pub fn lacks(&self, model: usize, capabilities: Capabilities) -> bool {
        self.0.lock().router.lacks(model, capabilities)
    }

    /// Stops routing to a link, unless a later one has taken its place. Returns how many requests were on it.
    pub(super) fn disconnect(&self, machine: &str, link: &Arc<Link>) -> usize {
        let mut state = self.0.lock();
        if !state.links.get(machine).is_some_and(|known| Arc::ptr_eq(known, link)) {
            return 0;
        }
        state.links.remove(machine);
        state.router.disconnect(Timestamp::now(), machine).len()
    }
}

impl DataPlane for Routing {
    fn report(&self, now: Timestamp) -> LoadReport {
        self.0.lock().router.report(now)
    }

    fn follow(&self, now: Timestamp, table: Arc<RoutingTable>) {
        let state = &mut *self.0.lock();
        let displaced = state.router.follow(now, table);
        for request in displaced.into_iter().chain(state.router.rebalance(now)) {
            if let Some(attempt) = state.attempts.get(&request).and_then(WeakUnboundedSender::upgrade) {
                let _ = attempt.send(Delivery::Migrate);
            }
        }
        let table = state.router.table();
        for (_, (_, waiter)) in state.waiting.extract_if(|_, (model, _)| table.is_worth_asking(*model)) {
            let _ = waiter.send(());
        }
        state.wake_dispatched();
    }
}
