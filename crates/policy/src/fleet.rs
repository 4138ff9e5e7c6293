//! A router and a controller on one thread, for simulations. They exchange the same two messages as in a gateway.

use jiff::Timestamp;

use crate::controller::{Action, Controller};
use crate::router::{RequestId, Router};

pub struct Fleet {
    pub router: Router,
    pub controller: Controller,
    migrating: Vec<RequestId>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum FleetAction {
    /// Take a request off the machine that it was sent to, and route it again.
    Migrate(RequestId),
    Control(Action),
}

impl Fleet {
    pub fn new(now: Timestamp, controller: Controller) -> Self {
        let mut fleet = Self { router: Router::default(), controller, migrating: Vec::new() };
        fleet.publish(now);
        fleet
    }

    pub fn tick(&mut self, now: Timestamp) {
        self.plan(now);
        if self.controller.awaits_router() {
            self.plan(now);
        }
        self.migrating.extend(self.router.rebalance(now));
    }

    /// Brings the router up to date with what the controller has been told, and returns what is to be done, in order.
    pub fn take_actions(&mut self, now: Timestamp) -> Vec<FleetAction> {
        if self.controller.is_table_stale() {
            self.publish(now);
        }
        let migrations = self.migrating.drain(..).map(FleetAction::Migrate);
        migrations.chain(self.controller.take_actions().into_iter().map(FleetAction::Control)).collect()
    }

    /// Tells both halves that a machine's link has closed.
    pub fn disconnect(&mut self, now: Timestamp, machine: &str, why: &str) {
        let displaced = self.router.disconnect(now, machine);
        self.controller.disconnected(now, machine, why, displaced.len());
        self.migrating.extend(displaced);
    }

    /// Tells both halves that a machine's worker is stopping.
    pub fn leave(&mut self, now: Timestamp, machine: &str) {
        let displaced = self.router.disconnect(now, machine);
        self.controller.leaving(now, machine, displaced.len());
        self.migrating.extend(displaced);
    }

    fn plan(&mut self, now: Timestamp) {
        self.controller.observe(now, self.router.report(now));
        self.controller.tick(now);
        self.publish(now);
    }

    fn publish(&mut self, now: Timestamp) {
        let table = self.controller.routing_table();
        self.migrating.extend(self.router.follow(now, table.into()));
    }
}
