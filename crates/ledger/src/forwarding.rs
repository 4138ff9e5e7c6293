//! Writes to the database, or to the spool while that is away, and forwards what the spool holds.
//!
//! A batch leaves the spool only after the database has it, and writing one twice changes nothing. One that the
//! database refuses is set aside until the next start, so that it holds up no other.

use std::path::Path;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::requests::WriteBatch;
use crate::spool::{Spool, SpoolStatus};
use crate::sql::{Row, sql};
use crate::{Error, Ledger};

/// A commit that takes longer goes to the spool instead.
const PATIENCE: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(500);
const BATCHES_PER_COMMIT: i64 = 64;

impl Ledger {
    /// From now on a [`crate::Recorder`]'s rows can wait in `data_dir`. Those that an earlier run left are written first.
    pub async fn with_spool(mut self, data_dir: &Path, deployment: &str) -> Result<Self, Error> {
        let spool = Spool::open(data_dir, deployment).await?;
        while spool.forward_some(&self).await?.is_some() {}
        self.spool = Some(spool);
        Ok(self)
    }

    /// It never changes for a ledger with no spool.
    pub fn spool_status(&self) -> watch::Receiver<SpoolStatus> {
        self.spool.as_ref().map_or_else(|| watch::channel(SpoolStatus::default()).1, |spool| spool.status.subscribe())
    }

    /// Completes when nothing waits in the spool.
    pub async fn caught_up(&self) {
        let _ = self.spool_status().wait_for(|status| status.batches == 0).await;
    }

    /// Puts a batch where it outlives this process: in the database, or failing that in the spool.
    pub(crate) async fn keep(&self, batch: &WriteBatch) -> Result<(), Error> {
        let Some(spool) = &self.spool else { return self.write_batch(batch).await };
        if spool.status.borrow().outage.is_some() {
            return spool.add(batch, None).await;
        }
        match timeout(PATIENCE, self.write_batch(batch)).await.unwrap_or(Err(Error::Silent(PATIENCE))) {
            Ok(()) => Ok(()),
            Err(error) => spool.add(batch, (!error.is_refusal()).then(|| error.to_string())).await,
        }
    }

    /// Moves batches from the spool to the database, for ever.
    pub(crate) async fn forward_spool(self) {
        let Some(spool) = &self.spool else { return };
        loop {
            let _ = self.spool_status().wait_for(|status| status.batches > 0).await;
            match spool.forward_some(&self).await {
                Ok(moved) => spool.status.send_modify(|status| {
                    let (batches, requests) = moved.unwrap_or_default();
                    *status = SpoolStatus {
                        outage: None,
                        requests: status.requests - requests,
                        batches: status.batches - batches,
                    };
                }),
                Err(error) => {
                    spool.status.send_modify(|status| status.outage = Some(error.to_string()));
                    sleep(RETRY_PAUSE).await;
                }
            }
        }
    }
}

impl Spool {
    async fn add(&self, batch: &WriteBatch, new_outage: Option<String>) -> Result<(), Error> {
        let requests = batch.rows.iter().filter(|row| row.leg == 0).count() as u64;
        let json = serde_json::to_vec(batch).map_err(Error::Spooled)?;
        // The connection is held until the batch is counted, so that it cannot be deleted first.
        let mut db = self.store.writer().await?;
        db.run(sql!("INSERT INTO lots (requests, lot) VALUES (?, ?)", requests, &json[..])).await?;
        self.status.send_modify(|status| {
            status.batches += 1;
            status.requests += requests;
            status.outage = new_outage.or(status.outage.take());
        });
        Ok(())
    }

    /// Returns how many batches and requests no longer wait, or `None` if there were none.
    async fn forward_some(&self, ledger: &Ledger) -> Result<Option<(u64, u64)>, Error> {
        match self.forward(ledger, BATCHES_PER_COMMIT).await {
            Err(error) if error.is_refusal() => self.forward(ledger, 1).await,
            outcome => outcome,
        }
    }

    async fn forward(&self, ledger: &Ledger, most: i64) -> Result<Option<(u64, u64)>, Error> {
        let (mut merged, mut last, mut requests) = (WriteBatch::default(), None::<i64>, 0);
        let merge = |row: &mut Row| {
            last = row.take()?;
            requests += row.take::<u64>()?;
            serde_json::from_slice(&row.take::<Vec<u8>>()?).map(|batch| merged.absorb(batch)).map_err(Error::Spooled)
        };
        let oldest = sql!("SELECT id, requests, lot FROM lots WHERE refusal IS NULL ORDER BY id LIMIT ?", most);
        let batches = self.store.read(oldest, merge).await?.len();
        let Some(last) = last else { return Ok(None) };
        let done = match ledger.write_batch(&merged).await {
            Ok(()) => sql!("DELETE FROM lots WHERE id <= ? AND refusal IS NULL", last),
            Err(error) if error.is_refusal() && batches == 1 => {
                tracing::error!(%error, requests, "the database refused some rows; they are kept, and tried again at the next start");
                sql!("UPDATE lots SET refusal = ? WHERE id = ?", error.to_string(), last)
            }
            Err(error) => return Err(error),
        };
        self.store.change(done).await?;
        Ok(Some((batches as u64, requests)))
    }
}
