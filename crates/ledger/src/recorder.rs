//! Group commits. One task writes whatever rows have gathered while it wrote the last lot.
//!
//! No row is dropped unseen. One that cannot be written is tried again until it can; and one that
//! finds the queue full, or is still unwritten at shutdown, goes to the log whole.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::{Error, Ledger, Machine, RequestRow};

const MAX_QUEUED_ROWS: usize = 100_000;
const MAX_GROUP_ROWS: usize = 1_024;
/// How often an idle machine's lifetime is extended: the most that a crash leaves unbilled.
const HEARTBEAT: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(500);
const PRUNE_INTERVAL: Duration = Duration::from_secs(60);
/// Few enough that no commit waits long behind them.
const PRUNE_ROWS: u32 = 2_000;

/// Completes when its row is committed.
pub type Receipt = oneshot::Receiver<()>;

type Entry = (RequestRow, oneshot::Sender<()>);

#[derive(Clone)]
pub struct Recorder {
    queue: mpsc::Sender<Entry>,
    failure: watch::Receiver<Option<String>>,
    closing: Arc<watch::Sender<bool>>,
}

struct Writer {
    ledger: Ledger,
    machine: Machine,
    retention: Duration,
    queue: mpsc::Receiver<Entry>,
    failure: watch::Sender<Option<String>>,
    closing: watch::Receiver<bool>,
}

impl Recorder {
    /// Starts `machine`'s bill. Requests' own rows are kept for `retention`.
    pub async fn start(ledger: Ledger, machine: Machine, retention: Duration) -> Result<Self, Error> {
        ledger.write(&machine, Timestamp::now(), &[]).await?;
        let (sender, queue) = mpsc::channel(MAX_QUEUED_ROWS);
        let (failure, closing) = (watch::Sender::new(None), watch::Sender::new(false));
        let recorder = Self { queue: sender, failure: failure.subscribe(), closing: Arc::new(closing) };
        tokio::spawn(
            Writer { ledger, machine, retention, queue, failure, closing: recorder.closing.subscribe() }.run(),
        );
        Ok(recorder)
    }

    /// Never waits.
    pub fn record(&self, row: RequestRow) -> Receipt {
        let (committed, receipt) = oneshot::channel();
        if let Err(refused) = self.queue.try_send((row, committed)) {
            log_unrecorded(&refused.into_inner().0);
        }
        receipt
    }

    /// Why the latest write failed, until one succeeds.
    pub fn failure(&self) -> watch::Receiver<Option<String>> {
        self.failure.clone()
    }

    /// Writes what is queued, ends the machine's bill, and returns whether all of that worked.
    pub async fn close(&self) -> bool {
        self.closing.send_replace(true);
        self.closing.closed().await;
        self.failure.borrow().is_none()
    }
}

impl Writer {
    async fn run(mut self) {
        let mut next_prune = Instant::now();
        loop {
            let mut group = Vec::new();
            let ended = tokio::select! {
                biased;
                _ = self.closing.wait_for(|&closing| closing), if !self.queue.is_closed() => None,
                count = timeout(HEARTBEAT, self.queue.recv_many(&mut group, MAX_GROUP_ROWS)) => Some(count == Ok(0)),
            };
            let Some(ended) = ended else {
                self.queue.close();
                continue;
            };
            if !self.commit(group).await || ended {
                break;
            }
            if Instant::now() >= next_prune && !self.prune().await {
                next_prune = Instant::now() + PRUNE_INTERVAL;
            }
        }
        self.queue.close();
        while let Some((row, _)) = self.queue.recv().await {
            log_unrecorded(&row);
        }
    }

    /// Keeps trying, and gives up only at shutdown.
    async fn commit(&self, group: Vec<Entry>) -> bool {
        let (rows, receipts): (Vec<_>, Vec<_>) = group.into_iter().unzip();
        loop {
            let last_try = *self.closing.borrow();
            let failure =
                self.ledger.write(&self.machine, Timestamp::now(), &rows).await.err().map(|error| error.to_string());
            self.failure
                .send_if_modified(|known| std::mem::replace(known, failure.clone()).is_some() != failure.is_some());
            if failure.is_none() {
                receipts.into_iter().for_each(|receipt| _ = receipt.send(()));
                return true;
            }
            if last_try {
                rows.iter().for_each(log_unrecorded);
                return false;
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    /// Returns whether there may be more to delete.
    async fn prune(&self) -> bool {
        let before = Timestamp::now().checked_sub(self.retention).unwrap_or(Timestamp::MIN);
        let deleted = self.ledger.prune(before, PRUNE_ROWS).await;
        deleted
            .inspect_err(|error| tracing::error!(%error, "cannot delete old rows from the ledger"))
            .is_ok_and(|rows| rows == u64::from(PRUNE_ROWS))
    }
}

fn log_unrecorded(row: &RequestRow) {
    tracing::error!(?row, "this request is not in the ledger");
}
