//! Real engines that take turns on one simulated device. Only its clock and its models' arithmetic are made up.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aloft_engine::{Engine, Turns};
use aloft_testkit::sequence;
use aloft_types::draw::{Draw, Drawn};
use aloft_types::model::{Chunk, Model, ModelError, Pass, Pipeline, Work};
use aloft_types::protocol::{Ending, Report, Sequence, SequenceId, Update};
use aloft_types::{BatchLimits, Named, Priority, TokenId};

const LAYERS: u32 = 12;

pub const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    /// About SmolLM2-135M on two cores.
    CpuDecoder,
    /// About MiniLM on two cores.
    CpuEncoder,
    /// The first 200 tokens of a step are free. Steps overlap, and cannot be abandoned once they are launched.
    GpuDecoder,
}

impl Kind {
    fn step_time(self, tokens: usize) -> Duration {
        let each = |micros: u64| Duration::from_micros(micros * tokens as u64);
        match self {
            Self::CpuDecoder => millis(5) + each(1_300),
            Self::CpuEncoder => millis(1) + each(150),
            Self::GpuDecoder => millis(6).max(each(30)),
        }
    }
}

#[derive(Clone, Default)]
struct Clock(Arc<Mutex<Duration>>);

impl Clock {
    fn now(&self) -> Duration {
        *self.0.lock().unwrap()
    }

    fn advance_to(&self, time: Duration) {
        let mut now = self.0.lock().unwrap();
        *now = time.max(*now);
    }
}

struct Simulated {
    kind: Kind,
    clock: Clock,
    /// When each step that has been launched will end.
    launched: VecDeque<Duration>,
    sampled_rows: usize,
    layers_done: u32,
}

