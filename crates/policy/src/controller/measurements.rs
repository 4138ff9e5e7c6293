//! What the controller takes hours or machines to learn, in a form that can outlive it.

use std::time::Duration;

use aloft_types::model::Speed;
use jiff::Timestamp;

use super::pool::Preemptions;
use super::state::Controller;
use crate::throughput::Tokens;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct PoolMeasurements {
    /// From launch until ready.
    pub boot: Option<Duration>,
    pub preemptions: Preemptions,
}

impl Controller {
    pub fn pool_measurements(&self, pool: usize) -> PoolMeasurements {
        PoolMeasurements { boot: self.pools[pool].boot, preemptions: self.pools[pool].preemptions }
    }

    pub fn restore_pool(&mut self, pool: usize, PoolMeasurements { boot, preemptions }: PoolMeasurements) {
        (self.pools[pool].boot, self.pools[pool].preemptions) = (boot, preemptions);
    }

    pub fn pool_speed(&self, pool: usize, model: usize) -> Option<Speed> {
        self.pools[pool].models[model].speed
    }

    /// A speed that has been measured since stays.
    pub fn restore_speed(&mut self, pool: usize, model: usize, speed: Speed) {
        self.pools[pool].models[model].speed.get_or_insert(speed);
        self.is_table_stale = true;
    }

    /// A load of n machines is given n + headroom × √n.
    pub fn headroom(&self, model: usize) -> f64 {
        self.models[model].demand.headroom.factor
    }

    pub fn restore_headroom(&mut self, model: usize, headroom: f64) {
        self.models[model].demand.headroom.set_factor(headroom);
    }

    /// The tokens that a model served in the [`SEASON_SLOT`](crate::SEASON_SLOT) from `start`, before the controller began.
    pub fn recall_traffic(&mut self, name: &str, start: Timestamp, prefill_tokens: u64, decode_tokens: u64) {
        let tokens = Tokens { prefill: prefill_tokens as f64, decode: decode_tokens as f64 };
        for model in self.models.iter_mut().filter(|model| model.service.name == name) {
            model.demand.season.recall(start, tokens);
        }
    }
}
