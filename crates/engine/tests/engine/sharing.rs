//! How priorities and models share one device, on a simulated clock.

use std::time::Duration;

use aloft_types::Priority::{self, Background, Critical, Interactive};
use aloft_types::protocol::{Ending, Sequence};
use aloft_types::{BatchLimits, Named};

use crate::world::Kind::{self, CpuDecoder, CpuEncoder, GpuDecoder};
use crate::world::{Record, World, millis, request};

const START: Duration = Duration::ZERO;

fn roomy(kinds: &[Kind]) -> World {
    let limits =
        if kinds[0] == GpuDecoder { BatchLimits { tokens: 2_048, sequences: 256 } } else { BatchLimits::default() };
    World::new(kinds, limits, 20_000)
}

fn ratio(time: Duration, usual: Duration) -> f64 {
    time.div_duration_f64(usual)
}

/// One request to model 0, beside a tiny critical request to `other_model` at each `interval`, and the median latency
/// of those.
fn beside_trickle(kinds: &[Kind], victim: &Sequence, other_model: usize, interval: Duration) -> (Record, Duration) {
    let mut world = roomy(kinds);
    let victim = world.send(START, 0, victim.clone());
    (1..2_000).for_each(|number| _ = world.send(interval * number, other_model, request(Critical, 4, 1)));
    world.finish(&[victim]);
    let answered = world.records[1..].iter().filter(|record| record.ended.is_some());
    let mut latencies: Vec<_> = answered.map(Record::latency).collect();
    latencies.sort();
    (world.records[victim].clone(), latencies.get(latencies.len() / 2).copied().unwrap_or_default())
}

#[test]
fn a_prompt_beside_a_trickle_of_urgent_requests_takes_and_costs_little_more_than_alone() {
    let kinds = [CpuDecoder, CpuEncoder];
    for (priority, other_model) in [(Interactive, 1), (Background, 1), (Interactive, 0), (Background, 0)] {
        let victim = request(priority, 600, 1);
        let (alone, _) = beside_trickle(&kinds, &victim, other_model, millis(100_000));
        let (beside, urgent_latency) = beside_trickle(&kinds, &victim, other_model, millis(100));
        let (slowdown, cost) = (ratio(beside.latency(), alone.latency()), ratio(beside.billed, alone.billed));
        // The trickle takes 2% of the device on the encoder, and over 10% on the decoder.
        let (most_slowdown, most_cost) = if other_model == 1 { (1.2, 1.15) } else { (1.8, 1.25) };
        assert!(slowdown < most_slowdown && cost < most_cost, "{priority:?}, {other_model}: {slowdown}, {cost}");
        assert_eq!(beside.billed_prefill_tokens, 600);
        assert!(urgent_latency < millis([18, 6][other_model]), "{urgent_latency:?}");
    }
}

#[test]
fn a_step_that_never_fits_between_urgent_requests_still_ends_and_is_billed_once() {
    let (kinds, text) = ([CpuEncoder, CpuEncoder], request(Background, 250, 0));
    let (alone, _) = beside_trickle(&kinds, &text, 1, millis(100_000));
    for other_model in [0, 1] {
        let (beside, _) = beside_trickle(&kinds, &text, other_model, millis(10));
        assert!(beside.latency() < alone.latency() * 2, "{beside:?}");
        assert_eq!(beside.billed, alone.billed);
    }
}

#[test]
fn short_prompts_between_a_batch_and_urgent_requests_to_another_model_are_hardly_delayed() {
    let slowest_ttft = |is_noisy: bool| {
        let mut world = roomy(&[CpuDecoder, CpuEncoder]);
        let prompts: Vec<_> =
            (1..=60).map(|number| world.send(millis(437) * number, 0, request(Interactive, 64, 16))).collect();
        for number in (0..400).filter(|_| is_noisy) {
            world.send(START, 0, request(Background, 30, 64));
            world.send(millis(100) * number, 1, request(Critical, 4, 0));
        }
        world.finish(&prompts);
        let records = prompts.iter().map(|&index| &world.records[index]);
        records.map(|record| record.first_output.unwrap() - record.arrived).max().unwrap()
    };
    let slowdown = ratio(slowest_ttft(true), slowest_ttft(false));
    assert!(slowdown < 1.4, "{slowdown}");
}

