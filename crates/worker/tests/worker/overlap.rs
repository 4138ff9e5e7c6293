//! An engine that plans each step while the one before runs.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aloft_engine::Engine;
use aloft_testkit::scripted::{Controls, Fault, Scripted};
use aloft_testkit::{eventually, sequence};
use aloft_types::draw::{Draw, Drawn};
use aloft_types::model::{Chunk, Model, ModelError, PENDING, Pass, Pipeline, Work};
use aloft_types::protocol::{Command, Ending, Files, Message, Replica, Report, Sequence, SequenceId, Update};
use aloft_types::{BatchLimits, KvPrecision, Precision, Priority, Sampling, Source, TokenId};
use aloft_worker::{Loader, Worker};
use parking_lot::Mutex;

/// The model that has the device, from a launch until its last step is collected.
type Device = Arc<Mutex<Option<(usize, usize)>>>;

/// A scripted model behind the interface of a GPU. Like one, it reports a fault only when the host waits.
pub struct Pipelined {
    model: Scripted,
    number: usize,
    device: Device,
    logits: Option<Result<Vec<Vec<f32>>, ModelError>>,
    drawn: Option<Result<Vec<Option<Drawn>>, ModelError>>,
}

impl Pipelined {
    pub fn alone() -> Self {
        Self::new(0, &Device::default())
    }

    fn new(number: usize, device: &Device) -> Self {
        Self { model: Scripted::babbling(), number, device: Arc::clone(device), logits: None, drawn: None }
    }
}

