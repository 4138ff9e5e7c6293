//! Machines: launching, booting, losing and billing them.

use std::collections::HashMap;

use aloft_policy::{Contract, MachineId};
use aloft_types::memory::MemoryShare;
use aloft_types::{HourlyRate, Tier};

use super::setting::{Pool, Setting};
use super::spot::Change;
use super::worker::Worker;
use super::world::{Event, World, capacity};
use super::{Bill, Run, Sample};
use crate::latency::LatencyRecorder;

/// Clouds bill at least this much.
const LEAST_BILLED: f64 = 60.0;
/// The heartbeats that a gateway misses before it gives a worker up.
const SILENCE: f64 = 6.0;

pub struct Machine<'a> {
    pub id: MachineId,
    pub pool: usize,
    pub worker: Worker<'a>,
    pub is_up: bool,
    pub is_leaving: bool,
    /// Of the requests that count.
    pub answered: u64,
    started: f64,
    ended: Option<f64>,
}

pub struct Cloud<'a> {
    setting: &'a Setting<'a>,
    start: f64,
    /// Every one that there has been.
    pub machines: Vec<Machine<'a>>,
    /// Those that are being billed.
    numbers: HashMap<MachineId, usize>,
    /// For each place in the spot market: `None` while it is closed, and otherwise who has it.
    places: Vec<Option<Option<usize>>>,
    random: fastrand::Rng,
    preemptions: usize,
}

impl<'a> Cloud<'a> {
    pub fn new(setting: &'a Setting<'a>, start: f64) -> Self {
        let places = vec![None; setting.market.iter().map(|change| change.place + 1).max().unwrap_or(0)];
        Self {
            setting,
            start,
            machines: Vec::new(),
            numbers: HashMap::new(),
            places,
            random: fastrand::Rng::with_seed(setting.seed),
            preemptions: 0,
        }
    }

    pub fn number(&self, id: &MachineId) -> usize {
        self.numbers[id]
    }

    /// Oldest first.
    pub fn running(&self) -> Vec<&Machine<'a>> {
        let mut numbers: Vec<usize> = self.numbers.values().copied().collect();
        numbers.sort_unstable();
        numbers.into_iter().map(|number| &self.machines[number]).collect()
    }

    pub fn count(&self, tier: Tier) -> usize {
        self.running().iter().filter(|machine| self.setting.pools[machine.pool].offer.tier == tier).count()
    }

    pub fn has_capacity(&self, pool: usize) -> bool {
        self.setting.pools[pool].offer.tier != Tier::Spot || self.places.contains(&Some(None))
    }

    /// A spot machine gets any of the places that are free. It cannot know which will last.
    fn create(&mut self, now: f64, id: &MachineId, pool: usize) -> usize {
        let (number, profile) = (self.machines.len(), self.setting.pools[pool].profile);
        if self.setting.pools[pool].offer.tier == Tier::Spot {
            let free: Vec<usize> = (0..self.places.len()).filter(|&place| self.places[place] == Some(None)).collect();
            self.random.choice(free).into_iter().for_each(|place| self.places[place] = Some(Some(number)));
        }
        let (id, worker) = (id.clone(), Worker::new(profile));
        self.numbers.insert(id.clone(), number);
        self.machines.push(Machine {
            id,
            pool,
            worker,
            is_up: false,
            is_leaving: false,
            answered: 0,
            started: now,
            ended: None,
        });
        number
    }

    pub fn account(&self, recorder: &LatencyRecorder, timeline: Vec<Sample>) -> Run {
        let (setting, end) = (self.setting, self.start + self.setting.duration);
        let mut bills = vec![Bill::default(); setting.pools.len()];
        for Machine { pool, answered, started, ended, .. } in &self.machines {
            let seconds =
                (ended.unwrap_or(end).max(started + LEAST_BILLED).min(end) - started.max(self.start)).max(0.0);
            let Pool { offer, throughput, .. } = &setting.pools[*pool];
            bills[*pool].add(seconds, *answered as f64 / throughput, offer.price());
        }
        let is_rented = |machine: &&Machine<'_>| {
            setting.pools[machine.pool].offer.tier != Tier::Reserved && machine.started >= self.start
        };
        let run = Run::of(setting, bills);
        let summary = recorder.summary(setting.duration, |_| Some(run.billed_usd));
        Run {
            slo_attainment: summary.slo_attainment,
            meets_slo: summary.slo_attainment >= setting.objective.attainment,
            launches: self.machines.iter().filter(is_rented).count(),
            preemptions: self.preemptions,
            peak_machines: timeline
                .iter()
                .map(|sample| sample.reserved + sample.spot + sample.on_demand)
                .max()
                .unwrap_or(0),
            traffic: Some(summary),
            timeline,
            ..run
        }
    }
}

