//! A request gets the same tokens and logprobs alone or in any batch, cold or warm,
//! decoded or recomputed, and with speculation or without.

use std::collections::BTreeMap;
use std::time::Duration;

use aloft_checkpoint::{Allotment, Checkpoint, Footprint};
use aloft_engine::{DraftModel, Engine};
use aloft_models::Compute;
use aloft_testkit::{CHEAP_ROWS, drafts, fixture, reference, sequence, ticking_clock, tiny};
use aloft_types::model::{Model, Speed};
use aloft_types::protocol::{Ending, Report, Sequence, SequenceId, Update};
use aloft_types::{BatchLimits, Kernels, KvPrecision, Precision, Priority, Sampling, TokenId};

const QUICK: Speed = Speed { per_input_token: Duration::from_micros(1), per_output_token: Duration::from_micros(1) };

fn load(
    checkpoint: &Checkpoint,
    (kernels, precision): (Kernels, Precision),
    threads: usize,
    limits: BatchLimits,
    kv_pages: usize,
) -> Box<dyn Model> {
    let memory = Allotment {
        footprint: Footprint::of(&checkpoint.architecture, precision, KvPrecision::Auto, limits),
        batch: limits,
        kv_pages,
        context: 0,
    };
    Compute::new(kernels, threads).unwrap().load(checkpoint, precision, &memory).unwrap()
}

/// Half are sampled and penalized, and some are in the background.
fn requests(prompts: &[Vec<TokenId>]) -> Vec<Sequence> {
    let sampled = Sampling {
        temperature: 1.2,
        top_p: 0.95,
        frequency_penalty: 0.5,
        repetition_penalty: 1.1,
        ..Sampling::default()
    };
    let request = |id: usize| Sequence {
        sampling: if id.is_multiple_of(2) { Sampling::greedy() } else { sampled.clone() }.into(),
        seed: 11,
        may_speculate: true,
        may_be_remembered: true,
        priority: if id < 4 { Priority::Background } else { Priority::Interactive },
        logprobs: Some(3),
        score_prompt: id == 3,
        ..sequence(id as u64, &prompts[id % prompts.len()], 20 + 4 * id)
    };
    (0..6).map(request).collect()
}

/// Every token and logprob, by sequence.
fn answers(report: Report) -> BTreeMap<SequenceId, Vec<Update>> {
    let mut answers = BTreeMap::<_, Vec<_>>::new();
    for (id, update) in
        report.into_iter().filter(|(_, update)| matches!(update, Update::Token { .. } | Update::PromptScore(_)))
    {
        answers.entry(id).or_default().push(update);
    }
    answers
}

