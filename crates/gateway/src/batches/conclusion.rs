//! Gathering a batch's results into its output file and its error file, each in the input's order.

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use aloft_ledger::{Batch, BatchStatus, Error, FileWriter, LineResult};
use aloft_types::Named;
use tokio::time::sleep;

use super::input::Entry;
use super::state::{Batches, Unfinished};
use crate::ids::{new_file_id, new_id};
use crate::storage::Claim;

/// Between looks for room on the disk.
const ROOM_PAUSE: Duration = Duration::from_secs(2);

/// False if the batch was cancelled meanwhile. The files that were begun then expire unseen.
pub async fn conclude(
    batches: &Batches,
    unfinished: &Unfinished,
    batch: &Batch,
    ending: BatchStatus,
) -> Result<bool, Error> {
    let (ledger, room) = (&batches.ledger, &batches.pipeline.storage.room);
    let (mut input, mut results, none) = (batches.open_input(batch).await?, VecDeque::new(), HashSet::new());
    let mut writers: [Option<FileWriter>; 2] = [None, None];
    let mut has_more = true;
    while let Some(Entry { number, line: Ok(line) }) = input.next(&none).await? {
        if results.is_empty() && has_more {
            results = ledger.results_after(&batch.id, number - 1).await?.into();
            has_more = !results.is_empty();
        }
        let (is_error, text) = match results.pop_front_if(|result: &mut LineResult| result.line == number) {
            Some(LineResult { is_error, text, .. }) => (is_error, text),
            None => (true, line.abandoned(&new_id(), ending == BatchStatus::Cancelled)),
        };
        while let Err(refusal) = room.take_for_file(&batch.workload, text.len() as u64 + 1, Claim::Copy).await {
            unfinished.progress.lock().set_back(refusal);
            sleep(ROOM_PAUSE).await;
        }
        let writer = match &mut writers[usize::from(is_error)] {
            Some(writer) => writer,
            absent => absent.insert(ledger.begin_file(&batch.workload, new_file_id()).await?),
        };
        writer.write((text + "\n").as_bytes()).await?;
    }

    let retention =
        batches.pipeline.catalog.now().map(|catalog| catalog.registry.batches.retention).unwrap_or_default();
    let (keep, mut files) = (batch.keep_output.unwrap_or(retention).min(retention), [None, None]);
    for ((writer, file), kind) in writers.iter_mut().zip(&mut files).zip(["output", "error"]) {
        if let Some(writer) = writer {
            *file = Some(writer.finish(format!("{}_{kind}.jsonl", batch.id), "batch_output".into(), keep).await?);
        }
    }
    let has_ended = ledger.end_batch(&batch.id, ending, files).await?;
    if has_ended {
        let (requests, cost_usd) = (batch.completed, batch.usage.cost.map(|cost| cost.usd()));
        tracing::info!(
            batch = batch.id,
            workload = batch.workload,
            status = ending.name(),
            requests,
            cost_usd,
            "batch"
        );
    }
    Ok(has_ended)
}
