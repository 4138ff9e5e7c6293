//! Records requests: in the journal where that comes first, and otherwise by group commit. One task commits whatever
//! rows have gathered while it wrote the last group.
//!
//! No row is dropped unseen. One that cannot be written is tried again until it can; and one that
//! finds the queue full, or is still unwritten at shutdown, goes to the log whole.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::oneshot::error::RecvError;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::bills::{Bills, Meter};
use crate::requests::WriteBatch;
use crate::{Attachments, Decision, Event, Ledger, Machine, RequestRow};

const MAX_QUEUED_ROWS: usize = 100_000;
const MAX_GROUP_ROWS: usize = 1_024;
/// How often an idle machine's lifetime is extended: the most that a crash leaves unbilled.
const HEARTBEAT: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(500);
const PRUNE_INTERVAL: Duration = Duration::from_secs(60);
/// Few enough that no commit waits long behind them.
const PRUNE_ROWS: u64 = 2_000;
/// At shutdown, for the journal to empty.
const LAST_FORWARDING: Duration = Duration::from_secs(3);

/// Completes when its rows would outlive the process, which is at once if they are in the journal.
pub struct Receipt(Option<oneshot::Receiver<()>>);

impl Future for Receipt {
    type Output = Result<(), RecvError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.as_mut().map_or(Poll::Ready(Ok(())), |commit| Pin::new(commit).poll(context))
    }
}

type Entry = (WriteBatch, oneshot::Sender<()>);

#[derive(Clone)]
pub struct Recorder {
    ledger: Ledger,
    queue: mpsc::Sender<Entry>,
    bills: Arc<Bills>,
    failure: watch::Receiver<Option<String>>,
    closing: Arc<watch::Sender<bool>>,
}

struct Writer {
    ledger: Ledger,
    bills: Arc<Bills>,
    retention: Duration,
    queue: mpsc::Receiver<Entry>,
    failure: watch::Sender<Option<String>>,
    closing: watch::Receiver<bool>,
}

impl Recorder {
    /// Requests' own rows are kept for `retention`.
    pub fn start(ledger: Ledger, retention: Duration) -> Self {
        let (sender, queue) = mpsc::channel(MAX_QUEUED_ROWS);
        let bills = Arc::<Bills>::default();
        let failure = watch::Sender::new(None);
        let closing = Arc::new(watch::Sender::new(false));
        let recorder = Self {
            ledger: ledger.clone(),
            queue: sender,
            bills: Arc::clone(&bills),
            failure: failure.subscribe(),
            closing,
        };
        tokio::spawn(Writer { ledger, bills, retention, queue, failure, closing: recorder.closing.subscribe() }.run());
        recorder
    }

    /// Bills `machine` from its start.
    pub fn meter(&self, machine: Machine) -> Meter {
        self.bills.open(machine)
    }

    /// The bills that are running now.
    pub fn running(&self) -> Vec<Machine> {
        self.bills.running()
    }

    /// The legs of one request, which are committed together. It never waits.
    pub fn record(&self, legs: Vec<RequestRow>) -> Receipt {
        self.record_with(legs, Attachments::default())
    }

    pub fn record_decision(&self, decision: Decision) {
        self.keep(WriteBatch { decisions: vec![decision], ..WriteBatch::default() });
    }

    /// For a change that has been made already, and that the database being away must not hold up.
    pub fn record_event(&self, event: Event) {
        self.keep(WriteBatch { events: vec![event], ..WriteBatch::default() });
    }

    /// Completes when all that has been recorded so far is committed, or in the journal.
    pub fn flush(&self) -> Receipt {
        self.enqueue(WriteBatch::default())
    }

    /// Completes when the database has all that has been recorded so far, or is found not to be taking rows.
    pub fn written(&self) -> impl Future<Output = ()> + Send + use<> {
        let (committed, forwarded) = (self.flush(), self.ledger.forwarded());
        async move {
            let _ = committed.await;
            let _ = forwarded.await;
        }
    }

    pub fn record_with(&self, legs: Vec<RequestRow>, attachments: Attachments) -> Receipt {
        let first = legs.first().filter(|_| attachments.response.is_some() || attachments.line.is_some());
        let attachments = first.map(|row| (row.id.clone(), attachments)).into_iter().collect();
        self.keep(WriteBatch { seen: self.bills.covering(&legs), rows: legs, attachments, ..WriteBatch::default() })
    }

