mod sharing;
mod world;

use std::time::{Duration, Instant};

use aloft_engine::{Engine, measure_speed};
use aloft_testkit::scripted::{Fault, Scripted};
use aloft_testkit::sequence;
use aloft_types::model::{Chunk, Model, ModelError, PAGE_TOKENS, Pass, Work};
use aloft_types::protocol::{Ending, Report, Sequence, SequenceId, Update};
use aloft_types::{BatchLimits, FinishReason, Sampling, TokenId};

fn engine(model: Scripted, kv_pages: usize) -> Engine {
    Engine::new(Box::new(model), BatchLimits { tokens: 2048, sequences: 16 }, kv_pages)
}

fn run(engine: &mut Engine, sequences: impl IntoIterator<Item = Sequence>) -> Report {
    let mut report = Report::new();
    sequences.into_iter().for_each(|sequence| engine.start(sequence, None, &mut report));
    while engine.urgency().is_some() {
        engine.step(&mut |more| report.extend(more), &mut |_| false);
    }
    assert_eq!(engine.load().pages_held, 0);
    report
}

fn tokens(report: &Report, id: u64) -> Vec<TokenId> {
    let own = report.iter().filter(|(owner, _)| *owner == SequenceId(id));
    own.filter_map(|(_, update)| if let Update::Token { id, .. } = update { Some(*id) } else { None }).collect()
}

fn end(report: &Report, id: u64) -> (Ending, Duration) {
    let own = report.iter().filter(|(owner, _)| *owner == SequenceId(id)).map(|(_, update)| update);
    let used = own.clone().filter_map(|update| if let Update::Used(time) = update { Some(time.total()) } else { None });
    match own.clone().next_back() {
        Some(Update::Ended(ending)) => (ending.clone(), used.sum()),
        other => panic!("the last update was {other:?}"),
    }
}

#[test]
fn a_sequence_resumed_elsewhere_goes_on_as_it_would_have() {
    let sampling =
        Sampling { presence_penalty: 0.5, frequency_penalty: 0.5, repetition_penalty: 1.5, ..Sampling::default() };
    let original = Sequence { sampling: sampling.into(), seed: 9, choice: 1, ..sequence(0, &[97, 98], 40) };
    let whole = tokens(&run(&mut engine(Scripted::babbling(), 8), [original.clone()]), 0);
    for delivered in [1, 17, 39, 40] {
        let resumed = Sequence { generated: whole[..delivered].to_vec(), ..original.clone() };
        assert_eq!(tokens(&run(&mut engine(Scripted::babbling(), 8), [resumed]), 0), whole[delivered..]);
    }
}

#[test]
fn min_tokens_counts_the_tokens_from_before_a_failover() {
    let end_tokens = (b'a'..=b'y').map(u32::from).collect();
    let original = Sequence { min_tokens: 5, end_tokens, ..sequence(0, &[97, 98], 40) };
    let whole = tokens(&run(&mut engine(Scripted::babbling(), 8), [original.clone()]), 0);
    assert_eq!((&whole[..5], whole.len()), (&[122; 5][..], 6));
    let resumed = Sequence { generated: whole[..3].to_vec(), ..original };
    assert_eq!(tokens(&run(&mut engine(Scripted::babbling(), 8), [resumed]), 0), whole[3..]);
}

#[test]
fn a_steps_time_is_shared_by_work_and_never_exceeds_the_clock() {
    let started = Instant::now();
    let report = run(&mut engine(Scripted::babbling(), 80), [sequence(0, &[1; 1000], 1), sequence(1, &[2; 10], 1)]);
    let (long, short) = (end(&report, 0).1, end(&report, 1).1);
    assert!(long + short <= started.elapsed());
    // The scripted model's work: 1,000 a token, 1 a position attended to, 100 a row of logits.
    let expected = (1_000_000.0 + 500_500.0 + 100.0) / (10_000.0 + 55.0 + 100.0);
    assert!((long.div_duration_f64(short) / expected - 1.0).abs() < 0.1, "{long:?} and {short:?}");
}

