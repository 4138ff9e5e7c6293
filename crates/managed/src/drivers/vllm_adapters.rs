//! Telling vLLM of each LoRA adapter, when a job first needs it. vLLM itself then keeps the latest in its slots.

use std::collections::HashMap;
use std::sync::Arc;

use aloft_types::AdapterSlots;
use aloft_types::protocol::{ADAPTER_FAILED, Ending};
use parking_lot::Mutex;
use serde_json::json;
use tokio::process::Command;
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;

use crate::client::Client;
use crate::driver::{Flags, Job, Setup};
use crate::host::AdapterLocator;

pub struct Adapters {
    locate: AdapterLocator,
    /// By id. Each is set once vLLM knows it by that name.
    known: Mutex<HashMap<Arc<str>, Arc<OnceCell<()>>>>,
}

impl Adapters {
    pub fn prepare(setup: &Setup<'_>, command: &mut Command) -> Self {
        if let Some(AdapterSlots { count, rank }) = setup.launch.adapter_slots {
            // vLLM warns against this route on an open port. Only the worker can reach its socket.
            command.env("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1").arg("--enable-lora");
            command.flag("--max-loras", Some(count)).flag("--max-lora-rank", Some(rank));
        }
        Self { locate: Arc::clone(setup.locate_adapter), known: Mutex::default() }
    }

    /// The `model` for a job's request. `None` for the base.
    pub async fn model_for(&self, client: &Client, job: &Job) -> Result<Option<Arc<str>>, Ending> {
        let Some(adapter) = &job.sequence.adapter else { return Ok(None) };
        let load = async || {
            let (locate, own) = (Arc::clone(&self.locate), Arc::clone(adapter));
            let folder =
                spawn_blocking(move || locate(&own.files)).await.unwrap_or_else(|error| Err(error.to_string()));
            let folder = folder.map_err(|problem| Ending::BadSequence(format!("{ADAPTER_FAILED}: {problem}")))?;
            // A job that was cancelled meanwhile may have loaded it already.
            let body = json!({ "lora_name": adapter.id, "lora_path": folder, "load_inplace": true });
            client.tell("/v1/load_lora_adapter", job.id, &body).await
        };
        let known = Arc::clone(self.known.lock().entry(Arc::clone(&adapter.id)).or_default());
        known.get_or_try_init(load).await.map(|()| Some(Arc::clone(&adapter.id)))
    }
}