impl World<'_> {
    /// Reserved machines are up from the start, and the market is as it will be when counting begins.
    pub fn open(&mut self) {
        let setting = self.setting;
        let opening = setting.market.iter().take_while(|change| change.at == 0.0);
        opening.clone().for_each(|change| self.cloud.places[change.place] = change.opens.then_some(None));
        self.schedule_market(opening.count());
        for (index, pool) in setting.pools.iter().enumerate().filter(|(_, pool)| pool.offer.tier == Tier::Reserved) {
            (0..pool.offer.min_machines).for_each(|_| self.add_machine(index, 0.0));
        }
        self.schedule(0.0, Event::Tick);
    }

    /// A machine that aloft's policy did not ask for.
    pub fn add_machine(&mut self, pool: usize, boot: f64) {
        let id = format!("{}#{}", self.setting.pools[pool].name, self.cloud.machines.len()).into();
        let (number, offer, started_at) =
            (self.cloud.create(self.now, &id, pool), &self.setting.pools[pool].offer, self.clock());
        self.fleet.controller.adopt(
            started_at,
            Contract { id, pool, tier: offer.tier, rate: HourlyRate::from_usd(offer.price()), started_at },
        );
        self.schedule(self.now + boot, Event::Boots(number));
    }

    pub fn launch(&mut self, id: &MachineId) {
        let Some(pool) = self.fleet.controller.machine(id).map(|machine| machine.contract.pool) else { return };
        if self.cloud.has_capacity(pool) {
            let number = self.cloud.create(self.now, id, pool);
            self.schedule(self.now + self.setting.pools[pool].offer.boot, Event::Boots(number));
        } else {
            let now = self.clock();
            self.fleet.controller.launch_failed(now, id, "no capacity");
        }
    }

    pub fn boot(&mut self, number: usize) {
        let (clock, machine) = (self.clock(), &mut self.cloud.machines[number]);
        if machine.ended.is_some() {
            return;
        }
        let (id, pool) = (machine.id.clone(), &self.setting.pools[machine.pool]);
        machine.is_up = self.fleet.controller.joined(clock, &id, capacity(pool), "simulated");
        if !machine.is_up {
            self.terminate(&id);
        }
    }

    /// The time that a model takes to load is in the boot time.
    pub fn load(&mut self, id: &MachineId, shares: &[(usize, MemoryShare)]) {
        let Some(machine) = self.fleet.controller.machine(id) else { return };
        let speed = self.setting.pools[machine.contract.pool].profile.speed();
        let now = self.clock();
        for &(model, _) in shares {
            self.fleet.controller.loaded(now, id, model, speed);
        }
    }

    pub fn terminate(&mut self, id: &MachineId) {
        if let Some(number) = self.cloud.numbers.remove(id) {
            let machine = &mut self.cloud.machines[number];
            (machine.is_up, machine.ended) = (false, machine.ended.or(Some(self.now)));
            self.cloud
                .places
                .iter_mut()
                .filter(|place| **place == Some(Some(number)))
                .for_each(|place| *place = Some(None));
        }
        self.fleet.controller.gone(id);
    }

    pub fn follow_market(&mut self, index: usize) {
        let Change { place, opens, .. } = self.setting.market[index];
        let place = &mut self.cloud.places[place];
        let evicted = if opens { place.get_or_insert(None).and(None) } else { place.take().flatten() };
        self.schedule_market(index + 1);
        let Some(number) = evicted else { return };
        self.cloud.preemptions += 1;
        let (clock, machine) = (self.clock(), &mut self.cloud.machines[number]);
        let is_warned = self.setting.pools[machine.pool].offer.notice > 0.0 && machine.is_up;
        (machine.is_up, machine.ended) = (false, Some(self.now));
        if is_warned {
            self.fleet.leave(clock, &machine.id);
            self.act();
            self.think();
        } else {
            self.schedule(self.now + SILENCE, Event::Missed(number));
        }
    }

    pub fn miss(&mut self, number: usize) {
        let id = self.cloud.machines[number].id.clone();
        let now = self.clock();
        self.fleet.disconnect(now, &id, "nothing was heard");
        self.fleet.controller.missing(now, &id);
        self.act();
        self.terminate(&id);
    }

    /// A worker leaves as soon as it has notice, so that is when its place is lost.
    fn schedule_market(&mut self, index: usize) {
        let spot = self.setting.pools.iter().find(|pool| pool.offer.tier == Tier::Spot);
        if let Some((change, pool)) = self.setting.market.get(index).zip(spot) {
            self.schedule(
                self.start + change.at - if change.opens { 0.0 } else { pool.offer.notice },
                Event::Market(index),
            );
        }
    }
}
