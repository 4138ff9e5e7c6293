//! An upstream's servers: which to ask, and how long an answer is likely to take.

use std::time::Duration;

use jiff::Timestamp;

use crate::health::Health;
use crate::ratio::Ratio;

/// Until an answer has been timed.
const GUESSED_SECONDS_PER_TOKEN: f64 = 0.005;

pub struct Servers {
    servers: Vec<Server>,
    /// Equals take turns, starting from this one.
    turn: usize,
    seconds_per_token: Ratio,
}

#[derive(Clone)]
struct Server {
    in_flight: usize,
    health: Health,
}

impl Servers {
    pub fn new(count: usize) -> Self {
        let health = Health::of_upstream_server();
        let server = Server { in_flight: 0, health };
        Self { servers: vec![server; count], turn: 0, seconds_per_token: Ratio::seeded(GUESSED_SECONDS_PER_TOKEN) }
    }

    /// Among those that are open: a healthy one if there is any, then one that has not been `tried`, then the least busy.
    pub fn pick(&mut self, now: Timestamp, tried: &[usize], is_open: impl Fn(usize) -> bool) -> Option<usize> {
        self.turn += 1;
        let order = (0..self.servers.len()).map(|step| (self.turn + step) % self.servers.len());
        let key = |&server: &usize| {
            let in_flight = self.in_flight(server);
            (!self.health(server).is_available(now, in_flight), tried.contains(&server), in_flight)
        };
        order.filter(|&server| is_open(server)).min_by_key(key)
    }

    pub fn enter(&mut self, server: usize) {
        self.servers[server].in_flight += 1;
    }

    pub fn leave(&mut self, server: usize) {
        self.servers[server].in_flight -= 1;
    }

    pub fn in_flight(&self, server: usize) -> usize {
        self.servers[server].in_flight
    }

    pub fn health(&self, server: usize) -> &Health {
        &self.servers[server].health
    }

    pub fn health_mut(&mut self, server: usize) -> &mut Health {
        &mut self.servers[server].health
    }

    /// A whole answer of `tokens` took `share` of a server's time.
    pub fn learn(&mut self, share: Duration, tokens: usize) {
        self.seconds_per_token.observe(share.as_secs_f64(), tokens);
    }

    /// The share of a server's time that this many tokens have lately taken.
    pub fn estimate(&self, tokens: usize) -> Duration {
        Duration::try_from_secs_f64(self.seconds_per_token.get() * tokens as f64).unwrap_or(Duration::MAX)
    }
}