impl Model for Pipelined {
    fn forward(
        &mut self,
        chunks: &[Chunk<'_>],
        emit: &mut dyn FnMut(&[f32]),
        interrupt: &mut dyn FnMut() -> bool,
    ) -> Result<Pass, ModelError> {
        assert_eq!(*self.device.lock(), None, "a model was timed beside another's step");
        self.model.forward(chunks, emit, interrupt)
    }

    fn pipeline(&mut self) -> Option<&mut dyn Pipeline> {
        Some(self)
    }

    fn resize_cache(&mut self, kv_pages: usize) -> Result<(), ModelError> {
        self.model.resize_cache(kv_pages)
    }

    fn work(&self) -> Work {
        self.model.work()
    }

    fn is_lost(&self) -> bool {
        self.model.is_lost()
    }
}

impl Pipeline for Pipelined {
    fn launch(&mut self, chunks: &[Chunk<'_>], interrupt: &mut dyn FnMut() -> bool) -> Result<Pass, ModelError> {
        if interrupt() {
            return Ok(Pass::Interrupted);
        }
        let mut device = self.device.lock();
        let (owner, steps) = device.get_or_insert((self.number, 0));
        assert!(*owner == self.number && *steps < 2, "a step was launched beside another model's, or too early");
        *steps += 1;
        drop(device);

        if let Some(Err(_)) = self.drawn {
            self.logits = Some(Err("the step before has failed".into()));
            return Ok(Pass::Complete);
        }
        let fill = |&token: &TokenId| match &self.drawn {
            Some(Ok(drawn)) if token & PENDING != 0 => {
                drawn[(token - PENDING) as usize].as_ref().map_or(1, |drawn| drawn.token)
            }
            _ => token,
        };
        let tokens: Vec<Vec<_>> = chunks.iter().map(|chunk| chunk.tokens.iter().map(fill).collect()).collect();
        let chunks: Vec<_> = chunks.iter().zip(&tokens).map(|(chunk, tokens)| Chunk { tokens, ..*chunk }).collect();
        let mut rows = Vec::new();
        self.logits =
            Some(self.model.forward(&chunks, &mut |row| rows.push(row.to_vec()), &mut || false).map(|_| rows));
        Ok(Pass::Complete)
    }

    fn sample(&mut self, draws: &[Draw]) -> Result<(), ModelError> {
        let draw_all =
            |rows: Vec<Vec<f32>>| draws.iter().zip(rows).map(|(draw, row)| aloft_sampler::draw(draw, &row)).collect();
        assert!(self.drawn.replace(self.logits.take().unwrap().map(draw_all)).is_none());
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<Option<Drawn>>, ModelError> {
        let drawn = self.drawn.take().unwrap();
        let mut device = self.device.lock();
        // The step after a failed one is never collected.
        *device = device.filter(|&(_, steps)| steps > 1 && drawn.is_ok()).map(|(owner, steps)| (owner, steps - 1));
        drawn
    }
}

fn engine(limits: BatchLimits, kv_pages: usize) -> (Engine, Controls) {
    let model = Pipelined::alone();
    let controls = model.model.controls();
    (Engine::new(Box::new(model), limits, kv_pages), controls)
}

fn drain(engine: &mut Engine, report: &mut Report) {
    while engine.urgency().is_some() {
        engine.step(&mut |more| report.extend(more), &mut |_| false);
    }
    assert_eq!(engine.load().pages_held, 0);
}

/// Each sequence's tokens and its ending, which must come once and last.
pub fn outcomes(report: &Report) -> HashMap<SequenceId, (Vec<TokenId>, Option<Ending>)> {
    let mut outcomes = HashMap::<_, (Vec<_>, Option<_>)>::new();
    for (id, update) in report {
        let (tokens, ending) = outcomes.entry(*id).or_default();
        assert_eq!(*ending, None, "{update:?} came after the end");
        match update {
            Update::Token { id, .. } => tokens.push(*id),
            Update::Ended(how) => *ending = Some(how.clone()),
            _ => {}
        }
    }
    outcomes
}

fn alone(job: &Sequence) -> (Vec<TokenId>, Option<Ending>) {
    let (mut engine, mut report) =
        (Engine::new(Box::new(Scripted::babbling()), BatchLimits::default(), 64), Report::new());
    engine.start(job.clone(), None, &mut report);
    drain(&mut engine, &mut report);
    outcomes(&report).remove(&job.id).unwrap()
}

fn random_job(random: &mut fastrand::Rng, id: u64) -> Sequence {
    let sampling = Sampling { frequency_penalty: f32::from(random.u8(..2)), ..Sampling::default() };
    // Few prompts and seeds, so that generated pages are shared too.
    Sequence {
        sampling: sampling.into(),
        seed: random.u64(..2),
        min_tokens: [0, 12][id as usize % 2],
        end_tokens: Vec::from_iter(random.bool().then_some(b'e'.into())),
        priority: if random.u8(..4) == 0 { Priority::Critical } else { Priority::Interactive },
        score_prompt: random.u8(..8) == 0,
        ..sequence(id, &vec![b'a'.into(); [1, 14, 16, 30][random.usize(..4)]], random.usize(..34))
    }
}

#[test]
fn answers_are_the_same_under_preemption_cancels_resizes_and_faults() {
    let (mut preemptions, mut overlapped, mut failures) = (0, 0, 0);
    for seed in 0..150 {
        let mut random = fastrand::Rng::with_seed(seed);
        let limits =
            |random: &mut fastrand::Rng| BatchLimits { tokens: random.usize(6..40), sequences: random.usize(1..=6) };
        let (mut engine, controls) = engine(limits(&mut random), random.usize(4..12));
        let (mut jobs, mut report) = (Vec::new(), Report::new());
        for _ in 0..200 {
            match random.u8(..100) {
                0..12 => {
                    jobs.push(random_job(&mut random, jobs.len() as u64));
                    engine.start(jobs[jobs.len() - 1].clone(), None, &mut report);
                }
                12..16 => engine.end(SequenceId(random.u64(..=jobs.len() as u64)), Ending::Cancelled, &mut report),
                16 => controls.inject(if random.bool() { Fault::Error } else { Fault::NotANumber }),
                17 => engine.resize(limits(&mut random), random.usize(4..12), &mut report).unwrap(),
                18..21 => engine.allow_overlap(random.u8(..4) > 0),
                _ => engine.step(&mut |more| report.extend(more), &mut |_| random.u8(..10) == 0),
            }
            overlapped += usize::from(engine.has_launched());
        }
        drain(&mut engine, &mut report);
        preemptions += engine.load().preemptions;

        let mut outcomes = outcomes(&report);
        for job in &jobs {
            let ((tokens, ending), expected) = (outcomes.remove(&job.id).unwrap(), alone(job));
            failures += usize::from(matches!(ending, Some(Ending::ReplicaFault(_))));
            match ending {
                Some(Ending::Cancelled | Ending::ReplicaFault(_)) => {
                    assert!(expected.0.starts_with(&tokens), "seed {seed}")
                }
                _ => assert_eq!((tokens, ending), expected, "seed {seed}"),
            }
        }
    }
    assert!(preemptions > 100 && overlapped > 1_000 && failures > 10, "{preemptions} {overlapped} {failures}");
}

#[test]
fn no_moment_is_billed_twice_and_a_cancel_pays_for_the_step_that_is_under_way() {
    let ((mut engine, controls), started, mut report) =
        (engine(BatchLimits::default(), 8), Instant::now(), Report::new());
    engine.start(sequence(0, &[97; 3], 100), None, &mut report);
    (0..50).for_each(|_| engine.step(&mut |more| report.extend(more), &mut |_| false));
    engine.end(SequenceId(0), Ending::Cancelled, &mut report);
    drain(&mut engine, &mut report);

    let bills =
        report.iter().filter_map(|(_, update)| if let Update::Used(time) = update { Some(time.total()) } else { None });
    assert!(bills.clone().sum::<Duration>() <= started.elapsed());
    assert_eq!((bills.count(), controls.steps().len()), (51, 51));
    assert_eq!(outcomes(&report)[&SequenceId(0)].1, Some(Ending::Cancelled));
}

#[test]
fn a_lost_device_leaves_its_sequences_for_another_worker() {
    let ((mut engine, controls), mut report) = (engine(BatchLimits::default(), 8), Report::new());
    engine.start(sequence(0, &[97; 3], 100), None, &mut report);
    engine.step(&mut |more| report.extend(more), &mut |_| false);
    controls.inject(Fault::Lost);
    (0..4).for_each(|_| engine.step(&mut |more| report.extend(more), &mut |_| false));
    let (tokens, ending) = &outcomes(&report)[&SequenceId(0)];
    assert_eq!((engine.is_lost(), tokens.len(), ending), (true, 2, &None));
}

#[test]
fn the_models_of_one_device_never_have_steps_under_way_together() {
    let (device, messages) = (Device::default(), Arc::new(Mutex::new(Vec::new())));
    let loader: Loader =
        Arc::new(move |replica, _| Ok(Box::new(Pipelined::new(replica.model.parse().unwrap(), &device))));
    let (worker, inbox) = (Worker::spawn(vec![loader], None, None).unwrap(), Arc::clone(&messages));
    worker.connect(Box::new(move |message| inbox.lock().push(message)));
    let replica = |number: usize| Replica {
        draft: None,
        adapter_bytes: 0,
        engine: None,
        model: number.to_string(),
        files: Files { source: Source::hub("a/b"), digests: Vec::new() },
        precision: Precision::Q8,
        kv_precision: KvPrecision::Auto,
        batch: BatchLimits::default(),
        context: 64,
        kv_pages: 4_096,
    };
    let count = |wanted: &dyn Fn(&Message) -> usize| {
        assert!(!worker.has_crashed());
        messages.lock().iter().map(wanted).sum::<usize>()
    };
    let updates = |wanted: &dyn Fn(&(SequenceId, Update)) -> bool| {
        count(&|message| {
            if let Message::Report(report) = message { report.iter().filter(|each| wanted(each)).count() } else { 0 }
        })
    };

    // The second model loads, and then answers, while the first is decoding.
    for number in 0..2 {
        worker.obey(Command::SetReplicas((0..=number).map(replica).collect()));
        let is_loaded =
            |message: &Message| matches!(message, Message::Loaded { model, .. } if *model == number.to_string());
        eventually(|| (count(&|message| is_loaded(message).into()) > 0).then_some(()));
        let job = Sequence { model: number.to_string(), ..sequence(number as u64, &[97], 60_000) };
        worker.obey(Command::Start(vec![job]));
        let is_own_token =
            |(id, update): &(SequenceId, Update)| id.0 == number as u64 && matches!(update, Update::Token { .. });
        eventually(|| (updates(&is_own_token) > 20).then_some(()));
    }
    (0..2).for_each(|id| worker.obey(Command::Cancel(SequenceId(id))));
    eventually(|| (updates(&|(_, update)| *update == Update::Ended(Ending::Cancelled)) == 2).then_some(()));
}
