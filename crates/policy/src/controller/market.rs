//! Which pool to launch in, and why not in the others.

use aloft_types::{NanoUsd, Provider, Tier};
use jiff::Timestamp;

use super::machine::State;
use super::state::Controller;
use super::tuning;

impl Controller {
    /// The pool whose next machine would give the cheapest tokens.
    pub(super) fn best_pool(&self, now: Timestamp, model: usize, off_peak_only: bool) -> Option<usize> {
        let key = |pool: usize| {
            let weight = if now < self.pools[pool].cooldown_until { tuning::JUST_PREEMPTED } else { 1.0 };
            (self.weighed_cost(pool, model) * weight, self.tier_order(pool))
        };
        let is_open = |&pool: &usize| {
            self.obstacle_for(now, pool, model).is_none() && (!off_peak_only || self.is_off_peak(now, pool))
        };
        let open = || (0..self.pools.len()).filter(is_open);
        let cheaper = |best: usize, other: usize| if key(other) < key(best) { other } else { best };
        let best = open().reduce(cheaper)?;
        // A pool that is dear by the hour may be cheap by the token, and only a machine can tell.
        let is_tried = |pool: usize| self.pools[pool].models[model].speed.is_some() || self.pools[pool].boot.is_some();
        let is_peer =
            |pool: usize| self.tier_order(pool) == self.tier_order(best) && now >= self.pools[pool].cooldown_until;
        let untried = open().filter(|&pool| is_peer(pool) && !is_tried(pool) && self.in_pool(pool).next().is_none());
        Some(untried.reduce(cheaper).filter(|_| is_tried(best)).unwrap_or(best))
    }

    fn tier_order(&self, pool: usize) -> usize {
        [Tier::Reserved, Tier::Spot].iter().take_while(|&&tier| tier != self.pools[pool].settings.tier).count()
    }

    pub(super) fn weighed_cost(&self, pool: usize, model: usize) -> f64 {
        let settings = &self.pools[pool].settings;
        // The least amount, so that pools with no price still spread.
        let hourly = settings.rate.map_or(0.0, |rate| rate.usd()).max(NanoUsd(1).usd());
        let weight = match settings.tier {
            Tier::Reserved => 1.0,
            Tier::OnDemand => tuning::ON_DEMAND_HANDICAP,
            Tier::Spot => {
                let spot = self.machines().filter(|machine| machine.contract.tier == Tier::Spot).count();
                let crowding = tuning::CROWDING * self.in_pool(pool).count() as f64 / spot.max(1) as f64;
                (1.0 + crowding) * (1.0 + self.pools[pool].share_lost_to_preemption())
            }
        };
        hourly * weight * self.seconds_per_token(pool, model).unwrap_or(1.0)
    }

    /// A pool that has not run the model is taken to be as fast as the fastest that has.
    pub(super) fn seconds_per_token(&self, pool: usize, model: usize) -> Option<f64> {
        let speed = self.pools[pool].models[model].speed.or_else(|| self.best_speed(model))?;
        let on_one_device = self.models[model].demand.traffic.seconds_per_token(self.models[model].batching(), speed);
        Some(on_one_device / self.pools[pool].capacity.instances(model) as f64)
    }

    pub(super) fn why_this_pool(&self, now: Timestamp, model: usize, pool: usize) -> String {
        let pool_state = &self.pools[pool];
        let cost =
            pool_state.models[model].speed.and(self.seconds_per_token(pool, model)).zip(pool_state.settings.rate);
        let cost = cost.and_then(|(seconds, rate)| NanoUsd::from_usd(rate.usd() * seconds * 1e6 / 3600.0));
        let mut text =
            cost.map(|cost| format!(". Its pool costs {cost} a million tokens when full")).unwrap_or_default();
        let is_spot =
            |other: usize| self.pools[other].settings.tier == Tier::Spot && self.pools[other].settings.provider.rents();
        if pool_state.settings.tier == Tier::OnDemand && (0..self.pools.len()).any(is_spot) {
            text += &format!(". It is on-demand because {}", self.launch_obstacles(now, model, is_spot));
        }
        text
    }

    /// For each pool that is `wanted`, why it is not the one to launch in.
    pub(super) fn launch_obstacles(&self, now: Timestamp, model: usize, wanted: impl Fn(usize) -> bool) -> String {
        let sentence = |pool: usize| {
            let is_cooling_down = now < self.pools[pool].cooldown_until;
            let otherwise = if is_cooling_down { "has just lost a machine" } else { "costs more for a token" };
            let launch_obstacle = self.obstacle_for(now, pool, model).unwrap_or(otherwise.into());
            format!("the pool `{}` {launch_obstacle}", self.pools[pool].settings.name)
        };
        (0..self.pools.len()).filter(|&pool| wanted(pool)).map(sentence).collect::<Vec<_>>().join("; ")
    }

    pub(super) fn can_grow(&self, now: Timestamp, model: usize) -> bool {
        let is_open =
            |pool: usize| self.pools[pool].settings.provider.rents() && self.obstacle_for(now, pool, model).is_none();
        self.models[model].planned < self.models[model].service.replication.max && (0..self.pools.len()).any(is_open)
    }

    fn obstacle_for(&self, now: Timestamp, pool: usize, model: usize) -> Option<String> {
        let pool_state = &self.pools[pool];
        if !pool_state.capacity.fits(model) {
            return Some("cannot hold it".into());
        }
        let failure = pool_state.models[model].backoff.reason(now).map(|reason| format!("is paused, because {reason}"));
        failure.or_else(|| self.launch_obstacle(now, pool))
    }

    /// Completes a sentence that starts with the pool.
    pub(super) fn launch_obstacle(&self, now: Timestamp, pool: usize) -> Option<String> {
        let (pool_state, count) = (&self.pools[pool], self.in_pool(pool).count());
        let cost = self.hourly_cost().0 + pool_state.settings.rate.map_or(0, |rate| rate.0.0);
        Some(if pool_state.settings.provider == Provider::Embedded {
            "is only the gateway's own machine".into()
        } else if !pool_state.settings.provider.rents() {
            let connected = self.in_pool(pool).filter(|machine| machine.is_working()).count();
            format!("is manual, and has {connected} connected")
        } else if let Some(reason) = pool_state.backoff.reason(now) {
            format!("is paused, because {reason}")
        } else if count >= pool_state.settings.max_machines {
            let ending = self.in_pool(pool).filter(|machine| machine.state == State::Ending).count();
            let ending = if ending > 0 { format!(" with {ending} still ending") } else { String::new() };
            let failure =
                pool_state.backoff.latest_failure().map(|failure| format!(", after {failure}")).unwrap_or_default();
            format!("is at its max_machines = {}{ending}{failure}", pool_state.settings.max_machines)
        } else if let Some(max) = self.max_rate.filter(|max| cost > max.0.0) {
            format!("would take the fleet past its max_hourly_usd of {}", max.0)
        } else if pool_state.backoff.failures > 0
            && self.in_pool(pool).any(|machine| machine.on_trial && machine.state != State::Ending)
        {
            "has been failing, and is trying one launch at a time".into()
        } else {
            return None;
        })
    }
}
