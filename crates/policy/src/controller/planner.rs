//! Packing each model's demand onto the machines, in the order in which they should fill.
//!
//! The machines are sorted and counted once for each plan. A model then looks only at as many as it needs, and one with
//! no demand looks at none.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::headroom::Margin;
use super::machine::{Claim, Machine, Phase, State};
use super::plan::{CapacityView, MachinePlan, Plan, Shortfall};
use super::sharing::TURN;
use super::state::{Controller, Model};
use super::tuning;
use crate::routing_table::Retirement;
use crate::throughput::RequiredReplicas;
use crate::time::since;

/// A machine whose link has broken is counted on for this long.
pub(super) const BLIP: Duration = Duration::from_secs(2);
/// A share of a model's traffic, or of a machine's time, that only rounding leaves.
const NEGLIGIBLE: f64 = 1e-6;

/// Machines are known by their place in `machines`.
pub(super) struct Planner<'a> {
    pub controller: &'a Controller,
    pub now: Timestamp,
    /// Those that the plan may count on, in the order of filling.
    pub machines: Vec<&'a Machine>,
    pub planned: Vec<MachinePlan>,
    /// The memory of each machine's models, as it will be once the plan is carried out.
    claims: Vec<Claim>,
    /// These three are for each model. First, the machines that have it.
    residents: Vec<Vec<usize>>,
    serving: Vec<usize>,
    counted_replicas: Vec<usize>,
    view: CapacityView,
    pub replicas: Vec<usize>,
    pub shortfalls: Vec<Shortfall>,
    /// Runs of machines that are alike in whether they are retiring and whether they are up, each split by rank.
    groups: Vec<Vec<Range<usize>>>,
}

/// A machine that might run a model.
#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub machine: usize,
    way: Way,
}

#[derive(Clone, Copy, PartialEq)]
enum Way {
    IsResident,
    InFreeMemory,
    ByEviction,
}

impl Controller {
    pub(super) fn plan(&self, now: Timestamp, view: CapacityView, margin: Margin) -> Plan {
        // Models that have waited longest choose first, and then those with the least choice.
        let mut order: Vec<usize> = (0..self.models.len()).collect();
        order.sort_by_cached_key(|&model| {
            let pools = self.pools.iter().filter(|pool| pool.capacity.fits(model)).count();
            (self.models[model].demand.load.unassigned_since.unwrap_or(Timestamp::MAX), pools)
        });
        let mut planner = Planner::new(self, now, view);
        for model in order {
            planner.place(model, margin);
        }
        planner.place_batches();
        planner.finish()
    }
}

impl<'a> Planner<'a> {
    fn new(controller: &'a Controller, now: Timestamp, view: CapacityView) -> Self {
        let counts = |machine: &&Machine| match (view, machine.state) {
            (CapacityView::Present, _) => machine.is_working(),
            _ if machine.must_go() => false,
            (_, State::Disconnected { since: lost }) => since(lost, now) < BLIP,
            _ => machine.is_working() || machine.is_starting(),
        };
        let mut machines: Vec<&Machine> = controller.machines().filter(counts).collect();
        machines.sort_by_cached_key(|machine| (group_of(machine), machine.rank(), machine.contract.started_at));

        let models = controller.models.len();
        let mut residents = vec![Vec::new(); models];
        for (index, machine) in machines.iter().enumerate() {
            for model in machine.staying_models().filter(|&model| view == CapacityView::Coming || machine.serves(model))
            {
                residents[model].push(index);
            }
        }
        let mut serving = vec![0; models];
        for machine in controller.machines() {
            for model in machine.staying_models().filter(|&model| machine.serves(model)) {
                serving[model] += 1;
            }
        }
        Self {
            controller,
            now,
            planned: vec![MachinePlan::default(); machines.len()],
            claims: machines.iter().map(|machine| controller.claimed(machine)).collect(),
            residents,
            serving,
            counted_replicas: controller.count_replicas(),
            view,
            replicas: vec![0; models],
            shortfalls: Vec::new(),
            groups: groups(&machines),
            machines,
        }
    }

