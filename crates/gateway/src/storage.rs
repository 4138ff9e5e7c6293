//! What clients have stored: drawing on responses, limiting files, and sweeping out what has expired.

mod room;

use std::sync::Arc;
use std::time::Duration;

use aloft_ledger::{FileWriter, LEAST_FILE_BYTES, Ledger, StoredKind, StoredResponse};
use aloft_types::{ApiError, ErrorKind};
use aloft_wire::responses::Stored;
use aloft_wire::{Envelope, least_parsed_bytes, parsed_bytes};
use jiff::Timestamp;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::catalog::CurrentCatalog;
use crate::ids::new_file_id;
use crate::resources::{Held, Resources};
use room::COPIES_OF_RESULT;
pub use room::{Claim, Room};

const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
/// A deletion brings the next sweep forward, but no closer to the last than this.
const LEAST_SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// The stored responses that one request may draw on, and the most that it may take from them.
const MAX_REFERENCES: usize = 512;
const MAX_DRAWN_BYTES: usize = 16 << 20;
/// The room that a workload needs to start on an answer whose size is not known yet.
const GUESSED_ANSWER_BYTES: u64 = 64 << 10;

pub struct Storage {
    pub ledger: Ledger,
    pub room: Arc<Room>,
    catalog: CurrentCatalog,
    sweep_now: Notify,
}

impl Storage {
    pub fn new(ledger: Ledger, room: Room, catalog: CurrentCatalog) -> Self {
        Self { ledger, room: room.into(), catalog, sweep_now: Notify::new() }
    }

    /// Brings the next sweep forward, because something has been deleted.
    pub fn sweep_soon(&self) {
        self.sweep_now.notify_one();
    }

    /// Puts the stored items that a request refers to into it. What is not found is refused when it is translated.
    pub async fn load_previous(
        &self,
        mut envelope: Held<Envelope>,
        workload: &str,
        resources: Resources<'_>,
    ) -> Result<Held<Envelope>, ApiError> {
        let (references, mut room) = (envelope.references(), MAX_DRAWN_BYTES);
        if references.len() > MAX_REFERENCES {
            let message =
                format!("`input` may refer to the items of {MAX_REFERENCES} responses; use `previous_response_id`");
            return Err(ApiError::invalid("input", message));
        }
        for id in &references {
            // Boxed, since every request would otherwise carry the room for a query.
            let Some(stored) = Box::pin(self.held_response(workload, id, resources)).await? else { continue };
            let size = least_parsed_bytes(stored.memory.bytes()) + envelope.memory.bytes();
            let job = move || draw_on(&mut envelope, stored, &mut room).map(|()| (envelope, room));
            (envelope, room) = resources.cpu.run_on_json(size, job).await?;
        }
        Ok(envelope)
    }

    pub async fn held_response(
        &self,
        workload: &str,
        id: &str,
        resources: Resources<'_>,
    ) -> Result<Option<Held<StoredResponse>>, ApiError> {
        // A workload with no room left is refused before anything is read.
        let mut memory = resources.hold_input(1)?;
        let Some(stored) = self.response(workload, id).await? else { return Ok(None) };
        memory.resize(stored.input.len() + stored.response.len())?;
        Ok(Some(Held { value: stored, memory }))
    }

    async fn response(&self, workload: &str, id: &str) -> Result<Option<StoredResponse>, ApiError> {
        let oldest = ago(self.catalog.get().await?.registry.responses.retention);
        self.ledger.response(workload, id, oldest).await.map_err(unavailable)
    }

    /// False if there was none.
    pub async fn delete_response(&self, workload: &str, id: &str) -> Result<bool, ApiError> {
        let oldest = ago(self.catalog.get().await?.registry.responses.retention);
        let was_there = self.ledger.delete_response(workload, id, oldest).await.map_err(unavailable)?;
        if was_there && self.room.is_short(workload, GUESSED_ANSWER_BYTES) {
            self.sweep_soon();
        }
        Ok(was_there)
    }

    /// With no room, a response goes unstored and says so. A client that relies on its being stored is refused.
    pub fn decide_on_storing(&self, envelope: &mut Envelope, workload: &str) -> Result<(), ApiError> {
        if !envelope.is_to_be_stored() {
            return Ok(());
        }
        if !self.catalog.now()?.registry.responses.store {
            envelope.forgo_storing();
        } else if let Err(refusal) = self.room.check(workload, GUESSED_ANSWER_BYTES) {
            if envelope.relies_on_storing() {
                return Err(refusal.at("store"));
            }
            envelope.forgo_storing();
        }
        Ok(())
    }

