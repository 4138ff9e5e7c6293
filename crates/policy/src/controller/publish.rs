//! Making the routing table.

use std::sync::Arc;

use super::machine::{Machine, MachineCapacity, Phase};
use super::pool::PoolState;
use super::state::Controller;
use crate::routing_table::{Coverage, FillOrder, MachineRoute, ModelRoutes, ReplicaRoute, RoutingTable};

impl Controller {
    /// The router must follow it before it next reports.
    pub fn routing_table(&mut self) -> RoutingTable {
        self.table_version += 1;
        self.is_table_stale = false;
        let mut table = RoutingTable { version: self.table_version, models: self.model_routes(), ..Default::default() };
        for machine in self.machines.values_mut().filter(|machine| !machine.replicas.is_empty()) {
            add_machine(&mut table, machine);
        }
        for (index, (routes, model)) in table.models.iter_mut().zip(&self.models).enumerate() {
            routes.is_overloaded = model.demand.load.waiting > 0
                && self.load_in_machines(index, model.demand.level()) > routes.open.len() as f64;
            routes.coverage.expected = routes.open.len().max(model.planned);
        }
        table
    }

    /// Whether a machine or a replica has changed since the last table.
    pub fn is_table_stale(&self) -> bool {
        self.is_table_stale
    }

    /// Whether a replica could be unloaded, or a machine ended, once the router has reported on the latest table.
    pub fn awaits_router(&self) -> bool {
        self.machines().any(|machine| {
            let mut closed = machine.replicas.iter().filter(|&(&model, _)| !machine.serves(model));
            closed.any(|(_, replica)| replica.is_routable(self.acknowledged_version))
        })
    }

    /// With no replicas yet.
    fn model_routes<'a>(&'a self) -> Vec<ModelRoutes> {
        let (working, starting) = (self.largest(Machine::is_working), self.largest(Machine::is_starting));
        let next_ready = |(index, pool): (usize, &'a PoolState)| {
            let launching = self.in_pool(index).filter(|machine| machine.is_launching());
            Some((pool, launching.map(|machine| machine.contract.started_at).min()? + pool.expected_boot()))
        };
        let launches: Vec<_> = self.pools.iter().enumerate().filter_map(next_ready).collect();
        let routes = self.models.iter().enumerate().map(|(index, model)| {
            let load = &model.demand.load;
            let coverage = Coverage {
                max_batch_sequences: model.max_batch_sequences,
                fits: working.iter().any(|capacity| capacity.fits(index)),
                has_failed: model.failure.is_some(),
                is_unused: load.running + load.waiting == 0,
                speed: self.best_speed(index),
                running: load.running,
                waiting: load.waiting,
                obstacle: model.failure.clone().or_else(|| model.scale_blocked.clone()),
                ..Coverage::default()
            };
            ModelRoutes {
                serial: model.serial,
                batching: model.batching(),
                coverage,
                is_growing: starting.iter().any(|capacity| capacity.fits(index)),
                next_ready_at: launches.iter().filter(|(pool, _)| pool.capacity.fits(index)).map(|(_, at)| *at).min(),
                can_grow: load.requests > 0 && self.can_grow(self.observed_at, index),
                is_overloaded: false,
                open: Vec::new(),
            }
        });
        routes.collect()
    }

    /// Of the `wanted` machines, the largest of each pool and set of capabilities. A model fits one of these if it fits
    /// any of those.
    fn largest(&self, wanted: fn(&Machine) -> bool) -> Vec<&MachineCapacity> {
        let mut largest: Vec<&Machine> = Vec::new();
        for machine in self.machines().filter(|machine| wanted(machine)) {
            let kind = |machine: &Machine| (machine.contract.pool, machine.capacity.capabilities);
            match largest.iter_mut().find(|other| kind(other) == kind(machine)) {
                Some(other) if other.capacity.device.memory_bytes < machine.capacity.device.memory_bytes => {
                    *other = machine
                }
                Some(_) => {}
                None => largest.push(machine),
            }
        }
        largest.into_iter().map(|machine| &machine.capacity).collect()
    }
}

fn add_machine(table: &mut RoutingTable, machine: &mut Machine) {
    let first = table.replicas.len();
    for (&model, replica) in &machine.replicas {
        let (routes, is_open) = (&mut table.models[model], machine.serves(model));
        routes.coverage.is_unused = false;
        if replica.phase == Phase::Loading {
            routes.coverage.loading += 1;
            continue;
        }
        match &replica.load.problem {
            None if is_open => {
                routes.coverage.ready += 1;
                routes.coverage.instances += machine.capacity.instances(model);
            }
            Some(problem) if routes.coverage.obstacle.is_none() => {
                routes.coverage.obstacle = Some(format!("its replica on {} {problem}", machine.contract.id));
            }
            _ => {}
        }
        if is_open {
            routes.open.push(table.replicas.len());
        }
        table.replicas.push(ReplicaRoute {
            id: replica.id,
            model,
            machine: table.machines.len(),
            is_open,
            step_time: replica.step_time,
            instances: machine.capacity.instances(model),
            kv_layout: machine.kv_layout(model),
            kv_tokens: machine.kv_tokens(model),
            max_batch_sequences: replica.max_batch_sequences(),
        });
    }
    if machine.is_working() {
        for replica in machine.replicas.values_mut().filter(|replica| replica.phase == Phase::Open) {
            replica.last_open_in = Some(table.version);
        }
    }
    let rank = machine.rank();
    table.machines.push(MachineRoute {
        id: Arc::clone(&machine.contract.id),
        kind: Arc::clone(&machine.kind),
        capabilities: machine.capacity.capabilities,
        fill_order: FillOrder { retiring: machine.retiring, is_emptying: machine.spare && rank > 1, rank },
        replicas: first..table.replicas.len(),
    });
}
