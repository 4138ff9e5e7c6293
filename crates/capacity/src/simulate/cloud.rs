//! Machines: launching, losing and billing them.

use std::collections::HashMap;

use aloft_policy::{Contract, Controller, MachineId};
use aloft_types::{HourlyRate, Tier};

use super::events::{Event, Events};
use super::results::{Bill, Run};
use super::setting::Setting;
use super::spot::Change;
use super::worker::Worker;

/// Clouds bill at least this much.
const LEAST_BILLED: f64 = 60.0;

pub struct Machine<'a> {
    pub id: MachineId,
    pub pool: usize,
    pub worker: Worker<'a>,
    pub is_up: bool,
    pub is_leaving: bool,
    /// What the requests that count would have taken on a machine that was always full.
    pub used_seconds: f64,
    started: f64,
    pub ended: Option<f64>,
}

/// One node of the spot market.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    Closed,
    Free,
    /// By the machine with this number.
    Taken(usize),
}

pub struct Cloud<'a> {
    setting: &'a Setting<'a>,
    /// When counting begins.
    start: f64,
    /// Every one that there has been.
    pub machines: Vec<Machine<'a>>,
    /// Those that are being billed.
    numbers: HashMap<MachineId, usize>,
    places: Vec<Place>,
    random: fastrand::Rng,
    preemptions: usize,
}

impl<'a> Cloud<'a> {
    pub fn new(setting: &'a Setting<'a>, start: f64) -> Self {
        let places = setting.market.iter().map(|change| change.place + 1).max().unwrap_or(0);
        Self {
            setting,
            start,
            machines: Vec::new(),
            numbers: HashMap::new(),
            places: vec![Place::Closed; places],
            random: fastrand::Rng::with_seed(setting.seed),
            preemptions: 0,
        }
    }

    /// Reserved machines are up from the start, and the market is as it will be when counting begins.
    pub fn open(&mut self, events: &mut Events, controller: &mut Controller) {
        let setting = self.setting;
        let opening = setting.market.iter().take_while(|change| change.at == 0.0).count();
        for change in &setting.market[..opening] {
            self.places[change.place] = if change.opens { Place::Free } else { Place::Closed };
        }
        self.schedule_market(events, opening);
        for (index, pool) in setting.pools.iter().enumerate().filter(|(_, pool)| pool.offer.tier == Tier::Reserved) {
            for _ in 0..pool.offer.min_machines {
                self.adopt(events, controller, index, 0.0);
            }
        }
    }

    /// `None` once it has been terminated.
    pub fn number(&self, id: &MachineId) -> Option<usize> {
        self.numbers.get(id).copied()
    }