impl Simulated {
    fn time_of(&self, chunks: &[Chunk<'_>]) -> Duration {
        self.kind.step_time(chunks.iter().map(|chunk| chunk.tokens.len()).sum())
    }
}

impl Model for Simulated {
    fn forward(
        &mut self,
        chunks: &[Chunk<'_>],
        emit: &mut dyn FnMut(&[f32]),
        interrupt: &mut dyn FnMut() -> bool,
    ) -> Result<Pass, ModelError> {
        self.layers_done = 0;
        self.resume(chunks, emit, interrupt)
    }

    fn resume(
        &mut self,
        chunks: &[Chunk<'_>],
        emit: &mut dyn FnMut(&[f32]),
        interrupt: &mut dyn FnMut() -> bool,
    ) -> Result<Pass, ModelError> {
        let layer = self.time_of(chunks) / LAYERS;
        while self.layers_done < LAYERS {
            if interrupt() {
                return Ok(Pass::Suspended);
            }
            self.layers_done += 1;
            self.clock.advance_to(self.clock.now() + layer);
        }
        chunks.iter().flat_map(Chunk::logit_positions).for_each(|_| emit(&[0.0, 1.0]));
        Ok(Pass::Complete)
    }

    fn pipeline(&mut self) -> Option<&mut dyn Pipeline> {
        (self.kind == Kind::GpuDecoder).then_some(self)
    }

    fn resize_cache(&mut self, _: usize) -> Result<(), ModelError> {
        Ok(())
    }

    fn work(&self) -> Work {
        Work { per_token: 1, per_attended_position: 0, per_logit_row: 0 }
    }

    fn is_encoder(&self) -> bool {
        self.kind == Kind::CpuEncoder
    }
}

impl Pipeline for Simulated {
    fn launch(&mut self, chunks: &[Chunk<'_>], _: &mut dyn FnMut() -> bool) -> Result<Pass, ModelError> {
        let begins = self.launched.back().copied().unwrap_or(self.clock.now());
        self.launched.push_back(begins + self.time_of(chunks));
        Ok(Pass::Complete)
    }

    fn sample(&mut self, draws: &[Draw]) -> Result<(), ModelError> {
        self.sampled_rows = draws.len();
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<Option<Drawn>>, ModelError> {
        self.clock.advance_to(self.launched.pop_front().unwrap());
        Ok(vec![Some(Drawn { token: 1, score: None }); self.sampled_rows])
    }
}

/// What became of one request.
#[derive(Debug, Clone, Default)]
pub struct Record {
    pub arrived: Duration,
    pub first_output: Option<Duration>,
    pub outputs: usize,
    pub billed: Duration,
    pub billed_prefill_tokens: usize,
    pub ended: Option<(Duration, Ending)>,
}

impl Record {
    pub fn latency(&self) -> Duration {
        self.ended.as_ref().expect("it has ended").0 - self.arrived
    }

    pub fn tpot(&self) -> Duration {
        (self.arrived + self.latency() - self.first_output.unwrap()) / (self.outputs as u32 - 1)
    }
}

enum Event {
    Start(usize, Box<Sequence>),
    Cancel(SequenceId),
}

pub struct World {
    clock: Clock,
    pub engines: Vec<Engine>,
    turns: Turns,
    /// By time, and then in the order of their making.
    events: BTreeMap<(Duration, usize), Event>,
    events_made: usize,
    pub records: Vec<Record>,
}

/// Each priority is a workload of its own.
pub fn request(priority: Priority, prompt_tokens: usize, max_tokens: usize) -> Sequence {
    Sequence { priority, workload: priority.name().into(), ..sequence(0, &vec![0; prompt_tokens], max_tokens) }
}

impl World {
    pub fn new(kinds: &[Kind], limits: BatchLimits, kv_pages: usize) -> Self {
        let (clock, epoch) = (Clock::default(), Instant::now());
        let engine = |&kind: &Kind| {
            let model =
                Simulated { kind, clock: clock.clone(), launched: VecDeque::new(), sampled_rows: 0, layers_done: 0 };
            let clock = clock.clone();
            let mut engine = Engine::new(Box::new(model), limits, kv_pages).with_clock(move || epoch + clock.now());
            engine.expect_steps_of(kind.step_time(1));
            engine
        };
        let engines = kinds.iter().map(engine).collect();
        Self { clock, engines, turns: Turns::default(), events: BTreeMap::new(), events_made: 0, records: Vec::new() }
    }

    pub fn now(&self) -> Duration {
        self.clock.now()
    }

    /// Returns the index of its record. No two prompts share a prefix.
    pub fn send(&mut self, time: Duration, model: usize, request: Sequence) -> usize {
        let index = self.records.len();
        let prompt = vec![index as TokenId; request.prompt.len()].into();
        self.records.push(Record { arrived: time, ..Record::default() });
        self.schedule(
            time,
            Event::Start(model, Box::new(Sequence { id: SequenceId(index as u64), prompt, ..request })),
        );
        index
    }

    pub fn cancel(&mut self, time: Duration, index: usize) {
        self.schedule(time, Event::Cancel(SequenceId(index as u64)));
    }

    pub fn have_ended(&self, indexes: &[usize]) -> bool {
        indexes.iter().all(|&index| self.records[index].ended.is_some())
    }

    pub fn finish(&mut self, indexes: &[usize]) {
        while !self.have_ended(indexes) {
            assert!(self.advance(), "a request is stuck, with the device idle");
        }
    }

    /// Does what a worker does next: takes an input, or else steps, or else waits. False if it would wait for ever.
    pub fn advance(&mut self) -> bool {
        let Self { clock, engines, turns, events, .. } = self;
        let mut report = Report::new();
        if let Some(due) = events.first_entry().filter(|next| next.key().0 <= clock.now()) {
            match due.remove() {
                Event::Start(model, sequence) => engines[model].start(*sequence, None, &mut report),
                Event::Cancel(id) => engines.iter_mut().for_each(|each| each.end(id, Ending::Cancelled, &mut report)),
            }
        } else if engines.iter().any(Engine::is_ready) {
            let mut outranked = |priority| {
                let mut arrived = events.range(..=(clock.now(), usize::MAX));
                arrived.any(|(_, event)| matches!(event, Event::Start(_, sequence) if sequence.priority < priority))
            };
            turns.take(&mut Vec::from_iter(engines), &mut |more| report.extend(more), &mut outranked);
        } else if let Some((&(time, _), _)) = events.first_key_value() {
            clock.advance_to(time);
        } else {
            return false;
        }
        self.note(report);
        true
    }

    fn schedule(&mut self, time: Duration, event: Event) {
        self.events_made += 1;
        self.events.insert((time, self.events_made), event);
    }

    fn note(&mut self, report: Report) {
        let now = self.now();
        for (id, update) in report {
            let record = &mut self.records[id.0 as usize];
            assert!(record.ended.is_none(), "{update:?} came after the end");
            match update {
                Update::Token { .. } | Update::Vector(_) => {
                    record.first_output.get_or_insert(now);
                    record.outputs += 1;
                }
                Update::Used(time) => {
                    record.billed += time.total();
                    record.billed_prefill_tokens += time.prefill_tokens;
                }
                Update::Ended(ending) => record.ended = Some((now, ending)),
                _ => {}
            }
        }
    }
}
