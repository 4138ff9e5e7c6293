//! One batch's task: validate, answer, conclude. Each stage can be begun again from what the ledger has.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use aloft_ledger::{Batch, BatchStatus, Error};
use aloft_policy::since;
use futures_util::future::try_join_all;
use jiff::Timestamp;
use serde_json::Value;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::conclusion::conclude;
use super::input::Entry;
use super::line::Task;
use super::progress::Progress;
use super::state::{Batches, Unfinished};
use crate::catalog::Catalog;
use crate::tasks::STOP_WAIT;

/// Lines for a model that does not exist are refused at once, this many at a time.
const UNKNOWN_MODEL_ROOM: usize = 256;
/// After the ledger has failed.
const RETRY_PAUSE: Duration = Duration::from_secs(5);
/// How soon a batch sees that there is room for more of its lines, or that the clock has jumped.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);

struct Runner<'a> {
    batches: &'a Arc<Batches>,
    unfinished: &'a Arc<Unfinished>,
    /// Each line's task and meter holds a receiver.
    presence: watch::Sender<()>,
}

pub async fn run(batches: &Arc<Batches>, unfinished: &Arc<Unfinished>) {
    let runner = Runner { batches, unfinished, presence: watch::Sender::new(()) };
    loop {
        runner.settle().await;
        match runner.advance().await {
            Ok(true) => return,
            Ok(false) => {}
            Err(error) => {
                tracing::error!(batch = unfinished.batch.id, %error, "a batch is held up by the ledger");
                sleep(RETRY_PAUSE).await;
            }
        }
    }
}

impl Runner<'_> {
    /// Waits until whatever came of the lines that were started is in the ledger.
    async fn settle(&self) {
        let _ = timeout(STOP_WAIT, self.presence.closed()).await;
        while self.batches.metering.recorder.flush().await.is_err() {
            sleep(RETRY_PAUSE).await;
        }
        self.batches.ledger.caught_up().await;
    }

    /// Takes the next stage. True once the batch has ended.
    async fn advance(&self) -> Result<bool, Error> {
        let (ledger, Batch { workload, id, .. }) = (&self.batches.ledger, &self.unfinished.batch);
        let Some(batch) = ledger.batch(workload, id).await? else { return Ok(true) };
        let ending = match batch.status {
            _ if batch.ended_at.is_some() => return Ok(true),
            _ if batch.total == 0 => return self.validate(&batch).await.map(|()| false),
            BatchStatus::Validating => return ledger.move_batch(id, BatchStatus::InProgress).await.map(|_| false),
            BatchStatus::Cancelling => BatchStatus::Cancelled,
            BatchStatus::Finalizing => BatchStatus::Completed,
            _ if batch.completed + batch.failed == batch.total => {
                return ledger.move_batch(id, BatchStatus::Finalizing).await.map(|_| false);
            }
            _ if Timestamp::now() >= batch.expires_at => BatchStatus::Expired,
            _ => return self.work(&batch).await.map(|()| false),
        };
        let _reading = self.unfinished.reading.lock().await;
        conclude(self.batches, self.unfinished, &batch, ending).await
    }

    async fn validate(&self, batch: &Batch) -> Result<(), Error> {
        let (ledger, _reading) = (&self.batches.ledger, self.unfinished.reading.lock().await);
        let survey = self.batches.open_input(batch).await?.survey(&HashSet::new(), &mut Progress::default()).await?;
        if survey.flaws.is_empty() {
            let model = survey.models.iter().next().filter(|name| survey.models.len() == 1 && !name.is_empty());
            return ledger.describe_batch(&batch.id, survey.total, model.map(String::as_str), None).await;
        }
        ledger.describe_batch(&batch.id, 0, None, Some(&Value::from(survey.flaws).to_string())).await?;
        ledger.move_batch(&batch.id, BatchStatus::Failed).await.map(drop)
    }

    /// Returns when every line has been answered, or the batch is cancelled or out of time. Lines that are
    /// under way then are given up.
    async fn work(&self, batch: &Batch) -> Result<(), Error> {
        let mut cancelled = self.unfinished.cancelled.subscribe();
        let expiry = async {
            while Timestamp::now() < batch.expires_at {
                sleep(since(Timestamp::now(), batch.expires_at).min(LOOK_INTERVAL)).await;
            }
        };
        let outcome = tokio::select! {
            outcome = self.answer_all(batch) => outcome,
            _ = cancelled.wait_for(|&cancelled| cancelled) => Ok(()),
            () = expiry => Ok(()),
        };
        *self.unfinished.progress.lock() = Progress::default();
        outcome
    }

    async fn answer_all(&self, batch: &Batch) -> Result<(), Error> {
        let (batches, finished) = (self.batches, self.batches.ledger.finished_lines(&batch.id).await?);
        let mut progress = Progress::starting(Timestamp::now());
        {
            let _reading = self.unfinished.reading.lock().await;
            batches.open_input(batch).await?.survey(&finished, &mut progress).await?;
        }
        let models = progress.remaining();
        *self.unfinished.progress.lock() = progress;
        batches.changed.notify_one();
        try_join_all(models.iter().map(|(model, lines)| self.feed(batch, model, *lines, &finished))).await.map(drop)
    }

    /// Answers the lines for one model, so that a model which is away holds up no other.
    async fn feed(&self, batch: &Batch, model: &str, mut lines: usize, finished: &HashSet<usize>) -> Result<(), Error> {
        let (batches, mut running) = (self.batches, JoinSet::new());
        let workload = batches.accounts.workload(&batch.workload).ok();
        let may_ask = |catalog: &Catalog| workload.iter().all(|own| catalog.check_access(model, &own.settings).is_ok());
        let model_exists =
            batches.pipeline.catalog.now().is_ok_and(|catalog| catalog.find(model).is_ok() && may_ask(&catalog));
        let turn = batches.lanes.join(&batch.workload, model, (batch.expires_at, batch.id.clone()));
        let mut input = batches.open_input(batch).await?;
        while lines > 0 {
            while !(turn.is_first() && turn.has_room(if model_exists { self.room(model) } else { UNKNOWN_MODEL_ROOM }))
            {
                if timeout(LOOK_INTERVAL, turn.changed.notified()).await.is_err() {
                    input.rest();
                }
            }
            let Some(Entry { number, line: Ok(line) }) = input.next(finished).await? else { break };
            if line.model == model {
                let (batches, unfinished, presence) =
                    (Arc::clone(batches), Arc::clone(self.unfinished), self.presence.subscribe());
                running.spawn(
                    Task {
                        _place: turn.place(line.bytes()),
                        batches,
                        unfinished,
                        presence,
                        number,
                        line,
                        model_exists,
                    }
                    .run(),
                );
                lines -= 1;
            }
            while running.try_join_next().is_some() {}
        }
        drop((turn, input));
        while running.join_next().await.is_some() {}
        Ok(())
    }

    /// The lines that keep a model full. None while a reload has taken it away.
    fn room(&self, model: &str) -> usize {
        let Ok(catalog) = self.batches.pipeline.catalog.now() else { return 0 };
        let targets = catalog.find(model).unwrap_or_default();
        targets.iter().map(|(target, _)| target.room_for_lines(&catalog.registry.batches)).min().unwrap_or(0)
    }
}