    /// Whether a batch may start on a line whose result is known to need `bytes`, or 0 if that is not known.
    pub async fn check_result_room(&self, workload: &str, bytes: u64) -> Result<(), ApiError> {
        let most = self.catalog.get().await?.registry.batches.max_bytes;
        if self.room.held(workload, &[StoredKind::Files, StoredKind::Results]) > most {
            return Err(over_max_storage(workload, most));
        }
        self.room.check(workload, (COPIES_OF_RESULT * bytes).max(GUESSED_ANSWER_BYTES))
    }

    /// A result that is larger than its line was let in for must be within the workload's share.
    pub fn take_result_room(&self, workload: &str, bytes: u64) -> Result<(), ApiError> {
        let claim = if bytes <= GUESSED_ANSWER_BYTES { Claim::Begun } else { Claim::New };
        self.room.take(workload, StoredKind::Results, bytes, claim)
    }

    pub async fn begin_upload(&self, workload: &str) -> Result<FileWriter, ApiError> {
        self.room.take_for_file(workload, LEAST_FILE_BYTES, Claim::New).await?;
        self.ledger.begin_file(workload, new_file_id()).await.map_err(unavailable)
    }

    pub async fn add_to_upload(&self, workload: &str, writer: &mut FileWriter, bytes: &[u8]) -> Result<(), ApiError> {
        self.room.take_for_file(workload, bytes.len() as u64, Claim::New).await?;
        writer.write(bytes).await.map_err(unavailable)
    }

    pub async fn file_retention(&self) -> Result<Duration, ApiError> {
        Ok(self.catalog.get().await?.registry.batches.retention)
    }

    pub async fn check_file_room(&self, workload: &str) -> Result<(), ApiError> {
        let most = self.catalog.get().await?.registry.batches.max_bytes;
        if self.ledger.file_bytes(workload).await.map_err(unavailable)? > most {
            return Err(over_max_storage(workload, most));
        }
        Ok(())
    }

    /// Runs for ever.
    pub async fn sweep(self: Arc<Self>) {
        self.catalog.loaded().await;
        while let Ok(registry) = self.catalog.now().map(|catalog| Arc::clone(&catalog.registry)) {
            let swept = async {
                self.ledger.sweep_files(Timestamp::now()).await?;
                self.ledger.sweep_batches(ago(registry.batches.retention)).await?;
                self.ledger.sweep_responses(ago(registry.responses.retention), registry.responses.max_bytes).await?;
                self.room.measure_all().await
            };
            if let Err(error) = swept.await {
                tracing::error!(%error, "cannot delete expired files and responses from the ledger");
            }
            sleep(LEAST_SWEEP_INTERVAL).await;
            let _ = timeout(SWEEP_INTERVAL, self.sweep_now.notified()).await;
        }
    }
}

fn draw_on(envelope: &mut Held<Envelope>, stored: Held<StoredResponse>, room: &mut usize) -> Result<(), ApiError> {
    let (StoredResponse { input, response, .. }, own_bytes) = (stored.value, envelope.memory.bytes());
    drop(stored.memory);
    envelope.memory.grow(parsed_bytes(input.as_bytes()) + parsed_bytes(response.as_bytes()))?;
    let drawn_bytes = envelope.value.draw_on(&Stored { input: parse(&input)?, response: parse(&response)? }, room)?;
    envelope.memory.resize(own_bytes + drawn_bytes)
}

fn over_max_storage(workload: &str, most: u64) -> ApiError {
    let message = format!(
        "the workload `{workload}` may keep {most} bytes of files; delete some, or raise `max_storage` under [batches]"
    );
    ApiError::new(ErrorKind::OverBudget, message)
}

/// The client is not told the cause, which may name a path.
pub fn unavailable(error: aloft_ledger::Error) -> ApiError {
    tracing::error!(%error, "the ledger cannot be used");
    ApiError::retryable(ErrorKind::LedgerUnavailable, "the gateway cannot use its database just now; its log says why")
}

pub fn parse(stored: &str) -> Result<serde_json::Value, ApiError> {
    let unreadable = |error| ApiError::new(ErrorKind::Internal, format!("what was stored cannot be read: {error}"));
    serde_json::from_str(stored).map_err(unreadable)
}

fn ago(time: Duration) -> Timestamp {
    Timestamp::now().checked_sub(time).unwrap_or(Timestamp::MIN)
}
