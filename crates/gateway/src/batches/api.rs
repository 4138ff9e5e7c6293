//! Creating, cancelling and starting batches.

use std::sync::Arc;
use std::time::Duration;

use aloft_ledger::{Batch, BatchStatus, LEAST_FILE_BYTES};
use aloft_types::{ApiError, ErrorKind, Named, Tags};
use aloft_wire::batch::Order;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout;

use super::runner;
use super::state::{Batches, Unfinished};
use crate::accounts::Caller;
use crate::ids::new_id;
use crate::storage::{Claim, unavailable};

/// For each workload.
const MAX_UNFINISHED: usize = 1_000;
/// How often the fleet is told what is left to do.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

impl Batches {
    pub async fn create(self: &Arc<Self>, order: Order, mut tags: Tags, caller: &Caller) -> Result<Batch, ApiError> {
        let (workload, id, now) = (&*caller.workload.settings.name, format!("batch_{}", new_id()), Timestamp::now());
        let no_file = || ApiError::new(ErrorKind::NotFound, "this workload has no such file").at("input_file_id");
        let file = self.ledger.file(workload, &order.input_file).await.map_err(unavailable)?.ok_or_else(no_file)?;
        if file.purpose != "batch" {
            return Err(ApiError::invalid(
                "input_file_id",
                format!("this file's purpose is `{}`, not `batch`", file.purpose),
            ));
        } else if self.unfinished.lock().values().filter(|other| other.batch.workload == workload).count()
            >= MAX_UNFINISHED
        {
            let message =
                format!("the workload `{workload}` has {MAX_UNFINISHED} unfinished batches, which is the limit");
            return Err(ApiError::new(ErrorKind::QueueFull, message).retry_after(Duration::from_secs(60)));
        }
        self.pipeline.storage.check_file_room(workload).await?;
        self.pipeline.storage.room.take_for_file(workload, LEAST_FILE_BYTES, Claim::New).await?;
        tags.insert("batch", &id)
            .map_err(|complaint| ApiError::invalid("metadata", format!("the batch's own tag {complaint}")))?;
        let batch = Batch {
            id,
            workload: workload.into(),
            key_id: caller.key_id(),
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
        self.run(batch.clone());
        Ok(batch)
    }

    pub async fn get(&self, workload: &str, id: &str) -> Result<Batch, ApiError> {
        let batch = self.ledger.batch(workload, id).await.map_err(unavailable)?;
        batch.ok_or_else(|| ApiError::new(ErrorKind::NotFound, "this workload has no such batch"))
    }

    /// Cancelling twice is no error.
    pub async fn cancel(&self, workload: &str, id: &str) -> Result<Batch, ApiError> {
        self.get(workload, id).await?;
        self.ledger.move_batch(id, BatchStatus::Cancelling).await.map_err(unavailable)?;
        let batch = self.get(workload, id).await;
        if let Some(unfinished) = self.unfinished.lock().get(id) {
            unfinished.cancelled.send_replace(true);
        }
        match batch? {
            batch if batch.cancelling_at.is_some() => Ok(batch),
            batch => Err(ApiError::new(
                ErrorKind::Conflict,
                format!("a batch that is `{}` cannot be cancelled", batch.status.name()),
            )),
        }
    }

    /// Why a batch's lines are not being answered just now.
    pub fn obstacle(&self, id: &str) -> Option<String> {
        let unfinished = self.unfinished.lock().get(id).cloned()?;
        let obstacle = unfinished.progress.lock().obstacle(&*self.pipeline.catalog.now().ok()?);
        obstacle.or_else(|| self.lanes.is_behind(id).then(|| "another of this workload's batches is due sooner".into()))
    }

    pub fn run(self: &Arc<Self>, batch: Batch) {
        let reading = Arc::clone(self.reading.lock().entry(batch.workload.clone()).or_default());
        let unfinished =
            Arc::new(Unfinished { batch, reading, cancelled: watch::Sender::new(false), progress: Mutex::default() });
        self.unfinished.lock().insert(unfinished.batch.id.clone(), Arc::clone(&unfinished));
        let batches = Arc::clone(self);
        self.tasks.spawn(async move {
            batches.pipeline.catalog.loaded().await;
            runner::run(&batches, &unfinished).await;
            batches.unfinished.lock().remove(&unfinished.batch.id);
            batches.changed.notify_one();
            batches.pipeline.storage.sweep_soon();
        });
    }

    /// Tells the fleet how much is left to do, and by when, for ever.
    pub async fn report_backlogs(self: Arc<Self>) {
        self.pipeline.catalog.loaded().await;
        while let Ok(catalog) = self.pipeline.catalog.now() {
            let unfinished: Vec<_> = self.unfinished.lock().values().cloned().collect();
            let backlogs =
                unfinished.iter().flat_map(|own| own.progress.lock().backlogs(&own.batch, &catalog)).collect();
            let off_peak = catalog.registry.batches.off_peak.clone();
            catalog.workers.control.tell(|plane| plane.set_backlogs(backlogs, off_peak));
            drop(catalog);
            let _ = timeout(REPORT_INTERVAL, self.changed.notified()).await;
        }
    }
}
