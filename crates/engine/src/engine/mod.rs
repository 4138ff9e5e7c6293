//! One model's step: schedule, execute, apply.

mod outcome;
mod overlap;

use std::time::{Duration, Instant};

use aloft_grammar::Masks;
use aloft_scheduler::{Arrival, Budget, Demand, Load, Planned, Scheduler, StepSizer, StepTime, Turn};
use aloft_types::model::{LoadedAdapter, Model, ModelError, Pass, Rows, Speed, Work};
use aloft_types::protocol::{Ending, Report, Sequence, SequenceId, Update};
use aloft_types::{Activity, BatchLimits, FinishReason, Named, Priority};

use crate::generation::{Generation, Outcome};
use crate::output::{Generations, OutputProcessor};
use crate::shares::StepWork;
use crate::speculation::{self, DraftModel, Speculator};
use crate::step::Step;

/// One model, with its scheduler and the sequences that it is generating.
pub struct Engine {
    model: Box<dyn Model>,
    work: Work,
    scheduler: Scheduler,
    sizer: StepSizer,
    generations: Generations,
    /// Once it knows its speed.
    speculator: Option<Speculator>,
    /// The next step, which the device has begun. Only a [`Pipeline`] has one.
    launched: Option<Step>,
    /// It waits while another model has the device. The scheduler counts it as computed, so no other may be planned.
    suspended: Option<Suspended>,
    may_overlap: bool,
    /// By priority, when it last had tokens in a step.
    last_run: [Option<Instant>; 3],
    clock: Box<dyn Fn() -> Instant + Send>,
    activity: Activity,
    is_lost: bool,
}

struct Suspended {
    step: Step,
    /// The one that it was planned for.
    turn: Turn,
    time: Duration,
}

pub fn scheduler_for(model: &dyn Model, limits: BatchLimits, kv_pages: usize) -> Scheduler {
    let scheduler = Scheduler::new(limits, model.kv_layout(), kv_pages);
    if model.is_encoder() { scheduler.indivisible() } else { scheduler }
}

impl Engine {
    pub fn new(model: Box<dyn Model>, limits: BatchLimits, kv_pages: usize) -> Self {
        let scheduler = scheduler_for(&*model, limits, kv_pages);
        Self {
            work: model.work(),
            model,
            scheduler,
            sizer: StepSizer::default(),
            generations: Generations::default(),
            speculator: None,
            launched: None,
            suspended: None,
            may_overlap: true,
            last_run: [None; 3],
            clock: Box::new(Instant::now),
            activity: Activity::default(),
            is_lost: false,
        }
    }

    /// For a simulation, in which steps take no real time.
    #[must_use]
    pub fn with_clock(self, clock: impl Fn() -> Instant + Send + 'static) -> Self {
        Self { clock: Box::new(clock), ..self }
    }

    /// `time` is what a step of one token was measured to take.
    pub fn expect_steps_of(&mut self, time: Duration) {
        self.sizer.expect_steps_of(time);
    }

    /// From now on, it spends spare time on drafts for the sequences that allow that. `speed` is its model's.
    pub fn speculate(&mut self, speed: Speed, draft_model: Option<DraftModel>) {
        let speculator = self.speculator.insert(Speculator::new(speed, self.model.vocabulary()));
        speculator.model = draft_model;
    }

    /// The statistics of the steps since the last call.
    pub fn take_activity(&mut self) -> Activity {
        std::mem::take(&mut self.activity)
    }

    /// After a step has found its device lost, it must not step again. Its sequences are left for another worker.
    pub fn is_lost(&self) -> bool {
        self.is_lost
    }

    pub fn into_model(self) -> Box<dyn Model> {
        self.model
    }

