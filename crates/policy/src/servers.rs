//! An upstream's servers: which to ask, which to leave alone, and how each one's time is shared.

use std::time::Duration;

use jiff::Timestamp;

use crate::backoff::Backoff;
use crate::fleet::since;
use crate::pace::Ratio;

/// Until an answer has been timed.
const GUESSED_SECONDS_PER_TOKEN: f64 = 0.005;

pub struct Servers {
    servers: Vec<Server>,
    /// Equals take turns, starting from this one.
    turn: usize,
    seconds_per_token: Ratio,
}

#[derive(Clone, Default)]
struct Server {
    in_flight: u32,
    /// Runs slower the more requests share the server. A request's share is how far it moves meanwhile.
    clock: Duration,
    read_at: Timestamp,
    backoff: Backoff,
    /// Since its last whole answer.
    last_failure: Option<String>,
}

impl Servers {
    pub fn new(count: usize) -> Self {
        Self {
            servers: vec![Server::default(); count],
            turn: 0,
            seconds_per_token: Ratio::seeded(GUESSED_SECONDS_PER_TOKEN),
        }
    }

    /// A healthy one if there is any, then one that has not been `tried`, then the least busy.
    pub fn pick(&mut self, now: Timestamp, tried: &[usize]) -> usize {
        self.turn += 1;
        let order = (0..self.servers.len()).map(|step| (self.turn + step) % self.servers.len());
        let key =
            |&server: &usize| (self.problem(now, server).is_some(), tried.contains(&server), self.in_flight(server));
        order.min_by_key(key).unwrap_or_default()
    }

    /// Returns the server's clock.
    pub fn enter(&mut self, now: Timestamp, server: usize) -> Duration {
        let clock = self.clock(now, server);
        self.servers[server].in_flight += 1;
        clock
    }

    pub fn leave(&mut self, now: Timestamp, server: usize) {
        self.clock(now, server);
        self.servers[server].in_flight -= 1;
    }

    pub fn clock(&mut self, now: Timestamp, server: usize) -> Duration {
        let Server { in_flight, clock, read_at, .. } = &mut self.servers[server];
        *clock += since(*read_at, now).checked_div(*in_flight).unwrap_or_default();
        *read_at = now.max(*read_at);
        *clock
    }

    pub fn in_flight(&self, server: usize) -> usize {
        self.servers[server].in_flight as usize
    }

    pub fn note_failure(&mut self, server: usize, reason: &str) {
        self.servers[server].last_failure = Some(reason.into());
    }

    pub fn last_failure(&self, server: usize) -> Option<&str> {
        self.servers[server].last_failure.as_deref()
    }

    pub fn eject(&mut self, now: Timestamp, server: usize, reason: &str) {
        self.servers[server].backoff.fail(now, Backoff::UPSTREAM, reason);
    }

    /// It gave a whole answer of `tokens`, which took `share` of its time.
    pub fn answered(&mut self, server: usize, share: Duration, tokens: usize) {
        self.servers[server].backoff = Backoff::default();
        self.servers[server].last_failure = None;
        self.seconds_per_token.observe(share.as_secs_f64(), tokens);
    }

    /// Why it is left alone just now.
    pub fn problem(&self, now: Timestamp, server: usize) -> Option<&str> {
        self.servers[server].backoff.reason(now)
    }

    /// The share of a server's time that this many tokens have lately taken.
    pub fn estimate(&self, tokens: usize) -> Duration {
        Duration::try_from_secs_f64(self.seconds_per_token.get() * tokens as f64).unwrap_or(Duration::MAX)
    }
}
