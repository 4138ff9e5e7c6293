//! What follows a step: its bill, what is learnt from it, and its sequences' next tokens.

use std::time::{Duration, Instant};

use aloft_scheduler::{DEFAULT_SLOWDOWN, Planned, StepTime};
use aloft_types::model::{ModelError, Pass};
use aloft_types::protocol::{Ending, Report, SequenceId, Update};
use aloft_types::{Activity, Limit, Priority};

use super::Engine;
use crate::generation::{Generation, Outcome};
use crate::output::OutputProcessor;
use crate::step::Step;

impl Engine {
    /// Bills the step, and applies what came of it.
    pub(super) fn complete(
        &mut self,
        mut step: Step,
        pass: Result<Pass, ModelError>,
        ended: Instant,
        send: &mut impl FnMut(Report),
    ) -> StepTime {
        let pass = match pass {
            Ok(Pass::Complete) if !step.output.rows.is_empty() => Err("the model gave too few rows of logits".into()),
            pass => pass,
        };
        let time = (ended - step.started).saturating_sub(step.output.mask_wait.idle_time());
        let is_abandoned = matches!(pass, Ok(Pass::Interrupted));
        let background = if matches!(pass, Ok(Pass::Complete)) { self.observe(&step, time) } else { None };
        let slowdown = self.background_slowdown(&step.plan);
        if is_abandoned {
            self.activity.preemptions += step.preemptions;
        } else {
            step.plan.iter().for_each(|planned| self.last_run[planned.priority as usize] = Some(step.started));
            self.bill(&mut step, time);
        }
        self.pause_missed(&mut step.output);
        let OutputProcessor { mut report, outcomes, .. } = step.output;
        self.apply(&step.plan, pass, outcomes, &mut report);
        send(report);
        StepTime { priority: step.priority, time, background, slowdown, is_abandoned, resumptions: step.resumptions }
    }

    /// Learns from a whole step. For a live step with background tokens, it returns the time that they added.
    fn observe(&mut self, step: &Step, time: Duration) -> Option<Duration> {
        if let Some((speculator, drafting)) = self.speculator.as_mut().zip(step.drafting) {
            speculator.observe_step(&step.plan, time.saturating_sub(drafting));
        }
        // To the sizer, a draft would look like prefill.
        if step.has_drafts() { None } else { self.sizer.observe(&step.plan, time) }
    }

    /// Nobody pays for repeated work, or for the row of a sequence that had already ended. Both count as idle time.
    fn bill(&mut self, step: &mut Step, time: Duration) {
        let mut activity = self.describe(&step.plan, time, step.preemptions);
        for (planned, share) in step.plan.iter().zip(step.work.shares(time)) {
            let positions = planned.positions.start + planned.repeated..planned.positions.end;
            let Some(generation) = self.generations.get(&planned.id).filter(|_| !positions.is_empty()) else {
                continue;
            };
            let used = generation.spent(&positions, share);
            activity.prefill += used.input;
            activity.decode += used.output;
            step.output.report.push((planned.id, Update::Used(used)));
        }
        self.activity += activity;
    }

    /// The least that any live sequence in the plan allows.
    fn background_slowdown(&self, plan: &[Planned]) -> f64 {
        let live = plan.iter().filter(|planned| planned.priority != Priority::Background);
        let allowed = live.filter_map(|planned| self.generations.get(&planned.id)).map(Generation::background_slowdown);
        allowed.map(|factor| factor.map_or(DEFAULT_SLOWDOWN, f64::from)).reduce(f64::min).unwrap_or(DEFAULT_SLOWDOWN)
    }

    fn describe(&self, plan: &[Planned], time: Duration, preemptions: u64) -> Activity {
        let usual_limit = if time / 2 < self.sizer.quickest() { Limit::Bandwidth } else { Limit::Compute };
        let mut activity = Activity { steps: 1, sequences: plan.len() as u64, preemptions, ..Activity::default() };
        activity.limited[self.load().shortage.unwrap_or(usual_limit) as usize] = time;
        activity
    }

    /// A sequence whose masks are quick joins the next step at once, and its mask is computed during that step.
    fn go_on(&mut self, id: SequenceId) {
        let may_draft = self.may_draft();
        let Some(generation) = self.generations.get_mut(&id) else { return };
        match generation.new_tokens() {
            &[token] if !generation.has_draft() => self.scheduler.push(id, token),
            tokens => self.scheduler.verify(id, tokens),
        }
        let mut guesser = None;
        if let Some(speculator) = self.speculator.as_mut().filter(|_| may_draft && generation.sequence().may_speculate)
        {
            speculator.observe_tokens(generation);
            guesser = generation.masks().and_then(|_| speculator.guesser(generation));
        }
        generation.go_on(guesser);
        if generation.has_slow_masks(self.sizer.expected_step()) {
            self.await_mask(id);
        } else {
            self.scheduler.set_paused(id, false);
        }
    }

    fn apply(
        &mut self,
        plan: &[Planned],
        pass: Result<Pass, ModelError>,
        outcomes: Vec<(SequenceId, Outcome)>,
        report: &mut Report,
    ) {
        match pass {
            Ok(Pass::Complete) => {
                for (id, outcome) in outcomes {
                    match outcome {
                        Outcome::Continue => self.go_on(id),
                        Outcome::End(ending) => self.end(id, ending, report),
                    }
                }
            }
            Ok(Pass::Interrupted | Pass::Suspended) => {
                self.scheduler.undo(plan);
                self.generations.values_mut().for_each(|generation| generation.set_draft(&[], Vec::new()));
            }
            Err(error) if self.model.is_lost() => {
                tracing::error!(%error, "the device is lost");
                self.is_lost = true;
            }
            Err(error) => {
                tracing::error!(%error, sequences = plan.len(), "a step failed");
                for planned in plan {
                    self.end(planned.id, Ending::ReplicaFault(error.to_string()), report);
                }
                self.scheduler.forget_pages();
            }
        }
    }
    /// Sequences whose masks came too late for this step sit out the next ones too, until their masks are ready.
    pub(super) fn pause_missed(&mut self, output: &mut OutputProcessor) {
        for id in output.missed.drain(..) {
            self.scheduler.repeat_last_position(id);
            self.await_mask(id);
        }
    }
}
