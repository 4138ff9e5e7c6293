//! A running gateway's use of its journal: what goes into it, and moving that on to the database.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::journal::{Journal, MAX_BACKLOG_BYTES, MAX_BYTES};
use crate::requests::WriteBatch;
use crate::{Attachments, Error, Ledger, StoredResponse};

/// How long records gather. A larger group costs less CPU for each row, but holds a core for longer, which shows in
/// the slowest requests.
const INTERVAL: Duration = Duration::from_millis(25);
/// On PostgreSQL, a commit that takes longer goes to the journal instead.
const COMMIT_LIMIT: Duration = Duration::from_secs(2);
/// For a reader that waits for the journal's records.
const CATCH_UP_LIMIT: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// A larger stored response is committed instead, since appending it would hold up other requests.
const MAX_RESPONSE_BYTES: usize = 256 << 10;
/// Enough for most requests' records.
const USUAL_RECORD_BYTES: usize = 1 << 10;

impl Ledger {
    /// Why PostgreSQL is not taking rows, until it does. It never changes for SQLite.
    pub fn outage(&self) -> watch::Receiver<Option<String>> {
        let journal = self.journal.as_ref().filter(|_| self.store.is_shared());
        journal.map_or_else(|| watch::channel(None).1, |journal| journal.error.subscribe())
    }

    /// The requests that are in this gateway's journal, and not yet in the database.
    pub fn waiting_requests(&self) -> u64 {
        self.journal.as_ref().map_or(0, |journal| journal.waiting_requests())
    }

    /// Brings the database up to date with the journal, whichever process wrote that. Whatever reads requests' rows
    /// begins with this.
    pub async fn catch_up(&self) -> Result<(), Error> {
        if self.journal.as_ref().is_none_or(|journal| journal.appended().is_none()) {
            return self.catch_up_with_other_process().await;
        }
        let forwarded = timeout(CATCH_UP_LIMIT, self.forwarded()).await;
        forwarded.unwrap_or_else(|_| Err(Error::Behind(format!("that is taking over {CATCH_UP_LIMIT:?}"))))
    }

    /// Completes when the database has all that this gateway has journaled so far, however long that takes.
    pub async fn caught_up(&self) {
        if let Some(journal) = &self.journal {
            journal.reach(journal.appended().unwrap_or(0)).await;
        }
    }

    /// Like [`Self::caught_up`], but for the records up to this call, and it fails while the database does.
    pub(crate) fn forwarded(&self) -> impl Future<Output = Result<(), Error>> + Send + use<> {
        let end = self.journal.clone().and_then(|journal| Some((journal.appended()?, journal)));
        async move {
            let Some((appended, journal)) = end else { return Ok(()) };
            let mut error = journal.error.subscribe();
            tokio::select! {
                biased;
                () = journal.reach(appended) => Ok(()),
                Ok(error) = error.wait_for(Option::is_some) => Err(Error::Behind(error.clone().unwrap_or_default())),
            }
        }
    }

    /// Appends a batch to the journal, if that comes first and will take it. Otherwise the batch needs [`Self::keep`].
    pub(crate) fn keep_at_once(&self, batch: &WriteBatch) -> bool {
        // No client waits for a batch's line, and its batch's counts are read from the database.
        let is_light = |Attachments { response, line }: &Attachments| {
            line.is_none() && response.as_ref().map_or(0, StoredResponse::bytes) <= MAX_RESPONSE_BYTES
        };
        let Some(journal) = self.journal.as_ref().filter(|journal| journal.comes_first) else { return false };
        batch.attachments.values().all(is_light) && append(journal, batch, MAX_BACKLOG_BYTES).is_ok()
    }

    /// Puts a batch in the database, or in the journal while PostgreSQL is away.
    pub(crate) async fn keep(&self, batch: &WriteBatch) -> Result<(), Error> {
        let Some(journal) = &self.journal else { return self.write_batch(batch).await };
        let known_error = journal.error.borrow().clone();
        match (known_error, self.store.is_shared()) {
            (None, false) => self.write_batch(batch).await,
            // SQLite is on the journal's own disk, so more records would only take the room that it needs to recover.
            (Some(error), false) => Err(Error::Behind(error)),
            (Some(_), true) => append(journal, batch, MAX_BYTES),
            (None, true) => {
                let outcome = timeout(COMMIT_LIMIT, self.write_batch(batch)).await;
                let Err(error) = outcome.unwrap_or(Err(Error::Silent(COMMIT_LIMIT))) else { return Ok(()) };
                append(journal, batch, MAX_BYTES)?;
                if !error.is_refusal() {
                    journal.set_error(Some(error.to_string()));
                }
                Ok(())
            }
        }
    }

    /// Moves records from the journal to the database, for ever.
    pub(crate) async fn forward(self) {
        let Some(journal) = &self.journal else { return };
        loop {
            if !journal.has_sealed_segments() {
                let _ = timeout(INTERVAL, journal.wanted.notified()).await;
                if !journal.has_records() {
                    continue;
                }
            }
            // Parsing thousands of rows, and binding their values, would hold up the runtime's other tasks.
            let (ledger, own, runtime) = (self.clone(), Arc::clone(journal), Handle::current());
            let error = match spawn_blocking(move || runtime.block_on(ledger.forward_oldest(&own))).await {
                Ok(Ok(())) => continue,
                Ok(Err(error)) => error.to_string(),
                Err(panic) => panic.to_string(),
            };
            journal.set_error(Some(error));
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn forward_oldest(&self, journal: &Journal) -> Result<(), Error> {
        let Some(segment) = journal.oldest() else { return Ok(()) };
        let refused_bytes = self.apply_and_remove(&journal.folder, &segment.path, &segment.read()?).await?;
        journal.remove_oldest(refused_bytes);
        Ok(())
    }
}

fn append(journal: &Journal, batch: &WriteBatch, limit: u64) -> Result<(), Error> {
    let mut json = Vec::with_capacity(USUAL_RECORD_BYTES);
    serde_json::to_writer(&mut json, batch).map_err(Error::Record)?;
    journal.append(&json, batch.rows.iter().filter(|row| row.leg == 0).count() as u64, limit)
}