#[test]
fn a_failed_step_ends_its_sequences_and_poisons_no_later_one() {
    let expected = tokens(&run(&mut engine(Scripted::babbling(), 8), [sequence(1, &[1; 40], 5)]), 1);
    for fault in [Fault::Error, Fault::NotANumber] {
        let model = Scripted::babbling();
        model.controls().inject(fault);
        let mut engine = engine(model, 8);
        assert!(matches!(end(&run(&mut engine, [sequence(0, &[1; 40], 5)]), 0).0, Ending::ReplicaFault(_)));
        assert_eq!(tokens(&run(&mut engine, [sequence(1, &[1; 40], 5)]), 1), expected);
    }
}

#[test]
fn a_sequence_that_can_never_fit_fails_and_the_rest_finish() {
    let small = (2..12).map(|id| sequence(id, &[id as TokenId; 3], 20));
    let report = run(
        &mut engine(Scripted::babbling(), 4),
        [sequence(0, &[0; 60], 5), sequence(1, &[1; 40], 24)].into_iter().chain(small),
    );
    assert!(matches!(end(&report, 0), (Ending::NoRoom, Duration::ZERO)));
    assert!((1..12).all(|id| end(&report, id).0 == Ending::Finished(FinishReason::Length)));
}

#[test]
fn prefill_is_chunked_only_beside_a_decode_whose_tpot_needs_it() {
    for (per_token, chunks) in [(Some(Duration::ZERO), 10), (Some(Duration::from_secs(3_600)), 1), (None, 1)] {
        let model = Scripted::babbling();
        let (controls, mut engine) = (model.controls(), engine(model, 64));
        engine.start(Sequence { per_token, ..sequence(0, &[97; 200], 40) }, None, &mut Report::new());
        engine.step(&mut drop, &mut |_| false);
        run(&mut engine, [sequence(1, &[98; 160], 1)]);
        let steps = controls.steps();
        assert_eq!((&steps[0][..], steps.iter().filter(|step| step.len() == 2).count()), (&[200][..], chunks));
    }
}

#[test]
fn a_step_within_the_tpot_has_room_for_every_decode_and_for_a_new_prefill() {
    let model = Scripted::babbling();
    let controls = model.controls();
    let mut engine = Engine::new(Box::new(model), BatchLimits { tokens: 256, sequences: 64 }, 256);
    for id in 0..31 {
        let per_token = (id == 30).then_some(Duration::ZERO);
        engine.start(Sequence { per_token, ..sequence(id, &[97; 2], 9) }, None, &mut Report::new());
    }
    engine.step(&mut drop, &mut |_| false);
    run(&mut engine, [sequence(31, &[98; 2], 1)]);
    assert_eq!(controls.steps()[1].len(), 32);
}

/// It has the milliseconds that a pass of some tokens takes, and keeps the length of each.
struct TimedModel(fn(u64) -> u64, Vec<usize>);

impl Model for TimedModel {
    fn forward(
        &mut self,
        chunks: &[Chunk<'_>],
        _: &mut dyn FnMut(&[f32]),
        _: &mut dyn FnMut() -> bool,
    ) -> Result<Pass, ModelError> {
        assert!(chunks[0].pages.len() * PAGE_TOKENS >= chunks[0].end());
        self.1.push(chunks[0].tokens.len());
        std::thread::sleep(Duration::from_millis(self.0(chunks[0].tokens.len() as u64)));
        Ok(Pass::Complete)
    }

    fn resize_cache(&mut self, _: usize) -> Result<(), ModelError> {
        Ok(())
    }

    fn work(&self) -> Work {
        Scripted::babbling().work()
    }
}

#[test]
fn prefill_is_measured_on_a_prompt_that_is_long_enough_to_wait_for_arithmetic() {
    let [quick, waits_for_weights, computes]: [fn(u64) -> u64; 3] = [|_| 0, |_| 80, |tokens| 2 * (tokens - 1)];
    for (time, longest, expected) in
        [(quick, 3_000, 3_000), (quick, 20, 20), (waits_for_weights, 200, 200), (computes, 200, 32)]
    {
        let mut model = TimedModel(time, Vec::new());
        measure_speed(&mut model, 200, longest, &|| ()).unwrap();
        assert_eq!(model.1.last(), Some(&expected));
    }
}