    fn finish(self) -> Plan {
        let needed = self.machines.iter().zip(self.planned).filter(|(_, planned)| !planned.models.is_empty());
        let machines = needed.map(|(machine, planned)| (Arc::clone(&machine.contract.id), planned)).collect();
        Plan { machines, replicas: self.replicas, shortfalls: self.shortfalls }
    }

    fn place(&mut self, index: usize, margin: Margin) {
        let model @ Model { service, demand, .. } = &self.controller.models[index];
        if !(model.is_pinned() || demand.is_active() || demand.expects_more() || demand.scheduled > 0) {
            return;
        }
        let load = self.controller.load_in_machines(index, demand.traffic);
        let fill = demand.headroom.fill(load, margin);
        let floor = service.replication.min.max(demand.scheduled).max(demand.is_active().into());
        // No request can use two machines. Those that are yet to come, or were turned away, are not in flight.
        let is_unseen = demand.expects_more() || demand.is_turning_away();
        let requests = demand.load.requests.max(if is_unseen { (load / fill).ceil() as usize } else { 0 });
        let most = requests.min(service.replication.max).max(floor);
        let is_overdue = demand.late_since.is_some_and(|late| {
            since(late, self.now) >= demand.horizon.min(Duration::from_secs_f64(tuning::MAX_PATIENCE))
        });
        let least = if is_overdue { (self.serving[index] + 1).clamp(floor, most) } else { floor };

        // The share of the traffic that has no machine yet.
        let mut unplaced = 1.0_f64;
        let mut required = RequiredReplicas::default();
        for candidate in self.candidates(index) {
            let count = self.replicas[index];
            if count == most || (count >= least && unplaced <= NEGLIGIBLE) {
                break;
            }
            let time_left = (fill - self.planned[candidate.machine].time).max(0.0);
            if count >= least.max(1) && time_left <= NEGLIGIBLE {
                continue;
            }
            let Some(evicted) = self.evictions(candidate, index) else { continue };
            required = self.required_on(self.machines[candidate.machine], index);
            let part = unplaced.min(time_left / required.count);
            if part > 0.0 || count < least {
                self.assign(candidate.machine, index, evicted);
                self.planned[candidate.machine].time += part * required.count;
                unplaced -= part;
            }
        }

        let (name, count) = (&service.name, self.replicas[index]);
        let reason = if count < service.replication.min {
            format!("`{name}` has {count} of its min_replicas = {}", service.replication.min)
        } else if count < demand.scheduled {
            format!("`{name}` has {count} of its scheduled minimum of {}", demand.scheduled)
        } else if count < floor {
            format!("`{name}` has a request waiting and no worker")
        } else if count < most && unplaced > NEGLIGIBLE {
            let scarce = if required.is_limited_by_memory { "KV memory" } else { "device time" };
            let (wanted, percent) = (required.count, fill * 100.0);
            let cause = demand.cause();
            format!(
                "`{name}` wants the {scarce} of {wanted:.2} machines{cause}; it has {count}, to be filled to {percent:.0}%"
            )
        } else if count < least {
            format!("requests for `{name}` keep waiting longer than its slo.first_token")
        } else {
            return;
        };
        self.shortfalls.push(Shortfall { model: index, reason, off_peak_only: false });
    }

    /// Until a model's speed is known, one machine is taken to be enough.
    fn required_on(&self, machine: &Machine, index: usize) -> RequiredReplicas {
        let model = &self.controller.models[index];
        let Some(speed) = self.controller.speed_on(machine, index) else { return RequiredReplicas::default() };
        model.demand.traffic.required_replicas(
            model.batching(),
            speed,
            machine.kv_tokens(index),
            machine.capacity.instances(index),
        )
    }

