//! Where drafts come from, and when an engine makes them.

use aloft_testkit::scripted::Scripted;
use aloft_testkit::tiny::END;
use aloft_testkit::{CHEAP_ROWS, drafts, sequence, ticking_clock};
use aloft_types::model::Model;
use aloft_types::protocol::Sequence;
use aloft_types::{Priority, Sampling, TokenId};

use crate::masks::Host;
use crate::overlap::Pipelined;

fn speculating(model: impl Model + 'static) -> Host {
    let mut host = Host::new(model);
    host.engine = host.engine.with_clock(ticking_clock());
    host.engine.speculate(CHEAP_ROWS, None);
    host
}

fn request(id: u64) -> Sequence {
    Sequence { may_speculate: true, may_be_remembered: true, ..sequence(id, &[1, 2, 3], 60) }
}

/// Its tokens, and how many of them had been drafted.
fn answer(host: &mut Host, sequence: Sequence) -> (Vec<TokenId>, usize) {
    let id = sequence.id.0;
    host.report.clear();
    host.start(sequence);
    (host.finish(id), drafts(&host.report).1)
}

#[test]
fn an_answer_is_drafted_from_only_by_its_own_workload_and_only_if_it_may_be_kept() {
    let changes: [fn(Sequence) -> Sequence; 4] = [
        |own| Sequence { workload: "other".into(), ..own },
        |own| Sequence { cache_salt: Some("salt".into()), ..own },
        |own| Sequence { may_be_remembered: false, ..own },
        |own| Sequence { may_speculate: false, ..own },
    ];
    for change in changes {
        let mut host = speculating(Scripted::babbling());
        let [first, second, third] = [change(request(0)), request(1), request(2)].map(|own| answer(&mut host, own));
        assert!(first.0 == second.0 && first.0 == third.0);
        assert!(second.1 < 10 && third.1 > 40, "{second:?} {third:?}");
    }
}

#[test]
fn drafts_change_no_answer_with_penalties_end_tokens_or_grammars_on_a_cpu_or_a_gpu() {
    let sampling = Sampling { temperature: 0.9, frequency_penalty: 0.3, ..Sampling::default() };
    let grammar = r#"start: ("name: " /[a-f]{1,4}/ ", colour: " /[x-z]/ "; ")+"#;
    let requests = [
        Sequence { sampling: sampling.clone().into(), seed: 5, ..request(0) },
        Sequence { end_tokens: vec![b'q'.into()], max_tokens: 300, ..request(1) },
        Sequence { grammar: Some(grammar.into()), end_tokens: vec![END], ..request(2) },
        Sequence { grammar: Some(grammar.into()), end_tokens: vec![END], sampling: sampling.into(), ..request(3) },
    ];
    for request in requests {
        let (expected, _) = answer(&mut Host::new(Scripted::babbling()), request.clone());
        for mut host in [speculating(Scripted::babbling()), speculating(Pipelined::alone())] {
            let [first, second] = [(); 2].map(|()| answer(&mut host, request.clone()));
            assert!(first.0 == expected && second.0 == expected, "{:?}", request.id);
            assert!(second.1 > expected.len() / 3, "{:?}: {second:?}", request.id);
            // Much of this grammar's text is forced.
            assert!(request.grammar.is_none() || first.1 > expected.len() / 3, "{first:?}");
        }
    }
}

#[test]
fn no_time_goes_on_drafts_in_a_full_batch_or_while_background_work_could_use_it() {
    for (others, priority) in [(20, Priority::Interactive), (1, Priority::Background)] {
        let mut host = speculating(Scripted::babbling());
        answer(&mut host, request(0));
        host.report.clear();
        (1..=others)
            .for_each(|id| host.start(Sequence { priority, may_speculate: false, max_tokens: 150, ..request(id) }));
        host.start(request(0));
        host.finish(0);
        assert_eq!(drafts(&host.report), (0, 0));
    }
}
