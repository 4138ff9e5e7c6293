//! Grammar masks, which a pool of threads computes beside the steps.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use aloft_engine::Engine;
use aloft_grammar::{LazyCompiler, Masks, Pool};
use aloft_testkit::scripted::Scripted;
use aloft_testkit::sequence;
use aloft_testkit::tiny::{END, VOCABULARY};
use aloft_types::model::Model;
use aloft_types::protocol::{Ending, Report, Sequence, SequenceId, TokenBytes};
use aloft_types::{BatchLimits, Priority, TokenId};

use crate::overlap::{Pipelined, outcomes};

const LETTERS: &str = "start: /[a-f]{3}[x-z]{3}[g-m]{20}/";

/// Plays a worker's thread.
pub struct Host {
    pub engine: Engine,
    pool: Arc<Pool>,
    compiler: Arc<LazyCompiler>,
    wakes: (Sender<SequenceId>, Receiver<SequenceId>),
    pub report: Report,
}

impl Host {
    pub fn new(model: impl Model + 'static) -> Self {
        let pool = Pool::spawn(1).unwrap();
        let tokens = (0..VOCABULARY).map(|token| Vec::from_iter(u8::try_from(token).ok()).into()).collect();
        let compiler = LazyCompiler::start(&pool, Arc::new(TokenBytes { tokens, end_tokens: vec![END] }));
        let engine = Engine::new(Box::new(model), BatchLimits::default(), 256);
        Self { engine, pool, compiler, wakes: mpsc::channel(), report: Report::new() }
    }

    fn masks(&self, Sequence { id, workload, priority, grammar, generated, .. }: &Sequence) -> Masks {
        let (id, wakes, lane) = (*id, self.wakes.0.clone(), self.pool.lane(workload, *priority));
        Masks::start(lane, Arc::clone(&self.compiler), grammar.clone().unwrap(), generated, move || _ = wakes.send(id))
    }

    pub fn start(&mut self, sequence: Sequence) {
        if sequence.grammar.is_none() {
            return self.engine.start(sequence, None, &mut self.report);
        }
        let masks = self.masks(&sequence);
        while masks.wake_when_ready() {
            self.engine.await_mask(self.wakes.1.recv().unwrap());
        }
        self.engine.start(sequence, Some(masks), &mut self.report);
    }

    /// None of the workload's grammar jobs runs until the result is dropped, as if one mask took that long.
    fn stall(&self, sequence: &Sequence) -> Sender<()> {
        let (release, gate) = mpsc::channel();
        self.pool.lane(&sequence.workload, sequence.priority).submit(move || {
            let _ = gate.recv();
            ControlFlow::Break(())
        });
        release
    }

    fn step_while_ready(&mut self) {
        self.wakes.1.try_iter().for_each(|id| self.engine.await_mask(id));
        while self.engine.is_ready() {
            self.engine.step(&mut |more| self.report.extend(more), &mut |_| false);
        }
    }

    pub fn finish(&mut self, id: u64) -> Vec<TokenId> {
        loop {
            self.step_while_ready();
            if let Some((tokens, Some(ending))) = outcomes(&self.report).remove(&SequenceId(id)) {
                assert!(matches!(ending, Ending::Finished(_)), "{ending:?}");
                return tokens;
            }
            self.engine.await_mask(self.wakes.1.recv().unwrap());
        }
    }
}

fn constrained(id: u64, workload: &str, priority: Priority, grammar: &str) -> Sequence {
    let (workload, grammar) = (workload.into(), Some(grammar.into()));
    Sequence { workload, priority, grammar, end_tokens: vec![END], ..sequence(id, &[97, 98], 40) }
}

fn wide_schema() -> String {
    let properties: Vec<_> = (0..4_500).map(|number| format!(r#""p{number}":{{"type":"null"}}"#)).collect();
    format!(
        r#"start: %json {{"type":"object","additionalProperties":false,"properties":{{{}}}}}"#,
        properties.join(",")
    )
}

#[test]
fn a_chat_does_not_wait_for_the_masks_of_another_workloads_huge_schema() {
    for priority in [Priority::Background, Priority::Critical] {
        let mut host = Host::new(Scripted::babbling());
        let grammar = if priority == Priority::Background { wide_schema() } else { LETTERS.into() };
        let noisy = constrained(0, "noisy", priority, &grammar);
        // Only the first of its 128 choices ever gets a mask.
        host.start(noisy.clone());
        let _stall = host.stall(&noisy);
        for id in 1..128 {
            let choice = Sequence { id: SequenceId(id), ..noisy.clone() };
            let masks = host.masks(&choice);
            host.engine.start(choice, Some(masks), &mut host.report);
        }
        host.step_while_ready();
        assert_eq!(host.engine.load().running, BatchLimits::default().sequences);

        // By the last of these, their workload has had more tokens than the noisy one.
        for id in 200..204 {
            host.start(constrained(id, "chat", Priority::Critical, LETTERS));
            assert_eq!(host.finish(id).len(), 27);
        }
        assert!(outcomes(&host.report).iter().all(|(id, (tokens, _))| id.0 >= 200 || tokens.len() <= 1));
    }
}

#[test]
fn an_answer_is_the_same_whether_its_masks_are_late_or_it_is_resumed() {
    let job = constrained(0, "app", Priority::Interactive, LETTERS);
    let mut host = Host::new(Scripted::babbling());
    host.start(job.clone());
    let expected = host.finish(0);

    for mut host in [Host::new(Scripted::babbling()), Host::new(Pipelined::alone())] {
        for (id, said) in [(0, 0), (1, 13), (2, 14)] {
            host.start(Sequence { id: SequenceId(id), generated: expected[..said].to_vec(), ..job.clone() });
            let stall = host.stall(&job);
            host.step_while_ready();
            assert_eq!(outcomes(&host.report)[&SequenceId(id)].0.len(), 1);
            drop(stall);
            assert_eq!(host.finish(id), expected[said..]);
        }
    }
}

#[test]
fn a_cancelled_sequence_gets_no_mask() {
    let host = Host::new(Scripted::babbling());
    let job = constrained(0, "app", Priority::Interactive, LETTERS);
    let stall = host.stall(&job);
    let [cancelled, kept] = [0, 1].map(|id| host.masks(&Sequence { id: SequenceId(id), ..job.clone() }));
    assert!(cancelled.wake_when_ready() && kept.wake_when_ready());
    drop((cancelled, stall));
    assert_eq!(host.wakes.1.recv(), Ok(SequenceId(1)));
}
