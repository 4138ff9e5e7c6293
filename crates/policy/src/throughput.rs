//! How much device time traffic takes. The router and the controller must agree on it.

use std::time::Duration;

use aloft_types::Slo;
use aloft_types::model::Speed;

/// How far one step moves the estimate of a replica's speed.
const STEP_WEIGHT: f64 = 0.02;
/// After this many steps of prefill, the estimate no longer rests on the short prompt that was timed at load.
const TRAINING_STEPS: f64 = 20.0;
/// Until then, each of those steps moves it this far.
const TRAINING_WEIGHT: f64 = 0.15;
/// One stalled step must not pass for a slow machine.
const MAX_SURPRISE: f64 = 4.0;

/// An amount of tokens, or a rate of them.
#[derive(Debug, Clone, Copy, Default)]
pub struct Tokens {
    pub prefill: f64,
    pub decode: f64,
}

/// How long a replica's steps take. A step pays once for reading the weights, and then for each token that it adds.
#[derive(Debug, Clone, Copy, Default)]
pub struct StepTime {
    /// A step of one token.
    pub alone_seconds: f64,
    /// What each further token adds.
    pub token_seconds: f64,
    /// The steps that it has learnt from in which further tokens took most of the time.
    prefill_steps: f64,
}

/// What limits the size of a model's batches.
#[derive(Debug, Clone, Copy)]
pub struct Batching {
    pub slo: Slo,
    pub max_sequences: usize,
}

/// The traffic that a model is expected to have.
#[derive(Debug, Clone, Copy, Default)]
pub struct Traffic {
    /// Tokens a second, as they will be when a machine launched now is ready.
    pub rate: Tokens,
    /// The KV cache that a running sequence holds, on average.
    pub sequence_tokens: Option<f64>,
}

/// The whole of a model's traffic, on machines of one kind.
#[derive(Debug, Clone, Copy, Default)]
pub struct RequiredReplicas {
    pub count: f64,
    /// The KV cache is what keeps its batches small.
    pub is_limited_by_memory: bool,
}

impl Tokens {
    /// The time in the largest batches that keep the SLO. Time spent busy would not do: a single stream keeps a
    /// machine busy, and leaves nearly all of it free.
    pub fn device_seconds(self, batching: Batching, speed: Speed) -> f64 {
        self.seconds_in_batches_of(batching.largest_batch(speed), speed)
    }

    pub fn total(self) -> f64 {
        self.prefill + self.decode
    }

    pub fn times(self, factor: f64) -> Self {
        Self { prefill: self.prefill * factor, decode: self.decode * factor }
    }

    pub fn zip(self, other: Self, combine: impl Fn(f64, f64) -> f64) -> Self {
        Self { prefill: combine(self.prefill, other.prefill), decode: combine(self.decode, other.decode) }
    }

    fn seconds_in_batches_of(self, batch: f64, speed: Speed) -> f64 {
        let StepTime { alone_seconds, token_seconds, .. } = StepTime::of(speed);
        self.prefill * token_seconds + self.decode * (alone_seconds + (batch - 1.0) * token_seconds) / batch
    }
}

impl StepTime {
    pub fn of(speed: Speed) -> Self {
        Self {
            alone_seconds: speed.per_output_token.as_secs_f64(),
            token_seconds: speed.per_input_token.as_secs_f64(),
            prefill_steps: 0.0,
        }
    }

    /// The short prompt that is timed at load makes prefill look slow. That is corrected by what the pool's other machines
    /// have come to, which is `usual`, and by the `best` of any pool. That may be other hardware, so it counts only so far.
    pub fn at_load(measured: Speed, usual: Option<Speed>, best: Option<Speed>) -> Self {
        let Self { alone_seconds, token_seconds, .. } = Self::of(measured);
        let as_in = |other: Speed| alone_seconds * other.per_input_token.div_duration_f64(other.per_output_token);
        let guesses = [usual.map(as_in), best.map(|best| as_in(best).max(token_seconds / MAX_SURPRISE))];
        Self {
            alone_seconds,
            token_seconds: guesses.into_iter().flatten().fold(token_seconds, f64::min),
            prefill_steps: 0.0,
        }
    }

    pub fn is_trained(self) -> bool {
        self.prefill_steps >= TRAINING_STEPS
    }

    pub fn speed(self) -> Speed {
        Speed {
            per_input_token: Duration::from_secs_f64(self.token_seconds),
            per_output_token: Duration::from_secs_f64(self.alone_seconds),
        }
    }

    pub fn seconds(self, tokens: usize) -> f64 {
        tokens.checked_sub(1).map_or(0.0, |more| self.alone_seconds + more as f64 * self.token_seconds)
    }

    /// Learns from some `steps` of `tokens` each, which each took `time`. The error is split between the two terms by
    /// their shares of the step.
    pub fn observe(&mut self, steps: u64, tokens: usize, time: Duration) {
        let expected = self.seconds(tokens);
        let surprise = time.as_secs_f64() / expected;
        if surprise.is_finite() {
            let alone_share = self.alone_seconds / expected;
            let is_training = !self.is_trained() && alone_share < 0.5;
            let weight = if is_training { TRAINING_WEIGHT } else { (STEP_WEIGHT * steps as f64).min(0.5) };
            let correction = weight * (surprise.min(MAX_SURPRISE) - 1.0);
            self.alone_seconds *= 1.0 + correction * alone_share;
            self.token_seconds *= 1.0 + correction * (1.0 - alone_share);
            self.prefill_steps += f64::from(u8::from(is_training));
        }
    }
}

impl Batching {
    /// The TPOT to aim for. On hardware that cannot keep the SLO even for one stream, more machines would not help.
    pub fn step_limit_seconds(self, alone_seconds: f64) -> f64 {
        self.slo.per_token.as_secs_f64().max(alone_seconds * 2.0)
    }

    fn largest_batch(self, speed: Speed) -> f64 {
        let StepTime { alone_seconds, token_seconds, .. } = StepTime::of(speed);
        let within_slo = 1.0 + (self.step_limit_seconds(alone_seconds) - alone_seconds) / token_seconds;
        within_slo.min(self.max_sequences as f64)
    }
}

impl Traffic {
    /// On machines that each have this many `instances`, each of this `speed` and with `kv_tokens` of cache.
    pub fn required_replicas(
        self,
        batching: Batching,
        speed: Speed,
        kv_tokens: usize,
        instances: usize,
    ) -> RequiredReplicas {
        // On average, half a sequence's worth of a full cache is too little for the next.
        let in_cache = self.sequence_tokens.map_or(f64::INFINITY, |size| (kv_tokens as f64 / size - 0.5).max(1.0));
        let batch = batching.largest_batch(speed);
        RequiredReplicas {
            count: self.rate.seconds_in_batches_of(batch.min(in_cache), speed) / instances as f64,
            is_limited_by_memory: in_cache < batch,
        }
    }

    /// For the present mix of prefill and decode.
    pub fn seconds_per_token(self, batching: Batching, speed: Speed) -> f64 {
        let mix = if self.rate.decode > 0.0 { self.rate } else { Tokens { prefill: 1.0, decode: 1.0 } };
        mix.device_seconds(batching, speed) / mix.total()
    }
}
