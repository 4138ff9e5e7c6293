//! The batches that are unfinished, and what they need of the gateway.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use aloft_ledger::{Batch, Error, Ledger};
use aloft_wire::{Endpoint, batch};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::input::Input;
use super::lanes::Lanes;
use super::progress::Progress;
use crate::accounts::Accounts;
use crate::metering::Metering;
use crate::pipeline::Pipeline;
use crate::tasks::TaskGroup;

/// Once validated, an input is read at the highest `max_body` there can be, in case that has been lowered.
const VALID_LINE_BYTES: usize = 1 << 30;

pub struct Batches {
    pub(super) pipeline: Arc<Pipeline>,
    pub(super) ledger: Ledger,
    pub(super) accounts: Arc<Accounts>,
    pub(super) metering: Arc<Metering>,
    pub(super) tasks: TaskGroup,
    pub(super) unfinished: Mutex<BTreeMap<String, Arc<Unfinished>>>,
    pub(super) lanes: Lanes,
    /// For each workload, held while a whole input is read. That takes a core.
    pub(super) reading: Mutex<HashMap<String, Arc<tokio::sync::Mutex<()>>>>,
    /// Brings the next report to the fleet forward.
    pub(super) changed: Notify,
}

pub(super) struct Unfinished {
    /// As it was when its task began.
    pub batch: Batch,
    pub reading: Arc<tokio::sync::Mutex<()>>,
    pub cancelled: watch::Sender<bool>,
    pub progress: Mutex<Progress>,
}

impl Batches {
    pub fn new(pipeline: Arc<Pipeline>, accounts: Arc<Accounts>, metering: Arc<Metering>, tasks: TaskGroup) -> Self {
        Self {
            ledger: pipeline.storage.ledger.clone(),
            pipeline,
            accounts,
            metering,
            tasks,
            unfinished: Mutex::default(),
            lanes: Lanes::default(),
            reading: Mutex::default(),
            changed: Notify::new(),
        }
    }

    pub(super) async fn open_input(&self, batch: &Batch) -> Result<Input, Error> {
        let limit = self.pipeline.catalog.now().ok().filter(|_| batch.in_progress_at.is_none());
        let limit = limit.map_or(VALID_LINE_BYTES, |catalog| catalog.registry.server.max_body_bytes as usize);
        let endpoint = batch::endpoint(&batch.endpoint).unwrap_or(Endpoint::Chat);
        Ok(Input::new(self.ledger.read_file(&batch.input_file).await?, endpoint, limit))
    }
}
