//! Summing up the requests for the controller.

use std::collections::HashMap;

use aloft_types::Priority;
use jiff::Timestamp;

use super::state::{InFlight, Router};
use crate::load_report::{LoadReport, ModelLoad, ReplicaLoad};
use crate::time::since;

impl Router {
    /// What is in flight now, and what has happened since the last call.
    pub fn report(&mut self, now: Timestamp) -> LoadReport {
        let activities = self.models.iter_mut().map(|model| std::mem::take(&mut model.activity));
        let mut models: Vec<_> = activities.map(|activity| ModelLoad { activity, ..ModelLoad::default() }).collect();
        let mut longest_sequences = vec![0; self.replicas.len()];
        for in_flight in self.requests.values() {
            self.count(now, in_flight, &mut models[in_flight.request.model]);
            if let Some(assignment) = &in_flight.assignment {
                let longest = &mut longest_sequences[self.places[&assignment.replica]];
                *longest = in_flight.longest_sequence.max(*longest);
            }
        }

        let mut replicas = HashMap::new();
        for (place, state) in self.replicas.iter_mut().enumerate() {
            let load = ReplicaLoad {
                sequences: state.load.sequences(),
                longest_sequence: longest_sequences[place],
                was_used: std::mem::take(&mut state.was_used),
                ejections: state.health.ejections(),
                problem: state.health.problem(now).map(String::from),
            };
            if load.sequences > 0 || load.was_used || load.ejections > 0 || load.problem.is_some() {
                replicas.insert(self.table.replicas[place].id, load);
            }
        }
        LoadReport { table_version: self.table.version, models, replicas }
    }

    /// Those that a machine has been given and not finished.
    pub fn sequences_on(&self, machine: &str) -> usize {
        let machine = self.table.machines.iter().find(|other| *other.id == *machine);
        let replicas = machine.into_iter().flat_map(|machine| &self.replicas[machine.replicas.clone()]);
        replicas.map(|replica| replica.load.sequences()).sum()
    }

    fn count(&self, now: Timestamp, in_flight: &InFlight, load: &mut ModelLoad) {
        let InFlight { request, expected, waiting_since, .. } = in_flight;
        let lacks_replica = in_flight.assignment.is_none() && !in_flight.is_held;
        load.running += usize::from(waiting_since.is_none());
        load.waiting += usize::from(waiting_since.is_some());
        if lacks_replica {
            load.longest_unassigned = load.longest_unassigned.max(in_flight.longest_sequence);
        }
        if request.is_batch_line {
            return;
        }
        load.requests += 1;
        if lacks_replica {
            load.unassigned_since = load.unassigned_since.into_iter().chain(*waiting_since).min();
        }
        if request.priority == Priority::Background {
            return;
        }
        if let Some(waiting_since) = *waiting_since {
            let ttft_target = self.table.models.get(request.model).map(|routes| routes.batching.slo.first_token);
            load.backlog = load.backlog.zip(*expected, |sum, more| sum + more);
            load.is_late |= ttft_target.is_some_and(|target| since(waiting_since, now) > target);
        } else {
            load.running_sequences += request.sequences;
            let place = in_flight.assignment.as_ref().map(|assignment| self.places[&assignment.replica]);
            let layout = place.map(|place| self.table.replicas[place].kv_layout).unwrap_or_default();
            load.running_kv_tokens += layout.kv_tokens_for(request.sequences, expected.total());
        }
    }
}
