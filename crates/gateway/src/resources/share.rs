//! One workload's part of the gateway.

use std::sync::Arc;

use aloft_types::{ApiError, ErrorKind, Priority};
use aloft_wire::{least_parsed_bytes, parsed_bytes};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::cpu::{Cpu, Turns};
use super::ledger_window::LedgerWindow;
use super::memory::{Account, Held, Hold, MemoryBudget, Purpose};

/// Of the connections that are accepted past `max_connections`.
const MAX_SPARE_CONNECTIONS: usize = 16;

pub struct Share {
    pub ledger: LedgerWindow,
    memory: Arc<Account>,
    live_turns: Turns,
    /// Its batches run on the nicest threads, so its live requests must not queue behind them.
    batch_turns: Turns,
    spare_connections: Arc<Semaphore>,
}

/// A workload's share, as one of its requests draws on it.
#[derive(Clone, Copy)]
pub struct Resources<'a> {
    pub cpu: Cpu<'a>,
    memory: &'a Arc<Account>,
    input: Purpose,
}

impl Share {
    pub fn new(budget: &Arc<MemoryBudget>) -> Self {
        Self {
            ledger: LedgerWindow::default(),
            memory: Account::new(budget),
            live_turns: Turns::new(),
            batch_turns: Turns::new(),
            spare_connections: Semaphore::new(MAX_SPARE_CONNECTIONS).into(),
        }
    }

    pub fn for_request(&self, priority: Priority) -> Resources<'_> {
        Resources { cpu: Cpu { turns: &self.live_turns, priority }, memory: &self.memory, input: Purpose::Request }
    }

    pub fn for_batch_line(&self) -> Resources<'_> {
        let cpu = Cpu { turns: &self.batch_turns, priority: Priority::Background };
        Resources { cpu, memory: &self.memory, input: Purpose::BatchLine }
    }

    pub fn memory_bytes(&self) -> usize {
        self.memory.held()
    }

    pub fn take_spare_connection(&self) -> Result<OwnedSemaphorePermit, ApiError> {
        Arc::clone(&self.spare_connections).try_acquire_owned().map_err(|_| {
            let message = "the gateway has as many connections as `max_connections` allows; try again shortly";
            ApiError::retryable(ErrorKind::QueueFull, message)
        })
    }
}

impl Resources<'_> {
    pub fn hold_input(self, bytes: usize) -> Result<Hold, ApiError> {
        let mut hold = self.memory.hold(self.input);
        hold.resize(bytes).map(|()| hold)
    }

    /// For memory that is already in use, or with 0 for an answer that has yet to grow.
    pub fn hold_answer(self, bytes: usize) -> Hold {
        let mut hold = self.memory.hold(Purpose::Answer);
        hold.force(bytes);
        hold
    }

    /// Has `read` parse a JSON text, if there is room for the result.
    pub async fn parse<T: Send + 'static>(
        self,
        json: Held<Vec<u8>>,
        read: impl FnOnce(&[u8]) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<Held<T>, ApiError> {
        let Held { value: json, mut memory } = json;
        let size = least_parsed_bytes(json.len());
        let job = move || {
            memory.resize(parsed_bytes(&json))?;
            Ok(Held { value: read(&json)?, memory })
        };
        self.cpu.run_on_json(size, job).await
    }
}
