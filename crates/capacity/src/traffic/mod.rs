//! When requests are due, and how large they are. A load test and a simulation draw the same ones from a seed.

mod clock;
mod random;
mod request;
mod sheet;
mod traces;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use fastrand::Rng;
use serde::Deserialize;

pub use random::Lengths;
pub(crate) use random::exponential;
pub use request::{MAX_TOKENS, Prefix, RequestSpec};
pub use traces::{SpotEvent, read_demand, read_requests, read_spot};

use crate::fields::{self, within};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Arrivals {
    Poisson,
    /// Gaps from a gamma distribution.
    Bursty,
    /// Poisson, at a rate that rises from `start_rate`.
    Ramp,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Traffic {
    pub arrivals: Arrivals,
    /// Requests a second, where the curve is 1.
    pub rate: f64,
    pub start_rate: f64,
    /// The gaps' standard deviation over their mean. Poisson's is 1.
    pub burstiness: f64,
    /// In place of arrivals: this many clients, each of which asks again as soon as it is answered.
    pub concurrency: Option<usize>,
    /// Those clients stop after so many in all.
    pub requests: Option<usize>,
    /// Shares of `rate`, one for each `curve_step`. It repeats.
    pub curve: Vec<f64>,
    #[serde(deserialize_with = "fields::seconds")]
    pub curve_step: f64,
    pub input_tokens: Lengths,
    pub output_tokens: Lengths,
    /// Tokens that come before those, and that are one of `prefixes` texts.
    pub shared_prefix: usize,
    pub prefixes: u64,
    /// In place of all the above.
    pub trace: Option<PathBuf>,
    pub speed: f64,
    pub length_scale: f64,
    #[serde(skip)]
    pub replay: Option<Arc<[RequestSpec]>>,
}

impl Default for Traffic {
    fn default() -> Self {
        Self {
            arrivals: Arrivals::Poisson,
            rate: 1.0,
            start_rate: 0.0,
            burstiness: 3.0,
            concurrency: None,
            requests: None,
            curve: Vec::new(),
            curve_step: 3_600.0,
            input_tokens: Lengths::Fixed(128),
            output_tokens: Lengths::Fixed(64),
            shared_prefix: 0,
            prefixes: 1,
            trace: None,
            speed: 1.0,
            length_scale: 1.0,
            replay: None,
        }
    }
}

impl Traffic {
    pub(crate) fn check(&self) -> Result<()> {
        within("rate", self.rate, 1e-4..=1e5)?;
        within("start_rate", self.start_rate, 0.0..=1e5)?;
        within("burstiness", self.burstiness, 0.1..=20.0)?;
        within("concurrency", self.concurrency.unwrap_or(1) as f64, 1.0..=10_000.0)?;
        within("requests", self.requests.unwrap_or(1) as f64, 1.0..=5e6)?;
        ensure!(self.requests.is_none() || self.concurrency.is_some(), "`requests` needs `concurrency`");
        within("curve_step", self.curve_step, 1.0..=1e8)?;
        self.curve.iter().try_for_each(|&share| within("curve", share, 0.0..=100.0))?;
        ensure!(self.curve.is_empty() || self.curve.iter().any(|&share| share > 0.0), "the `curve` is zero throughout");
        ensure!(self.curve.is_empty() || self.arrivals != Arrivals::Ramp, "a ramp cannot follow a `curve`");
        within("shared_prefix", self.shared_prefix as f64, 0.0..=MAX_TOKENS as f64)?;
        within("prefixes", self.prefixes as f64, 1.0..=1e9)?;
        within("speed", self.speed, 1e-4..=1e4)?;
        within("length_scale", self.length_scale, 1e-4..=100.0)?;
        self.input_tokens.check().and(self.output_tokens.check())
    }

    /// That of its trace, or of its curve.
    pub(crate) fn own_duration(&self) -> Option<f64> {
        let traced = self.replay.as_ref().and_then(|specs| specs.last()).map(|last| last.due / self.speed + 1e-3);
        traced.or((!self.curve.is_empty()).then_some(self.curve.len() as f64 * self.curve_step))
    }

    /// No request has more tokens than this, prompt and output together.
    pub(crate) fn longest_possible(&self) -> usize {
        let tokens = |spec: RequestSpec| {
            let scaled = self.scaled(spec);
            scaled.input_tokens + scaled.output_tokens
        };
        match &self.replay {
            Some(replay) => replay.iter().cloned().map(tokens).max().unwrap_or(0),
            None => tokens(RequestSpec {
                input_tokens: self.shared_prefix + self.input_tokens.longest(),
                output_tokens: self.output_tokens.longest(),
                ..RequestSpec::default()
            }),
        }
    }

    /// The same requests, as Poisson arrivals at a steady `rate`. Bursts, and a trace's own gaps, are kept.
    pub fn steady(&self, rate: f64) -> Self {
        let arrivals = if self.arrivals == Arrivals::Ramp { Arrivals::Poisson } else { self.arrivals };
        let traced = self.replay.as_ref().and_then(|specs| Some(specs.len() as f64 / specs.last()?.due.max(1.0)));
        let speed = traced.map_or(self.speed, |own| rate / own);
        Self { arrivals, rate, speed, concurrency: None, requests: None, curve: Vec::new(), ..self.clone() }
    }

    /// Those that are due within `duration`, in order.
    pub fn schedule(&self, seed: u64, duration: f64) -> Box<dyn Iterator<Item = RequestSpec> + Send + '_> {
        let Some(replay) = &self.replay else {
            let (mut random, mut due) = (Rng::with_seed(seed), 0.0);
            let burstiness = if self.arrivals == Arrivals::Bursty { self.burstiness } else { 1.0 };
            return Box::new(std::iter::from_fn(move || {
                due = self.later(due, random::gap(&mut random, burstiness), duration)?;
                Some(RequestSpec { due, ..self.draw(&mut random) })
            }));
        };
        let specs = replay.iter().map(|spec| self.scaled(RequestSpec { due: spec.due / self.speed, ..spec.clone() }));
        Box::new(specs.take_while(move |spec| spec.due < duration))
    }

    /// Requests of its sizes, without end.
    pub fn sizes(&self, seed: u64) -> impl Iterator<Item = RequestSpec> + Send + '_ {
        let (mut random, mut traced) =
            (Rng::with_seed(seed), self.replay.iter().flat_map(|specs| specs.iter()).cycle());
        std::iter::repeat_with(move || {
            traced.next().map_or_else(|| self.draw(&mut random), |spec| self.scaled(spec.clone()))
        })
    }

    /// The requests a second that are expected in each of a row of periods, and the length of a period.
    pub fn rates(&self, duration: f64) -> (Vec<f64>, f64) {
        let period = if self.curve.is_empty() { 60.0_f64 } else { self.curve_step }.min(duration);
        let mut rates = vec![0.0; (duration / period).ceil() as usize];
        if self.replay.is_some() {
            for spec in self.schedule(0, duration) {
                rates[(spec.due / period) as usize] += 1.0 / period;
            }
        } else {
            for (index, rate) in rates.iter_mut().enumerate() {
                *rate = self.rate_in(index as f64, period, duration);
            }
        }
        (rates, period)
    }

    fn rate_in(&self, index: f64, period: f64, duration: f64) -> f64 {
        match self.arrivals {
            Arrivals::Ramp => {
                self.start_rate + (self.rate - self.start_rate) * ((index + 0.5) * period / duration).min(1.0)
            }
            _ => self.rate * self.curve.get(index as usize % self.curve.len().max(1)).unwrap_or(&1.0),
        }
    }

    /// When `requests` more are expected to have come. `None` if that is past the end.
    fn later(&self, mut time: f64, mut requests: f64, duration: f64) -> Option<f64> {
        let period = if self.curve.is_empty() { duration / 1e3 } else { self.curve_step };
        let mut index = (time / period).floor();
        while time < duration {
            let (rate, end) = (self.rate_in(index, period, duration), (index + 1.0) * period);
            if requests < rate * (end - time) {
                return Some(time + requests / rate).filter(|&due| due < duration);
            }
            (requests, time, index) = (requests - rate * (end - time), end, index + 1.0);
        }
        None
    }

    fn draw(&self, random: &mut Rng) -> RequestSpec {
        let (input_tokens, output_tokens) =
            (self.shared_prefix + self.input_tokens.draw(random), self.output_tokens.draw(random));
        let prefix = (self.shared_prefix > 0)
            .then(|| Prefix { blocks: [random.u64(..self.prefixes)].into(), block_tokens: self.shared_prefix });
        self.scaled(RequestSpec { due: 0.0, input_tokens, output_tokens, prefix, model: None })
    }

    fn scaled(&self, spec: RequestSpec) -> RequestSpec {
        let scale = |tokens: usize| ((tokens as f64 * self.length_scale + 0.5) as usize).clamp(1, MAX_TOKENS);
        let prefix = spec.prefix.map(|prefix| Prefix { block_tokens: scale(prefix.block_tokens), ..prefix });
        RequestSpec {
            due: spec.due,
            input_tokens: scale(spec.input_tokens),
            output_tokens: scale(spec.output_tokens),
            prefix,
            model: spec.model,
        }
    }
}