    /// Best first. Within a group, machines that need no eviction come first, by rank, and those that have the model
    /// come before those that would load it.
    pub fn candidates(&self, model: usize) -> impl Iterator<Item = Candidate> + use<> {
        let may_load = self.view == CapacityView::Coming
            && self.counted_replicas[model] < self.controller.models[model].service.replication.max;
        let residents = self.residents[model].clone();
        let mut runs = Vec::new();
        for ranks in &self.groups {
            for rank in ranks {
                let [start, end] = [rank.start, rank.end].map(|end| residents.partition_point(|&other| other < end));
                runs.push((Way::IsResident, start..end));
                runs.extend(may_load.then(|| (Way::InFreeMemory, rank.clone())));
            }
            runs.extend(ranks.iter().filter(|_| may_load).map(|rank| (Way::ByEviction, rank.clone())));
        }
        let places = runs.into_iter().flat_map(|(way, run)| run.map(move |place| (way, place)));
        places.map(move |(way, place)| Candidate {
            machine: if way == Way::IsResident { residents[place] } else { place },
            way,
        })
    }

    /// The models that a candidate would have to unload. `None` if it cannot take `model` in its way.
    pub fn evictions(&self, Candidate { machine: index, way }: Candidate, model: usize) -> Option<Vec<usize>> {
        let machine = self.machines[index];
        if way == Way::IsResident {
            return Some(Vec::new());
        }
        let mut claim = self.claims[index].plus(self.controller.claim(machine, model));
        let is_new = || !machine.replicas.contains_key(&model) && !self.planned[index].models.contains(&model);
        if machine.holds(claim) != (way == Way::InFreeMemory) || !is_new() || !machine.can_load(self.now, model) {
            return None;
        }
        let mut evicted = Vec::new();
        if way == Way::ByEviction {
            evicted.extend(machine.replicas.keys().filter(|&&other| self.may_evict(index, other, model)));
            evicted.sort_by_key(|other| {
                (machine.replicas[other].phase != Phase::Closing, machine.replicas[other].needed_at)
            });
            let mut needed = 0;
            while !machine.holds(claim) {
                claim = claim.minus(self.controller.claim(machine, *evicted.get(needed)?));
                needed += 1;
            }
            evicted.truncate(needed);
        }
        Some(evicted)
    }

    pub fn assign(&mut self, index: usize, model: usize, evicted: Vec<usize>) {
        let machine = self.machines[index];
        if !machine.replicas.contains_key(&model) {
            self.claims[index] = self.claims[index].plus(self.controller.claim(machine, model));
        }
        for &other in &evicted {
            self.claims[index] = self.claims[index].minus(self.controller.claim(machine, other));
        }
        self.planned[index].models.push(model);
        self.planned[index].evicted.extend(evicted);
        self.replicas[model] += 1;
    }

    fn may_evict(&self, index: usize, resident: usize, newcomer: usize) -> bool {
        let (replica, planned) = (&self.machines[index].replicas[&resident], &self.planned[index]);
        if planned.evicted.contains(&resident) {
            return false;
        } else if replica.phase != Phase::Open {
            return replica.phase == Phase::Closing;
        }
        let models = &self.controller.models;
        let elsewhere = self.serving[resident] - usize::from(self.machines[index].is_working());
        let is_starving =
            || models[newcomer].demand.load.unassigned_since.is_some_and(|at| since(at, self.now) >= TURN);
        let yields = replica.spare
            || (self.counted_replicas[newcomer] == 0 && elsewhere > 0)
            || (is_starving() && since(replica.since, self.now) >= TURN);
        yields && elsewhere >= models[resident].service.replication.min && !planned.models.contains(&resident)
    }
}

fn group_of(machine: &Machine) -> (Option<Retirement>, bool) {
    (machine.retiring, !machine.is_working())
}

fn groups(machines: &[&Machine]) -> Vec<Vec<Range<usize>>> {
    let mut end = 0;
    let mut next = |rank: &[&Machine]| {
        end += rank.len();
        end - rank.len()..end
    };
    let groups = machines.chunk_by(|a, b| group_of(a) == group_of(b));
    groups.map(|group| group.chunk_by(|a, b| a.rank() == b.rank()).map(&mut next).collect()).collect()
}
