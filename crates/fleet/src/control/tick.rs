//! One turn of the control plane: observe, decide, publish, act. And what providers report between turns.

use std::sync::Arc;

use aloft_ledger::Rental;
use aloft_policy::{Action, BatchBacklog, Contract, Decision};
use aloft_types::{Named, OffPeak, Tier};
use jiff::Timestamp;

use super::plane::{Boot, ControlPlane, quoted};
use crate::pool_driver::ProviderEvent;

impl ControlPlane {
    pub(super) fn tick(&mut self, now: Timestamp) {
        for (id, connection) in &mut self.connections {
            let activity = connection.link.take_activity();
            self.controller.observe_steps(id, &activity.steps);
            connection.stats.add(now, activity.stats, activity.gpus);
        }
        self.controller.observe(now, self.data_plane.report(now));
        if self.is_deciding {
            self.controller.tick(now);
            self.audit_if_due(now);
        }

        // The router hears first, so that it sends nothing more to what the actions take away.
        let table = Arc::new(self.controller.routing_table());
        self.data_plane.follow(now, Arc::clone(&table));
        for action in self.controller.take_actions() {
            self.carry_out(action);
        }
        self.drop_unused_versions(now, &table);
        self.table.send_replace(table);
    }

    /// All the batch work that is left.
    pub fn set_backlogs(&mut self, backlogs: Vec<BatchBacklog>, off_peak: Option<OffPeak>) {
        self.controller.set_backlogs(backlogs, off_peak);
    }

    fn carry_out(&mut self, action: Action) {
        match action {
            Action::Launch(id) => {
                if let Some(machine) = self.controller.machine(&id) {
                    self.boots.insert(Arc::clone(&id), Boot::default());
                    self.reconciler.launch(self.billed(&machine.contract));
                }
            }
            Action::End(id) => {
                self.shut_down_worker(&id);
                if !self.reconciler.end(&id) {
                    self.forget(&id);
                }
            }
            Action::SetReplicas(id, shares) => {
                if let Some((connection, machine)) = self.connections.get(&id).zip(self.controller.machine(&id)) {
                    let pool = &self.pools[machine.contract.pool];
                    let replica = |(slot, share): (usize, _)| Some(self.versions[slot].as_ref()?.replica(pool, share));
                    connection.link.set_replicas(shares.into_iter().filter_map(replica).collect());
                }
            }
            Action::Record(decision) => self.record(decision),
        }
    }

    pub(super) fn handle_provider_event(&mut self, now: Timestamp, event: ProviderEvent) {
        match event {
            ProviderEvent::Inherited(rental) => self.adopt(now, rental),
            ProviderEvent::Orphan(rental) => {
                let (subject, instance) = (rental.machine.id.clone(), rental.instance.as_deref().unwrap_or_default());
                let reason = format!(
                    "{instance} carries this deployment's id, but no launch answers for it, so it is being ended"
                );
                self.orphans.push(subject.as_str().into());
                self.record(Decision { at: now, action: "orphan", subject, reason, notable: true });
                self.adopt(now, rental);
            }
            ProviderEvent::Launched { machine, instance } => {
                if let Some(boot) = self.boots.get_mut(&*machine) {
                    boot.launched_at = Some(now);
                }
                self.instances.insert(machine.into(), instance);
            }
            ProviderEvent::LaunchFailed { machine, problem } => {
                self.controller.launch_failed(now, &machine, &quoted(&problem))
            }
            ProviderEvent::Priced { machine, bill } => self.rebill(&machine, bill),
            ProviderEvent::Failed { machine, problem } => self.controller.failed(now, &machine, &quoted(&problem)),
            ProviderEvent::Missing(machine) => self.controller.missing(now, &machine),
            ProviderEvent::Gone(machine) => self.forget(&machine),
            ProviderEvent::Trouble { subject, problem } => {
                self.record(Decision { at: now, action: "trouble", subject, reason: problem, notable: true });
            }
        }
    }

    /// The machine keeps the price that it was rented at, whatever the registry says now.
    fn adopt(&mut self, now: Timestamp, Rental { machine, bill, instance, ending }: Rental) {
        let Some(pool) = self.pool_named(&machine.pool) else { return };
        let tier = Tier::from_name(&machine.tier).unwrap_or(self.pools[pool].tier);
        let contract = Contract { id: machine.id.into(), pool, tier, rate: bill.rate, started_at: machine.started_at };
        self.bills.insert(Arc::clone(&contract.id), bill);
        self.instances.extend(instance.map(|instance| (Arc::clone(&contract.id), instance)));
        if ending { self.controller.adopt_ending(now, contract) } else { self.controller.adopt(now, contract) }
    }
}
