//! Steps on a device that works while the host goes on.

use aloft_scheduler::{StepTime, Turn};
use aloft_types::model::{ModelError, Pass, Pipeline};
use aloft_types::protocol::Report;

use super::Engine;
use crate::step::Step;

/// A step that is planned early cannot take in what arrives meanwhile. Beside a longer step than this, the host's time
/// is too little to be worth that wait.
const MOST_OVERLAPPED_TOKENS: usize = 1_024;

impl Engine {
    /// The next step is planned and launched before this one is waited for. Its draws are not, since grammars and
    /// penalties need this step's tokens: they are worked out while the device is at its layers.
    pub(super) fn finish_launched(&mut self, mut step: Step, turn: &Turn, send: &mut impl FnMut(Report)) -> StepTime {
        // The logits come last in a step, and must be queued before the device runs out of layers.
        let layers = self.sizer.expected_step() * 3 / 4;
        step.output.mask_wait.free = layers.saturating_sub((self.clock)() - step.started);
        let draws = step.output.draws(&mut self.generations);
        self.pause_missed(&mut step.output);
        let sampled = self.pipeline().and_then(|pipeline| pipeline.sample(&draws));
        let next = if sampled.is_ok() { self.launch_after(&step, turn, send) } else { None };
        let drawn = sampled.and_then(|()| self.pipeline()?.collect());
        let ended = (self.clock)();
        let problem = drawn.as_ref().err().map(ToString::to_string);
        let pass = drawn.map(|rows| {
            for drawn in rows {
                step.output.take_drawn(&mut self.generations, drawn);
            }
            Pass::Complete
        });
        let step_time = self.complete(step, pass, ended, send);

        if let Some((next, launch)) = next.filter(|_| !self.is_lost) {
            let next = Step { started: ended, ..next };
            // A step that starts from a failed one has failed too.
            match problem.map_or(launch, |problem| Err(problem.into())) {
                Ok(_) => self.launched = Some(next),
                failure => _ = self.complete(next, failure, (self.clock)(), send),
            }
        }
        step_time
    }

    /// A sequence that goes on to draw an end token will have had a row in vain.
    fn launch_after(
        &mut self,
        step: &Step,
        turn: &Turn,
        send: &mut impl FnMut(Report),
    ) -> Option<(Step, Result<Pass, ModelError>)> {
        let tokens: usize = step.plan.iter().map(|planned| planned.positions.len()).sum();
        if !self.may_overlap || tokens > MOST_OVERLAPPED_TOKENS || self.model.pipeline()?.launch_waits() {
            return None;
        }
        // Drafts follow from this step's tokens, and the next step's positions from this step's drafts.
        let speculator = self.speculator.as_ref().filter(|_| self.has_spare_time(&step.plan));
        if step.has_drafts() || speculator.is_some_and(|own| own.beats_pipelining(&step.plan, &self.generations)) {
            return None;
        }
        for (row, &(id, position)) in step.output.rows.iter().enumerate() {
            match self.generations.get(&id).filter(|generation| generation.is_last(position)) {
                Some(generation) if generation.has_missed_mask() => {}
                Some(generation) if generation.may_go_on() => {
                    self.scheduler.push_pending(id, row);
                    if generation.has_slow_masks(self.sizer.expected_step()) {
                        self.scheduler.set_paused(id, true);
                    }
                }
                Some(_) => self.scheduler.remove(id),
                None => {}
            }
        }
        let mut next = self.schedule(turn, send)?;
        let launch = self.execute(&mut next, &mut || false);
        Some((next, launch))
    }

    fn pipeline(&mut self) -> Result<&mut dyn Pipeline, ModelError> {
        Ok(self.model.pipeline().ok_or("the model no longer has a pipeline")?)
    }
}
