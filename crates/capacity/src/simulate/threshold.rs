//! The usual autoscaler: requests a second over a target for each machine, with SkyServe's delays.
//!
//! It rents spot where there is any, and on-demand until there is again. A lost machine is replaced at once.

use std::collections::VecDeque;

use aloft_policy::{Controller, MachineId};
use aloft_types::Tier;

use super::cloud::{Cloud, Machine};
use super::events::Events;
use super::setting::Setting;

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
    /// Whether it has lately always needed more, or always fewer, and since when.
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
    pub fn decide(&mut self, now: f64, is_warming_up: bool) -> Option<usize> {
        let elapsed = now - self.decided_at;
        if elapsed < INTERVAL {
            return None;
        }
        self.decided_at = now;
        self.counts.truncate(WINDOW - 1);
        self.counts.push_front(std::mem::take(&mut self.count));
        let rate = self.counts.iter().sum::<usize>() as f64 / (self.counts.len() as f64 * elapsed);
        let needed = ((rate / self.target).ceil() as usize).max(1);
        let wanted = *self.wanted.get_or_insert(needed);
        let is_rising = needed > wanted;
        let since = match self.drift {
            Some((was_rising, since)) if was_rising == is_rising => since,
            _ => now,
        };
        let delay = match (is_rising, is_warming_up) {
            (true, true) => 0.0,
            (true, false) => UP_DELAY,
            (false, _) => DOWN_DELAY,
        };
        if needed == wanted || now - since >= delay {
            self.wanted = Some(needed);
            self.drift = None;
        } else {
            self.drift = Some((is_rising, since));
        }
        self.wanted
    }
}

/// Spot is launched for all that is wanted, and on-demand for what spot leaves short.
pub fn scale_to(
    wanted: usize,
    setting: &Setting<'_>,
    cloud: &mut Cloud<'_>,
    events: &mut Events,
    controller: &mut Controller,
) {
    let cheap = &[Tier::Reserved, Tier::Spot][..];
    let all = &[Tier::Reserved, Tier::Spot, Tier::OnDemand][..];
    for (tier, counted) in [(Tier::Spot, cheap), (Tier::OnDemand, all)] {
        for pool in setting.cheapest_first(&[tier]) {
            let offer = &setting.pools[pool].offer;
            let mut own = cloud.running().iter().filter(|machine| machine.pool == pool).count();
            while (staying(cloud, counted).len() < wanted || own < offer.min_machines)
                && own < offer.max_machines
                && cloud.has_capacity(pool)
            {
                cloud.adopt(events, controller, pool, offer.boot);
                own += 1;
            }
        }
    }
    let surplus_spot = staying(cloud, cheap).len().saturating_sub(wanted);
    for id in newest(setting, cloud, Tier::Spot, surplus_spot) {
        let_go(cloud, events, controller, &id);
    }
    let ready = staying(cloud, cheap).iter().filter(|machine| machine.is_up).count();
    let surplus_on_demand = (ready + staying(cloud, &[Tier::OnDemand]).len()).saturating_sub(wanted);
    for id in newest(setting, cloud, Tier::OnDemand, surplus_on_demand) {
        let_go(cloud, events, controller, &id);
    }
}

fn staying<'c, 'a>(cloud: &'c Cloud<'a>, tiers: &[Tier]) -> Vec<&'c Machine<'a>> {
    let mut machines = cloud.running();
    machines.retain(|machine| !machine.is_leaving && tiers.contains(&cloud.tier(machine)));
    machines
}

/// Up to `count` of those that the tier has beyond its `min_machines`.
fn newest(setting: &Setting<'_>, cloud: &Cloud<'_>, tier: Tier, count: usize) -> Vec<MachineId> {
    let pools = setting.pools.iter().filter(|pool| pool.offer.tier == tier);
    let kept = pools.map(|pool| pool.offer.min_machines).sum();
    staying(cloud, &[tier]).iter().skip(kept).rev().take(count).map(|machine| machine.id.clone()).collect()
}

fn let_go(cloud: &mut Cloud<'_>, events: &Events, controller: &mut Controller, id: &MachineId) {
    let Some(number) = cloud.number(id) else { return };
    cloud.machines[number].is_leaving = true;
    if cloud.machines[number].is_up {
        controller.drain(events.clock(), id);
    } else {
        cloud.terminate(events.now(), controller, id);
    }
}
