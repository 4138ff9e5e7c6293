//! Group commits. One task writes whatever rows have gathered while it wrote the last batch.
//!
//! No row is dropped unseen. One that cannot be written is tried again until it can; and one that
//! finds the queue full, or is still unwritten at shutdown, goes to the log whole.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::requests::WriteBatch;
use crate::{Attachments, Decision, Ledger, Machine, RequestRow};

const MAX_QUEUED_ROWS: usize = 100_000;
const MAX_GROUP_ROWS: usize = 1_024;
/// How often an idle machine's lifetime is extended: the most that a crash leaves unbilled.
const HEARTBEAT: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(500);
const PRUNE_INTERVAL: Duration = Duration::from_secs(60);
/// Few enough that no commit waits long behind them.
const PRUNE_ROWS: u64 = 2_000;
/// At shutdown, for the spool to empty.
const LAST_FORWARDING: Duration = Duration::from_secs(3);

/// Completes when its rows would outlive the process.
pub type Receipt = oneshot::Receiver<()>;

type Entry = (WriteBatch, oneshot::Sender<()>);
/// Each machine that is being billed, and when its bill ended, once it has.
type Bills = Arc<Mutex<Vec<(Machine, Arc<OnceLock<Timestamp>>)>>>;

/// A machine's bill runs for as long as one of these is held for it.
pub struct Meter(Arc<OnceLock<Timestamp>>);

impl Drop for Meter {
    fn drop(&mut self) {
        let _ = self.0.set(Timestamp::now());
    }
}

#[derive(Clone)]
pub struct Recorder {
    queue: mpsc::Sender<Entry>,
    bills: Bills,
    failure: watch::Receiver<Option<String>>,
    closing: Arc<watch::Sender<bool>>,
}

struct Writer {
    ledger: Ledger,
    bills: Bills,
    retention: Duration,
    queue: mpsc::Receiver<Entry>,
    failure: watch::Sender<Option<String>>,
    closing: watch::Receiver<bool>,
}

impl Recorder {
    /// Requests' own rows are kept for `retention`.
    pub fn start(ledger: Ledger, retention: Duration) -> Self {
        let (sender, queue) = mpsc::channel(MAX_QUEUED_ROWS);
        let bills = Bills::default();
        let failure = watch::Sender::new(None);
        let closing = Arc::new(watch::Sender::new(false));
        let recorder = Self { queue: sender, bills: Arc::clone(&bills), failure: failure.subscribe(), closing };
        tokio::spawn(Writer { ledger, bills, retention, queue, failure, closing: recorder.closing.subscribe() }.run());
        recorder
    }

    /// Bills `machine` from its start.
    pub fn meter(&self, machine: Machine) -> Meter {
        let ended_at = Arc::default();
        self.bills.lock().push((machine, Arc::clone(&ended_at)));
        Meter(ended_at)
    }

    /// The bills that are running now.
    pub fn running(&self) -> Vec<Machine> {
        self.bills
            .lock()
            .iter()
            .filter(|(_, ended_at)| ended_at.get().is_none())
            .map(|(machine, _)| machine.clone())
            .collect()
    }

    /// The legs of one request, which are committed together. It never waits.
    pub fn record(&self, legs: Vec<RequestRow>) -> Receipt {
        self.record_with(legs, Attachments::default())
    }

    pub fn record_decision(&self, decision: Decision) {
        self.enqueue(WriteBatch { decisions: vec![decision], ..WriteBatch::default() });
    }

    /// Completes when all that has been recorded so far is committed, or in the spool.
    pub fn flush(&self) -> Receipt {
        self.enqueue(WriteBatch::default())
    }

    pub fn record_with(&self, legs: Vec<RequestRow>, attachments: Attachments) -> Receipt {
        let first = legs.first().filter(|_| attachments.response.is_some() || attachments.line.is_some());
        let attachments = first.map(|row| (row.id.clone(), attachments)).into_iter().collect();
        self.enqueue(WriteBatch { rows: legs, attachments, ..WriteBatch::default() })
    }

    fn enqueue(&self, batch: WriteBatch) -> Receipt {
        let (committed, receipt) = oneshot::channel();
        if let Err(refused) = self.queue.try_send((batch, committed)) {
            refused.into_inner().0.rows.iter().for_each(log_unrecorded);
        }
        receipt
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
        let (mut next_heartbeat, mut checkpoint) = (Instant::now(), None);
        let pruning = tokio::spawn(prune(self.ledger.clone(), self.retention));
        let forwarding = tokio::spawn(self.ledger.clone().forward_spool());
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
                if checkpoint.as_ref().is_none_or(JoinHandle::is_finished) {
                    // A failure is the disk's, and commits report that.
                    let ledger = self.ledger.clone();
                    checkpoint = Some(tokio::spawn(async move { _ = ledger.store.checkpoint().await }));
                }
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
            let requests = self.ledger.spool_status().borrow().requests;
            tracing::warn!(requests, "rows still wait in the data_dir; start a gateway on it again to write them");
        }
        forwarding.abort();
        pruning.abort();
    }

    /// Keeps trying, and gives up only at shutdown. The machines that the rows used are always billed with them.
    async fn commit(&self, group: Vec<Entry>, every_machine: bool) -> bool {
        let (mut batch, mut receipts) = (WriteBatch::default(), Vec::new());
        for (part, receipt) in group {
            batch.absorb(part);
            receipts.push(receipt);
        }
        let used: HashSet<&str> = batch.rows.iter().map(|row| &*row.machine).collect();
        self.bills.lock().retain(|(machine, ended_at)| {
            let ended_at = ended_at.get().copied();
            if every_machine || ended_at.is_some() || used.contains(&*machine.id) {
                batch.seen.push((machine.clone(), ended_at.unwrap_or_else(Timestamp::now)));
            }
            ended_at.is_none()
        });
        loop {
            let last_try = *self.closing.borrow();
            let failure = self.ledger.keep(&batch).await.err().map(|error| error.to_string());
            self.failure
                .send_if_modified(|known| std::mem::replace(known, failure.clone()).is_some() != failure.is_some());
            if failure.is_none() {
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