    /// Ends the sequences that could outgrow the new KV cache.
    pub fn resize(&mut self, limits: BatchLimits, kv_pages: usize, report: &mut Report) -> Result<(), ModelError> {
        self.abandon();
        self.model.resize_cache(kv_pages)?;
        self.scheduler.resize(limits, kv_pages);
        if let Some(draft_model) = self.speculator.as_mut().and_then(|speculator| speculator.model.as_mut()) {
            draft_model.resize(limits, kv_pages)?;
        }
        let room = self.scheduler.longest_sequence();
        let too_long = self.generations.iter().filter(|(_, generation)| generation.most_tokens() > room);
        for id in too_long.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.end(id, Ending::NoRoom, report);
        }
        Ok(())
    }

    /// Whether a step may launch the next before it ends. It must not when the device is to go to another model.
    pub fn allow_overlap(&mut self, may_overlap: bool) {
        self.may_overlap = may_overlap;
    }

    /// Whether the device is at work on a step, which the next call to [`Self::step`] will finish.
    pub fn has_launched(&self) -> bool {
        self.launched.is_some()
    }

    /// The highest priority that has work. `None` when idle.
    pub fn urgency(&self) -> Option<Priority> {
        self.scheduler.urgency().into_iter().chain(self.launched.as_ref().map(|step| step.priority)).min()
    }

    /// Whether a step may have something to compute. Sequences that wait for their masks do not count.
    pub fn is_ready(&self) -> bool {
        Priority::ALL.iter().any(|&priority| self.is_ready_for(priority))
    }

    fn is_ready_for(&self, priority: Priority) -> bool {
        if let Some(Suspended { turn, .. }) = self.suspended.as_ref().filter(|own| own.turn.priority <= priority) {
            return turn.priority == priority;
        }
        self.scheduler.is_ready(priority) || self.launched.as_ref().is_some_and(|step| step.priority == priority)
    }

    pub(crate) fn demand(&self) -> Demand {
        Demand {
            is_ready: std::array::from_fn(|index| self.is_ready_for(Priority::ALL[index])),
            last_run: self.last_run,
            decoding: self.scheduler.decoding_sequences().map(|(_, priority)| priority).min(),
            least_turn: self.sizer.least_turn(),
        }
    }

    pub fn load(&self) -> Load {
        self.scheduler.load()
    }

    /// A sequence with a grammar comes with its `masks`, the first of which should be ready.
    pub fn start(&mut self, sequence: Sequence, masks: Option<Masks>, report: &mut Report) {
        self.start_with(None, sequence, masks, report);
    }

    /// Likewise, with the weights of the adapter that the sequence names.
    pub fn start_with(
        &mut self,
        adapter: Option<LoadedAdapter>,
        sequence: Sequence,
        masks: Option<Masks>,
        report: &mut Report,
    ) {
        let id = sequence.id;
        let ending = if sequence.prompt.is_empty() {
            Ending::BadSequence("its prompt is empty".into())
        } else if sequence.prompt.len() + sequence.max_tokens > self.scheduler.longest_sequence() {
            Ending::NoRoom
        } else if sequence.generated.len() >= sequence.max_tokens && !sequence.score_prompt && !self.model.is_encoder()
        {
            Ending::Finished(FinishReason::Length)
        } else {
            let tokens = [&sequence.prompt[..], &sequence.generated].concat();
            let logits_from = if sequence.score_prompt { 0 } else { tokens.len() - 1 };
            let (workload, cache_scope, priority) =
                (sequence.workload.clone(), sequence.cache_scope(), sequence.priority);
            self.scheduler.add(Arrival { id, workload, cache_scope, priority, tokens, logits_from, adapter });
            self.generations.insert(id, Generation::new(sequence, masks));
            return;
        };
        report.push((id, Update::Ended(ending)));
    }

    /// Pauses a sequence until its mask is ready. Call it again when the sequence's [`Masks`] say that it is.
    pub fn await_mask(&mut self, id: SequenceId) {
        if let Some(generation) = self.generations.get(&id) {
            self.scheduler.set_paused(id, generation.wake_when_mask_is_ready());
        }
    }

    /// Does nothing to a sequence that has already ended.
    pub fn end(&mut self, id: SequenceId, ending: Ending, report: &mut Report) {
        if self.suspended.as_ref().is_some_and(|suspended| suspended.step.has(id)) {
            self.abandon();
        }
        if let Some(step) = self.launched.as_mut().filter(|step| step.has(id)) {
            // It is billed for the step that is under way, so it ends with that.
            self.scheduler.remove(id);
            step.output.outcomes.push((id, Outcome::End(ending)));
        } else if let Some(generation) = self.generations.remove(&id) {
            self.speculator.iter_mut().for_each(|speculator| speculator.finish(&generation));
            self.scheduler.remove(id);
            report.push((id, Update::Ended(ending)));
        }
    }

    pub fn end_all(&mut self, ending: &Ending, report: &mut Report) {
        self.launched = None;
        let ids: Vec<SequenceId> = self.generations.keys().copied().collect();
        for id in ids {
            self.end(id, ending.clone(), report);
        }
    }

    /// A step of an engine that has its device to itself. It stops as soon as `outranked` says that work has come
    /// which outranks its highest priority.
    pub fn step(&mut self, send: &mut impl FnMut(Report), outranked: &mut impl FnMut(Priority) -> bool) {
        if let Some(&priority) = Priority::ALL.iter().find(|&&priority| self.is_ready_for(priority)) {
            let turn = Turn::unshared(priority);
            self.make_way_for(&turn);
            self.take_turn(&turn, send, &mut || outranked(priority));
        }
    }

    /// Abandons a suspended step that is not to go on in this turn, and returns its own turn and the time that is lost.
    pub(crate) fn make_way_for(&mut self, turn: &Turn) -> Option<(Turn, StepTime)> {
        let own = &self.suspended.as_ref()?.turn;
        // A step that was sized with nothing above it would be too long for a turn that is paid for with credit.
        if turn.priority == own.priority && turn.highest >= own.highest { None } else { self.abandon() }
    }

    fn abandon(&mut self) -> Option<(Turn, StepTime)> {
        let Suspended { step, turn, time } = self.suspended.take()?;
        let ended = step.started + time;
        Some((turn, self.complete(step, Ok(Pass::Interrupted), ended, &mut drop)))
    }

    pub(crate) fn is_suspended(&self) -> bool {
        self.suspended.is_some()
    }

    /// Sends two reports: who has left the queue, and then what came of the step. `None` if no step ended.
    pub(crate) fn take_turn(
        &mut self,
        turn: &Turn,
        send: &mut impl FnMut(Report),
        interrupt: &mut dyn FnMut() -> bool,
    ) -> Option<StepTime> {
        if self.is_lost {
            return None;
        } else if let Some(step) = self.launched.take() {
            return Some(self.finish_launched(step, turn, send));
        }
        let (mut step, turn) = match self.suspended.take() {
            Some(Suspended { step, turn, time }) => {
                (Step { started: (self.clock)() - time, resumptions: step.resumptions + 1, ..step }, turn)
            }
            None => (self.schedule(turn, send).map(|step| self.add_drafts(step))?, *turn),
        };
        match self.execute(&mut step, interrupt) {
            Ok(Pass::Suspended) => {
                self.suspended = Some(Suspended { time: (self.clock)() - step.started, step, turn });
                None
            }
            Ok(Pass::Complete) if self.model.pipeline().is_some() => Some(self.finish_launched(step, &turn, send)),
            pass => Some(self.complete(step, pass, (self.clock)(), send)),
        }
    }

    fn schedule(&mut self, turn: &Turn, send: &mut impl FnMut(Report)) -> Option<Step> {
        let (started, preemptions_before) = ((self.clock)(), self.load().preemptions);
        let budget = self.budget(turn);
        let plan = self.scheduler.plan_within(budget);
        let priority = plan.iter().map(|planned| planned.priority).min()?;
        let start = |planned: &Planned| self.generations.get_mut(&planned.id)?.start(planned.positions.start);
        send(plan.iter().filter_map(start).collect());
        let preemptions = self.load().preemptions - preemptions_before;
        Some(Step {
            plan,
            priority,
            work: StepWork::default(),
            output: OutputProcessor::new(priority),
            started,
            preemptions,
            resumptions: 0,
            drafting: None,
        })
    }

    /// Time is spare only if nothing else could use it: no other model, no queue, no prefill and no lower priority.
    fn has_spare_time(&self, plan: &[Planned]) -> bool {
        let Load { running, waiting, .. } = self.load();
        let is_decode = |planned: &Planned| planned.positions.len() == 1 && planned.priority == plan[0].priority;
        self.may_draft() && waiting == 0 && running == plan.len() && plan.iter().all(is_decode)
    }

    fn may_draft(&self) -> bool {
        self.may_overlap && self.speculator.is_some() && self.generations.len() <= speculation::MOST_SEQUENCES
    }

    fn add_drafts(&mut self, mut step: Step) -> Step {
        let has_spare_time = self.has_spare_time(&step.plan);
        let Some(speculator) = self.speculator.as_mut().filter(|_| has_spare_time) else { return step };
        let drafts = speculator.drafts(&step.plan, &self.generations, &mut step.output.mask_wait);
        for (part, draft) in drafts.into_iter().enumerate() {
            let count = self.scheduler.draft(&mut step.plan, part, draft.guesses.iter().map(|guess| guess.token));
            if let Some(generation) = self.generations.get_mut(&step.plan[part].id) {
                generation.set_draft(&draft.guesses[..count], draft.masks);
            }
        }
        step.drafting = Some(((self.clock)() - step.started).saturating_sub(step.output.mask_wait.idle_time()));
        step
    }

    /// A model that has a pipeline only launches the step.
    fn execute(&mut self, step: &mut Step, interrupt: &mut dyn FnMut() -> bool) -> Result<Pass, ModelError> {
        let chunks = self.scheduler.chunks(&step.plan);
        let output = &mut step.output;
        for (planned, chunk) in step.plan.iter().zip(&chunks).filter(|_| step.resumptions == 0) {
            step.work.add(self.work, planned, chunk);
            output.rows.extend(chunk.logit_positions().map(|position| (planned.id, position)));
        }
        if let Some(pipeline) = self.model.pipeline() {
            return pipeline.launch(&chunks, interrupt);
        }
        let is_encoder = self.model.is_encoder();
        let mut emit = |rows: Rows<'_>| {
            if is_encoder { output.take_vector(rows.values) } else { output.take_logits(&mut self.generations, rows) }
        };
        self.model.run(&chunks, step.resumptions > 0, &mut emit, interrupt)
    }

    fn budget(&mut self, turn: &Turn) -> Budget {
        let tpot = self.scheduler.decoding_sequences().filter_map(|(id, _)| self.generations[&id].per_token()).min();
        self.sizer.budget(turn, self.scheduler.decoding_sequences().count(), tpot)
    }
}