/// The first of some live streams on model 0, and the part of the device's time that a flood on `flood_model` is
/// billed for while they run.
fn beside_flood(kinds: &[Kind], live: &[Sequence], flood: Option<(usize, Priority)>) -> (Record, f64) {
    let mut world = roomy(kinds);
    let streams: Vec<usize> = live.iter().map(|stream| world.send(START, 0, stream.clone())).collect();
    if let Some((model, priority)) = flood {
        let (lines, tokens) = if kinds[model] == CpuEncoder { (3_000, 0) } else { (800, 100) };
        (0..lines).for_each(|_| _ = world.send(START, model, request(priority, 60, tokens)));
    }
    world.finish(&streams);
    let billed = world.records[streams.len()..].iter().map(|record| record.billed).sum();
    (world.records[0].clone(), ratio(billed, world.now()))
}

#[test]
fn a_batch_keeps_its_share_beside_live_streams_and_slows_them_no_more_than_they_allow() {
    let layouts: [(&[Kind], usize); 5] = [
        (&[CpuDecoder, CpuDecoder], 1),
        (&[CpuDecoder, CpuEncoder], 1),
        (&[CpuDecoder], 0),
        (&[GpuDecoder, GpuDecoder], 1),
        (&[GpuDecoder], 0),
    ];
    let mut problems = Vec::new();
    for (kinds, batch_model) in layouts {
        for (streams, allowed) in [(1, None), (12, None), (40, None), (12, Some(1.1)), (12, Some(3.0))] {
            let live = vec![Sequence { background_slowdown: allowed, ..request(Interactive, 8, 150) }; streams];
            let (alone, _) = beside_flood(kinds, &live, None);
            let (beside, share) = beside_flood(kinds, &live, Some((batch_model, Background)));
            let (slowdown, cost) = (ratio(beside.tpot(), alone.tpot()), ratio(beside.billed, alone.billed));
            let most = f64::from(allowed.unwrap_or(1.5));
            let case =
                format!("{streams} on {kinds:?}: {slowdown:.2} as slow of {most}, cost {cost:.2}, share {share:.2}");
            problems.extend((slowdown > most || cost > 1.01 || share < 0.7 * (1.0 - 1.0 / most)).then_some(case));
        }
    }
    assert!(problems.is_empty(), "{problems:#?}");
}

#[test]
fn what_a_long_prompt_earns_a_batch_does_not_slow_its_short_answer() {
    for (kinds, batch_model) in [(&[CpuDecoder, CpuDecoder][..], 1), (&[CpuDecoder], 0)] {
        let live = [request(Interactive, 700, 16)];
        let (alone, _) = beside_flood(kinds, &live, None);
        let (beside, _) = beside_flood(kinds, &live, Some((batch_model, Background)));
        assert!(ratio(beside.tpot(), alone.tpot()) <= 1.5, "{alone:?} {beside:?}");
        assert!(ratio(beside.first_output.unwrap(), alone.first_output.unwrap()) <= 1.5, "{alone:?} {beside:?}");
    }
}

#[test]
fn interactive_work_keeps_a_share_beside_a_critical_stream_on_another_model() {
    let (kinds, live) = ([CpuDecoder, CpuEncoder], [request(Critical, 8, 150)]);
    let (alone, _) = beside_flood(&kinds, &live, None);
    let (beside, share) = beside_flood(&kinds, &live, Some((1, Interactive)));
    assert!(ratio(beside.tpot(), alone.tpot()) <= 1.5 && share > 0.25, "{beside:?} {share}");
}