    /// Oldest first.
    pub fn running(&self) -> Vec<&Machine<'a>> {
        let mut numbers: Vec<usize> = self.numbers.values().copied().collect();
        numbers.sort_unstable();
        numbers.into_iter().map(|number| &self.machines[number]).collect()
    }

    pub fn tier(&self, machine: &Machine<'_>) -> Tier {
        self.setting.pools[machine.pool].offer.tier
    }

    pub fn count(&self, tier: Tier) -> usize {
        self.numbers.values().filter(|&&number| self.tier(&self.machines[number]) == tier).count()
    }

    pub fn has_capacity(&self, pool: usize) -> bool {
        self.setting.pools[pool].offer.tier != Tier::Spot || self.places.contains(&Place::Free)
    }

    /// Starts a machine that aloft's policy did not ask for.
    pub fn adopt(&mut self, events: &mut Events, controller: &mut Controller, pool: usize, boot: f64) {
        let id: MachineId = format!("{}#{}", self.setting.pools[pool].name, self.machines.len()).into();
        self.create(events, &id, pool, boot);
        let offer = &self.setting.pools[pool].offer;
        let rate = HourlyRate::from_usd(offer.price());
        controller.adopt(events.clock(), Contract { id, pool, tier: offer.tier, rate, started_at: events.clock() });
    }

    pub fn launch(&mut self, events: &mut Events, controller: &mut Controller, id: &MachineId) {
        let Some(pool) = controller.machine(id).map(|machine| machine.contract.pool) else { return };
        if self.has_capacity(pool) {
            self.create(events, id, pool, self.setting.pools[pool].offer.boot);
        } else {
            controller.launch_failed(events.clock(), id, "no capacity");
        }
    }

    pub fn terminate(&mut self, now: f64, controller: &mut Controller, id: &MachineId) {
        if let Some(number) = self.numbers.remove(id) {
            self.stop(now, number);
            if let Some(place) = self.places.iter_mut().find(|place| **place == Place::Taken(number)) {
                *place = Place::Free;
            }
        }
        controller.gone(id);
    }

    /// Makes one of the market's changes. Returns the machine that it preempts, and whether its worker has notice.
    pub fn follow_market(&mut self, events: &mut Events, index: usize) -> Option<(usize, bool)> {
        self.schedule_market(events, index + 1);
        let Change { place, opens, .. } = self.setting.market[index];
        let place = &mut self.places[place];
        if opens {
            if *place == Place::Closed {
                *place = Place::Free;
            }
            return None;
        }
        let Place::Taken(number) = std::mem::replace(place, Place::Closed) else { return None };
        let machine = &self.machines[number];
        let has_notice = machine.is_up && self.setting.pools[machine.pool].offer.notice > 0.0;
        self.preemptions += 1;
        self.stop(events.now(), number);
        Some((number, has_notice))
    }

    /// A run's figures of machines and money.
    pub fn account(&self) -> Run {
        let end = self.start + self.setting.duration;
        let mut bills = vec![Bill::default(); self.setting.pools.len()];
        let mut launches = 0;
        for machine in &self.machines {
            let offer = &self.setting.pools[machine.pool].offer;
            let billed_until = machine.ended.unwrap_or(end).max(machine.started + LEAST_BILLED).min(end);
            let seconds = (billed_until - machine.started.max(self.start)).max(0.0);
            bills[machine.pool].add(seconds, machine.used_seconds, offer.price());
            launches += usize::from(offer.tier != Tier::Reserved && machine.started >= self.start);
        }
        Run { launches, preemptions: self.preemptions, ..Run::of(self.setting, bills) }
    }

    /// A spot machine gets any of the places that are free. It cannot know which will last.
    fn create(&mut self, events: &mut Events, id: &MachineId, pool: usize, boot: f64) {
        let number = self.machines.len();
        if self.setting.pools[pool].offer.tier == Tier::Spot {
            let free: Vec<usize> = (0..self.places.len()).filter(|&place| self.places[place] == Place::Free).collect();
            if let Some(place) = self.random.choice(free) {
                self.places[place] = Place::Taken(number);
            }
        }
        self.numbers.insert(id.clone(), number);
        self.machines.push(Machine {
            id: id.clone(),
            pool,
            worker: Worker::default(),
            is_up: false,
            is_leaving: false,
            used_seconds: 0.0,
            started: events.now(),
            ended: None,
        });
        events.schedule(events.now() + boot, Event::Booted(number));
    }

    fn stop(&mut self, now: f64, number: usize) {
        let machine = &mut self.machines[number];
        machine.is_up = false;
        machine.ended.get_or_insert(now);
    }

    /// A worker leaves as soon as it has notice, so that is when its place is lost.
    fn schedule_market(&self, events: &mut Events, index: usize) {
        let spot = self.setting.pools.iter().find(|pool| pool.offer.tier == Tier::Spot);
        if let (Some(change), Some(pool)) = (self.setting.market.get(index), spot) {
            let notice = if change.opens { 0.0 } else { pool.offer.notice };
            events.schedule(self.start + change.at - notice, Event::Market(index));
        }
    }
}
