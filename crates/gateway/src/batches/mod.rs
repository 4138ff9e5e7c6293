//! Batches: files of requests, answered in the time that live traffic leaves.
//!
//! Each unfinished batch is one task, and all that it must remember is in the ledger. A line's result is
//! committed with its request's row, so after a crash the line has either both or neither.

mod conclusion;
mod input;
mod lanes;
mod line;
mod progress;
mod runner;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use aloft_ledger::{Batch, BatchStatus};
use aloft_types::{ApiError, ErrorKind, Named, Tags};
use aloft_wire::batch::Order;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, watch};
use tokio::time::timeout;

use crate::Gateway;
use crate::accounts::Caller;
use crate::storage::unavailable;
use lanes::Lanes;
use progress::Progress;

/// For each workload.
const MAX_UNFINISHED: usize = 1_000;
/// For the lines of all batches that are being answered.
const MAX_PARSED_BYTES: usize = 256 << 20;
/// How often the fleet is told what is left to do.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Batches {
    unfinished: Mutex<BTreeMap<String, Arc<Unfinished>>>,
    lanes: Lanes,
    memory: Semaphore,
    /// For each workload, held while a whole input is read. That takes a core.
    reading: Mutex<HashMap<String, Arc<tokio::sync::Mutex<()>>>>,
    /// Brings the next report to the fleet forward.
    changed: Notify,
}

struct Unfinished {
    /// As it was when its task began.
    batch: Batch,
    reading: Arc<tokio::sync::Mutex<()>>,
    cancelled: watch::Sender<bool>,
    progress: Mutex<Progress>,
}

impl Default for Batches {
    fn default() -> Self {
        let (unfinished, lanes, reading, changed) = Default::default();
        Self { unfinished, lanes, reading, changed, memory: Semaphore::new(MAX_PARSED_BYTES) }
    }
}

impl Gateway {
    pub(crate) async fn create_batch(
        self: &Arc<Self>,
        order: Order,
        mut tags: Tags,
        caller: &Caller,
    ) -> Result<Batch, ApiError> {
        let (workload, id, now) =
            (&*caller.tenant.workload.name, format!("batch_{}", crate::new_id()), Timestamp::now());
        let no_file = || ApiError::new(ErrorKind::NotFound, "this workload has no such file").at("input_file_id");
        let file = self.ledger.file(workload, &order.input_file).await.map_err(unavailable)?.ok_or_else(no_file)?;
        if file.purpose != "batch" {
            return Err(ApiError::invalid(
                "input_file_id",
                format!("this file's purpose is `{}`, not `batch`", file.purpose),
            ));
        } else if self.batches.unfinished.lock().values().filter(|other| other.batch.workload == workload).count()
            >= MAX_UNFINISHED
        {
            let message =
                format!("the workload `{workload}` has {MAX_UNFINISHED} unfinished batches, which is the limit");
            return Err(ApiError::new(ErrorKind::QueueFull, message).retry_after(Duration::from_secs(60)));
        }
        self.check_file_room(workload).await?;
        tags.insert("batch", &id)
            .map_err(|complaint| ApiError::invalid("metadata", format!("the batch's own tag {complaint}")))?;
        let batch = Batch {
            id,
            workload: workload.into(),
            key_id: caller.key_id.clone(),
            endpoint: format!("/v1{}", order.endpoint.path()),
            input_file: order.input_file,
            completion_window: order.window,
            metadata: order.metadata,
            tags,
            keep_output: order.keep_output,
            created_at: now,
            expires_at: now + order.time_allowed,
            ..Batch::default()
        };
        self.ledger.add_batch(&batch).await.map_err(unavailable)?.then_some(()).ok_or_else(no_file)?;
        self.run_batch(batch.clone());
        Ok(batch)
    }

    pub(crate) async fn batch(&self, workload: &str, id: &str) -> Result<Batch, ApiError> {
        let batch = self.ledger.batch(workload, id).await.map_err(unavailable)?;
        batch.ok_or_else(|| ApiError::new(ErrorKind::NotFound, "this workload has no such batch"))
    }

    /// Cancelling twice is no error.
    pub(crate) async fn cancel_batch(&self, workload: &str, id: &str) -> Result<Batch, ApiError> {
        self.batch(workload, id).await?;
        self.ledger.move_batch(id, BatchStatus::Cancelling).await.map_err(unavailable)?;
        let batch = self.batch(workload, id).await;
        self.batches.unfinished.lock().get(id).inspect(|unfinished| _ = unfinished.cancelled.send_replace(true));
        match batch? {
            batch if batch.cancelling_at.is_some() => Ok(batch),
            batch => Err(ApiError::new(
                ErrorKind::Conflict,
                format!("a batch that is `{}` cannot be cancelled", batch.status.name()),
            )),
        }
    }

    /// Why a batch's lines are not being answered just now.
    pub(crate) fn batch_obstacle(&self, id: &str) -> Option<String> {
        let unfinished = self.batches.unfinished.lock().get(id).cloned()?;
        let obstacle = unfinished.progress.lock().obstacle(&*self.catalog_now().ok()?);
        obstacle.or_else(|| {
            self.batches.lanes.is_behind(id).then(|| "another of this workload's batches is due sooner".into())
        })
    }

    pub(crate) fn run_batch(self: &Arc<Self>, batch: Batch) {
        let reading = Arc::clone(self.batches.reading.lock().entry(batch.workload.clone()).or_default());
        let unfinished =
            Arc::new(Unfinished { batch, reading, cancelled: watch::Sender::new(false), progress: Mutex::default() });
        self.batches.unfinished.lock().insert(unfinished.batch.id.clone(), Arc::clone(&unfinished));
        self.spawn_task(|gateway| async move {
            runner::run(&gateway, &unfinished).await;
            gateway.batches.unfinished.lock().remove(&unfinished.batch.id);
            gateway.batches.changed.notify_one();
            gateway.sweep_now.notify_one();
        });
    }

    /// Tells the fleet how much is left to do, and by when.
    pub(crate) async fn report_batches(self: Arc<Self>) {
        while let Ok(catalog) = self.catalog_now() {
            let unfinished: Vec<_> = self.batches.unfinished.lock().values().cloned().collect();
            let chores = unfinished.iter().flat_map(|own| own.progress.lock().chores(&own.batch, &catalog));
            catalog.dispatcher.set_chores(chores.collect(), catalog.registry.batches.off_peak.clone());
            drop(catalog);
            let _ = timeout(REPORT_INTERVAL, self.batches.changed.notified()).await;
        }
    }
}
