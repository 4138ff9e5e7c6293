//! The device time that a model's tokens have lately been billed, learnt from the requests that it finished.

use aloft_types::model::Speed;
use aloft_types::{DeviceTime, Usage};

use crate::ratio::Ratio;

pub struct SpeedEstimate {
    /// For each token of prefill.
    pub seconds_per_input_token: Ratio,
    pub seconds_per_output_token: Ratio,
    /// The share of their estimated length that answers really have.
    pub fill: Ratio,
    alone: Speed,
}

impl SpeedEstimate {
    pub fn new(alone: Speed) -> Self {
        Self {
            seconds_per_input_token: Ratio::seeded(alone.per_input_token.as_secs_f64()),
            seconds_per_output_token: Ratio::seeded(alone.per_output_token.as_secs_f64()),
            // Until answers have been seen, nobody is refused on the guess that they will be long.
            fill: Ratio::seeded(0.0),
            alone,
        }
    }

    pub fn observe(&mut self, usage: &Usage, time: DeviceTime, estimated_output_tokens: usize) {
        self.seconds_per_input_token.observe(time.input.as_secs_f64(), time.prefill_tokens);
        // The first token of an answer comes out of its prompt's step.
        self.seconds_per_output_token.observe(time.output.as_secs_f64(), usage.completion_tokens.saturating_sub(1));
        self.fill.observe(usage.completion_tokens as f64, estimated_output_tokens);
    }

    /// A long queue is prefilled in full steps, whatever short prompts have lately cost.
    pub fn seconds_per_queued_input_token(&self) -> f64 {
        self.seconds_per_input_token.get().min(self.alone.per_input_token.as_secs_f64())
    }

    /// In a full batch a token is cheaper than it may lately have been, though never than a prompt's.
    pub fn seconds_per_batched_token(&self, batch: usize) -> f64 {
        let best = (self.alone.per_output_token / batch as u32).max(self.alone.per_input_token);
        self.seconds_per_output_token.get().min(best.as_secs_f64())
    }
}