/// The prompts must share their start.
fn check(checkpoint: &Checkpoint, prompts: &[Vec<TokenId>], setting: (Kernels, Precision), seeds: u64) {
    let requests = || requests(prompts);
    let layout =
        Footprint::of(&checkpoint.architecture, setting.1, KvPrecision::Auto, BatchLimits::default()).kv_layout;
    let longest = requests().iter().map(|request| request.prompt.len() + request.max_tokens).max().unwrap();
    let for_one = layout.kv_pages_for(1, longest);
    let mut report = Report::new();
    let limits = BatchLimits::default();
    let mut alone = Engine::new(load(checkpoint, setting, 1, limits, for_one), limits, for_one);
    for request in requests() {
        // Scoring a prompt recomputes all of it, so each of these starts cold.
        let mut own = Report::new();
        alone.start(Sequence { score_prompt: true, ..request.clone() }, None, &mut own);
        while alone.urgency().is_some() {
            alone.step(&mut |more| own.extend(more), &mut |_| false);
        }
        report.extend(
            own.into_iter().filter(|(_, update)| request.score_prompt || !matches!(update, Update::PromptScore(_))),
        );
    }
    let expected = answers(report);

    let (mut preemptions, mut warm_starts, mut accepted, mut rejected) = (0, 0, 0, 0);
    for seed in 0..seeds {
        let mut random = fastrand::Rng::with_seed(seed);
        let limits = BatchLimits { tokens: random.usize(8..70), sequences: 8 };
        let kv_pages = random.usize(for_one * 5 / 4..for_one * 9 / 4);
        let model = load(checkpoint, setting, 2, limits, kv_pages);
        let mut crowded = Engine::new(model, limits, kv_pages).with_clock(ticking_clock());
        // At a lower precision, the same model makes a draft that is often right and sometimes wrong.
        let draft = (seed % 2 == 1 && layout.state_pages == 0).then(|| {
            DraftModel::new(
                load(checkpoint, (Kernels::Auto, Precision::Q4), 1, limits, kv_pages),
                QUICK,
                limits,
                kv_pages,
            )
        });
        crowded.speculate(CHEAP_ROWS, draft);
        let (mut waiting, mut report) = (requests(), Report::new());
        waiting.push(Sequence { id: SequenceId(99), ..waiting[1].clone() });
        random.shuffle(&mut waiting);
        while !(waiting.is_empty() && crowded.urgency().is_none()) {
            if let Some(request) = waiting.pop_if(|_| random.bool()) {
                crowded.start(request, None, &mut report);
            }
            // Now and then, a step is given up between two layers.
            crowded.step(&mut |more| report.extend(more), &mut |_| {
                random.usize(..7 * checkpoint.architecture.stack.layers.len()) == 0
            });
            if random.u8(..20) == 0 {
                crowded.end(SequenceId(99), Ending::Cancelled, &mut report);
            }
        }
        preemptions += crowded.load().preemptions;
        warm_starts +=
            report.iter().filter(|(_, update)| matches!(update, Update::Started { cached_tokens: 1.. })).count();
        report.retain(|(id, _)| *id != SequenceId(99));
        assert!(answers(report) == expected, "seed {seed}");

        // With the engine to itself, each has its earlier answer to draft from, among others that begin like it.
        let mut report = Report::new();
        let sampling = Sampling { temperature: 0.7, ..Sampling::default() };
        let other =
            |own: &Sequence| Sequence { id: SequenceId(99), seed, sampling: sampling.clone().into(), ..own.clone() };
        for request in requests().into_iter().flat_map(|request| [other(&request), request]) {
            crowded.start(request, None, &mut report);
            while crowded.urgency().is_some() {
                crowded.step(&mut |more| report.extend(more), &mut |_| random.u8(..40) == 0);
            }
        }
        let (drafted, right) = drafts(&report);
        (accepted, rejected) = (accepted + right, rejected + drafted - right);
        report.retain(|(id, _)| *id != SequenceId(99));
        assert!(answers(report) == expected, "seed {seed}, with drafts");
    }
    assert!(accepted > 50 && rejected > 0, "the runs must reach both: {accepted} and {rejected}");
    assert!(preemptions > 0 && warm_starts > 0, "the runs must reach both: {preemptions} and {warm_starts}");
}

/// Chat prompts, which share their system message.
fn check_real_weights(precision: Precision, seeds: u64) {
    let prompts = Vec::from_iter(reference::cases(reference::SMALL).into_iter().map(|case| case.prompt_ids));
    check(&reference::checkpoint(reference::SMALL), &prompts, (Kernels::Auto, precision), seeds);
}

#[test]
#[ignore = "needs real weights"]
fn at_q8() {
    check_real_weights(Precision::Q8, 4);
}

#[test]
#[ignore = "needs real weights"]
fn at_f32() {
    check_real_weights(Precision::F32, 2);
}

#[test]
fn with_sliding_windows_or_linear_attention() {
    let mut random = fastrand::Rng::with_seed(3);
    let mut tokens = |count| Vec::from_iter((0..count).map(|_| random.u32(..41)));
    let start = tokens(70);
    let prompts = [3, 40, 130].map(|own| [start.clone(), tokens(own)].concat());
    for name in ["mistral", "gemma3_text-gguf", "gemma4_text-gguf", "qwen3_5-gguf", "qwen3_next-gguf"] {
        let checkpoint = tiny::open(&fixture("models").join(name)).unwrap();
        check(&checkpoint, &prompts, (Kernels::Auto, Precision::Q8), 8);
        check(&checkpoint, &prompts[..2], (Kernels::Reference, Precision::F32), 4);
    }
}