#[test]
fn only_a_workload_that_preempts_itself_pays_for_the_work_that_is_repeated() {
    for (workload, is_billed_again) in [("critical", false), ("background", true)] {
        let mut world = World::new(&[CpuDecoder], BatchLimits::default(), 40);
        let victim = world.send(START, 0, request(Background, 600, 30));
        world.send(millis(850), 0, Sequence { workload: workload.into(), ..request(Critical, 600, 1) });
        world.finish(&[victim]);
        let Record { billed_prefill_tokens, billed, .. } = world.records[victim];
        assert_eq!(world.engines[0].load().preemptions, 1);
        assert_eq!([billed_prefill_tokens > 600, billed > millis(1_100)], [is_billed_again; 2], "{billed:?}");
    }
}

/// The urgent requests go on until the rest have ended. They never fill a batch, and leave pages for the longest request.
#[test]
fn every_admitted_request_finishes() {
    let (mut preemptions, mut cancelled) = (0, 0);
    for seed in 0..150 {
        let mut random = fastrand::Rng::with_seed(seed);
        let choices: &[Kind] = if random.bool() { &[CpuDecoder, CpuEncoder] } else { &[GpuDecoder, CpuEncoder] };
        let kinds: Vec<Kind> = (0..random.usize(1..=3)).map(|_| *random.choice(choices).unwrap()).collect();
        let limits = BatchLimits { tokens: random.usize(130..300), sequences: random.usize(3..10) };
        let mut world = World::new(&kinds, limits, random.usize(16..40));
        let mut admitted = Vec::new();
        for _ in 0..random.usize(1..25) {
            let (model, time) = (random.usize(..kinds.len()), millis(random.u64(..500)));
            let max_tokens = if kinds[model] == CpuEncoder { 0 } else { random.usize(1..40) };
            let job = Sequence {
                workload: random.choice(["a", "b", "c"]).unwrap().into(),
                per_token: random.bool().then(|| millis(random.u64(1..100))),
                background_slowdown: random.choice([None, None, Some(1.1), Some(4.0)]).unwrap(),
                score_prompt: max_tokens > 0 && kinds[model] == GpuDecoder && random.u8(..8) == 0,
                ..request(*random.choice(Priority::ALL).unwrap(), random.usize(1..128), max_tokens)
            };
            admitted.push((world.send(time, model, job), max_tokens.max(1)));
            if random.u8(..8) == 0 {
                world.cancel(time + millis(random.u64(..300)), admitted.len() - 1);
            }
        }
        let indexes: Vec<usize> = admitted.iter().map(|&(index, _)| index).collect();

        // Each client sends its next request some time after its last has ended, or at once.
        let mut clients: Vec<(Option<usize>, usize, u64)> = (0..random.usize(..=2))
            .map(|_| (None, random.usize(..kinds.len()), random.choice([0, 1, 5, 30, 100]).unwrap()))
            .collect();
        while !world.have_ended(&indexes) {
            for (latest, model, pause) in &mut clients {
                if latest.is_none_or(|index| world.have_ended(&[index])) {
                    let max_tokens = if kinds[*model] == CpuEncoder { 0 } else { random.usize(1..5) };
                    let urgent = request(Critical, random.usize(1..8), max_tokens);
                    *latest = Some(world.send(world.now() + millis(*pause), *model, urgent));
                }
            }
            assert!(world.advance() && world.now() < millis(120_000), "seed {seed} is stuck");
        }
        while world.advance() {}

        for (index, outputs) in admitted {
            let record = &world.records[index];
            match record.ended {
                Some((_, Ending::Cancelled)) => cancelled += 1,
                Some((_, Ending::Finished(_))) if record.outputs == outputs => {}
                _ => panic!("seed {seed}: {record:?}"),
            }
        }
        assert!(world.records.iter().all(|record| record.ended.is_some()), "seed {seed}");
        assert!(world.records.iter().map(|record| record.billed).sum::<Duration>() <= world.now(), "seed {seed}");
        assert!(world.engines.iter().all(|engine| engine.load().pages_held == 0), "seed {seed}");
        preemptions += world.engines.iter().map(|engine| engine.load().preemptions).sum::<u64>();
    }
    assert!(preemptions > 200 && cancelled > 20, "the runs must reach both: {preemptions} and {cancelled}");
}
