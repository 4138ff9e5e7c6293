//! The clock is paused, so these take no time.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::time::Duration;

use aloft_testkit::scripted::{Controls, Scripted};
use aloft_testkit::sequence;
use aloft_types::protocol::{Command, Files, Message, Replica};
use aloft_types::{BatchLimits, KvPrecision, Precision, Source};
use aloft_worker::{Loader, Worker};
use tokio::time::timeout;

const ALMOST_TOO_LONG: Duration = Duration::from_secs(100);

/// A worker whose first step has begun, and is held.
fn in_its_first_step() -> (Worker, Controls, Receiver<Message>) {
    let model = Scripted::babbling();
    let controls = model.controls();
    let loader: Loader = Arc::new(move |_, _| Ok(Box::new(model.clone())));
    let (worker, (sink, messages)) = (Worker::spawn(vec![loader], None, None).unwrap(), mpsc::channel());
    worker.connect(Box::new(move |message| _ = sink.send(message)));
    worker.obey(Command::SetReplicas(vec![Replica {
        draft: None,
        adapter_bytes: 0,
        engine: None,
        model: "m".into(),
        files: Files { source: Source::hub("a/b"), digests: Vec::new() },
        precision: Precision::Q8,
        kv_precision: KvPrecision::Auto,
        batch: BatchLimits::default(),
        context: 64,
        kv_pages: 4,
    }]));
    assert!(matches!(messages.recv(), Ok(Message::Loaded { .. })));
    controls.allow_until(0);
    worker.obey(Command::Start(vec![sequence(1, &[97], 3)]));
    controls.await_steps_begun(1);
    (worker, controls, messages)
}

#[tokio::test(start_paused = true)]
async fn a_hung_step_closes_the_connection_though_its_thread_never_returns() {
    let (worker, _controls, messages) = in_its_first_step();
    assert_eq!(worker.failure().await, "a step has made no progress for 2 min");
    messages.try_iter().for_each(drop);
    assert!(matches!(messages.try_recv(), Err(TryRecvError::Disconnected)));
}

#[tokio::test(start_paused = true)]
async fn slow_steps_are_no_hang() {
    let (worker, controls, _messages) = in_its_first_step();
    for step in 1..3 {
        assert!(timeout(ALMOST_TOO_LONG, worker.failure()).await.is_err());
        controls.allow_until(step);
        controls.await_steps_begun(step + 1);
    }
}