    fn keep(&self, batch: WriteBatch) -> Receipt {
        if self.ledger.keep_at_once(&batch) { Receipt(None) } else { self.enqueue(batch) }
    }

    fn enqueue(&self, batch: WriteBatch) -> Receipt {
        let (committed, receipt) = oneshot::channel();
        if let Err(refused) = self.queue.try_send((batch, committed)) {
            refused.into_inner().0.rows.iter().for_each(log_unrecorded);
        }
        Receipt(Some(receipt))
    }

    /// Why the latest write failed, until one succeeds.
    pub fn failure(&self) -> watch::Receiver<Option<String>> {
        self.failure.clone()
    }

    /// Writes what is queued, ends every bill, and returns whether all of that worked.
    pub async fn close(&self) -> bool {
        self.closing.send_replace(true);
        self.closing.closed().await;
        self.failure.borrow().is_none()
    }
}

impl Writer {
    async fn run(mut self) {
        let mut next_heartbeat = Instant::now();
        let pruning = tokio::spawn(prune(self.ledger.clone(), self.retention));
        let forwarding = tokio::spawn(self.ledger.clone().forward());
        loop {
            // When the gateway is busy, this gathers a larger group.
            tokio::task::yield_now().await;
            let mut group = Vec::new();
            let ended = tokio::select! {
                biased;
                _ = self.closing.wait_for(|&closing| closing), if !self.queue.is_closed() => None,
                count = timeout_at(next_heartbeat, self.queue.recv_many(&mut group, MAX_GROUP_ROWS)) => Some(count == Ok(0)),
            };
            let Some(ended) = ended else {
                self.queue.close();
                continue;
            };
            let every_machine = ended || Instant::now() >= next_heartbeat;
            if every_machine {
                next_heartbeat = Instant::now() + HEARTBEAT;
            }
            if !self.commit(group, every_machine).await || ended {
                break;
            }
        }
        self.queue.close();
        while let Some((batch, _)) = self.queue.recv().await {
            batch.rows.iter().for_each(log_unrecorded);
        }
        if timeout(LAST_FORWARDING, self.ledger.caught_up()).await.is_err() {
            let requests = self.ledger.waiting_requests();
            tracing::warn!(requests, "rows still wait in the data_dir; start a gateway on it again to write them");
        }
        forwarding.abort();
        pruning.abort();
        self.ledger.close_journal();
    }

    /// Keeps trying, and gives up only at shutdown.
    async fn commit(&self, group: Vec<Entry>, every_machine: bool) -> bool {
        let (mut batch, mut receipts) = (WriteBatch::default(), Vec::new());
        for (part, receipt) in group {
            batch.absorb(part);
            receipts.push(receipt);
        }
        batch.seen.extend(self.bills.due(every_machine));
        loop {
            let last_try = *self.closing.borrow();
            let failure = self.ledger.keep(&batch).await.err().map(|error| error.to_string());
            self.failure
                .send_if_modified(|known| std::mem::replace(known, failure.clone()).is_some() != failure.is_some());
            if failure.is_none() {
                self.bills.forget_ended(&batch.seen);
                for receipt in receipts {
                    _ = receipt.send(());
                }
                return true;
            }
            if last_try {
                batch.rows.iter().for_each(log_unrecorded);
                return false;
            }
            sleep(RETRY_PAUSE).await;
        }
    }
}

async fn prune(ledger: Ledger, retention: Duration) {
    loop {
        let before = Timestamp::now().checked_sub(retention).unwrap_or(Timestamp::MIN);
        let deleted = ledger.prune(before, PRUNE_ROWS).await;
        let deleted = deleted.inspect_err(|error| tracing::error!(%error, "cannot delete old rows from the ledger"));
        if !deleted.is_ok_and(|rows| rows == PRUNE_ROWS) {
            sleep(PRUNE_INTERVAL).await;
        }
    }
}

fn log_unrecorded(row: &RequestRow) {
    tracing::error!(?row, "this request is not in the ledger");
}
