//! The usual autoscaler: requests a second over a target for each machine, with SkyServe's delays.
//!
//! It rents spot where there is any, and on-demand until there is again. A lost machine is replaced at once.

use std::collections::VecDeque;

use aloft_policy::MachineId;
use aloft_types::Tier;

use super::world::{Scaler, World};

const INTERVAL: f64 = 20.0;
/// The rate is measured over this many intervals.
const WINDOW: usize = 3;
const UP_DELAY: f64 = 300.0;
const DOWN_DELAY: f64 = 1_200.0;

#[derive(Default)]
pub struct Threshold {
    /// Requests a second for each machine.
    target: f64,
    wanted: Option<usize>,
    /// Requests in the latest intervals, and in the one under way.
    counts: VecDeque<usize>,
    count: usize,
    decided_at: f64,
    /// Since when it has always wanted more, or always fewer.
    drift: Option<(bool, f64)>,
}

impl Threshold {
    pub fn new(target: f64) -> Self {
        Self { target, ..Self::default() }
    }

    pub fn count_request(&mut self) {
        self.count += 1;
    }

    /// How many machines it wants. `None` between decisions.
    fn decide(&mut self, now: f64, is_warming_up: bool) -> Option<usize> {
        if now - self.decided_at < INTERVAL {
            return None;
        }
        let elapsed = now - std::mem::replace(&mut self.decided_at, now);
        self.counts.truncate(WINDOW - 1);
        self.counts.push_front(std::mem::take(&mut self.count));
        let rate = self.counts.iter().sum::<usize>() as f64 / (self.counts.len() as f64 * elapsed);
        let needed = ((rate / self.target).ceil() as usize).max(1);
        let wanted = *self.wanted.get_or_insert(needed);
        let is_rising = needed > wanted;
        self.drift =
            (needed != wanted).then(|| self.drift.filter(|drift| drift.0 == is_rising).unwrap_or((is_rising, now)));
        let delay = if is_rising { if is_warming_up { 0.0 } else { UP_DELAY } } else { DOWN_DELAY };
        if self.drift.take_if(|drift| now - drift.1 >= delay).is_some() {
            self.wanted = Some(needed);
        }
        self.wanted
    }
}

impl World<'_> {
    pub fn scale_by_threshold(&mut self) {
        let Scaler::Threshold(threshold) = &mut self.scaler else { return };
        let Some(wanted) = threshold.decide(self.now, self.now < self.start) else { return };
        // Spot is launched for all that is wanted, and on-demand for what spot leaves short.
        for (tier, counted) in [
            (Tier::Spot, &[Tier::Reserved, Tier::Spot][..]),
            (Tier::OnDemand, &[Tier::Reserved, Tier::Spot, Tier::OnDemand]),
        ] {
            for pool in self.setting.cheapest_first(&[tier]) {
                let offer = &self.setting.pools[pool].offer;
                let own = |world: &Self| world.cloud.running().iter().filter(|machine| machine.pool == pool).count();
                while (self.staying(counted, false).len() < wanted || own(self) < offer.min_machines)
                    && own(self) < offer.max_machines
                    && self.cloud.has_capacity(pool)
                {
                    self.add_machine(pool, offer.boot);
                }
            }
        }
        let surplus_spot = self.staying(&[Tier::Reserved, Tier::Spot], false).len().saturating_sub(wanted);
        self.let_go(Tier::Spot, surplus_spot);
        let ready = self.staying(&[Tier::Reserved, Tier::Spot], true).len();
        self.let_go(Tier::OnDemand, (ready + self.staying(&[Tier::OnDemand], false).len()).saturating_sub(wanted));
    }

    fn staying(&self, tiers: &[Tier], only_ready: bool) -> Vec<MachineId> {
        let machines =
            self.cloud.running().into_iter().filter(|machine| !machine.is_leaving && (machine.is_up || !only_ready));
        machines
            .filter(|machine| tiers.contains(&self.setting.pools[machine.pool].offer.tier))
            .map(|machine| machine.id.clone())
            .collect()
    }

    /// The newest go first.
    fn let_go(&mut self, tier: Tier, count: usize) {
        let (staying, pools) = (self.staying(&[tier], false), &self.setting.pools);
        let kept: usize = pools.iter().filter(|pool| pool.offer.tier == tier).map(|pool| pool.offer.min_machines).sum();
        for id in staying.iter().skip(kept).rev().take(count) {
            let number = self.cloud.number(id);
            self.cloud.machines[number].is_leaving = true;
            if self.cloud.machines[number].is_up {
                let now = self.clock();
                self.fleet.controller.drain(now, id)
            } else {
                self.terminate(id)
            }
        }
    }
}
