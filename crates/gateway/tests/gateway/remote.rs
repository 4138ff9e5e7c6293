//! Scripted workers that join over the real WebSocket.

use std::thread::JoinHandle;

use aloft_link::Introduction;
use aloft_testkit::eventually;
use aloft_testkit::scripted::{Controls, Scripted};
use aloft_types::Capabilities;
use aloft_types::protocol::Hello;
use aloft_worker::GpuMonitor;
use aloft_worker::remote::{ExitReason, JoinConfig, work};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use crate::harness::{Server, worker_with};

/// The embedded worker is left with no model to serve.
pub const POOLS: &str = "pools = ['owned', 'spot']\n[cache]\nsize = 0\n\
    [pools.owned]\nprovider = 'manual'\nhourly_usd = 3600\n[pools.spot]\nprovider = 'manual'\ntier = 'spot'\nhourly_usd = 360\n";

pub struct Remote {
    pub model: Controls,
    pub notice: Option<oneshot::Sender<()>>,
    pub thread: JoinHandle<ExitReason>,
}

impl Remote {
    pub fn join(server: &Server, pool: &str) -> Self {
        Self::join_with(server, pool, Capabilities::all())
    }

    pub fn join_with(server: &Server, pool: &str, capabilities: Capabilities) -> Self {
        let ready = || server.status()["models"][0]["replicas"].as_u64().unwrap();
        let before = ready();
        let remote = Self::start(server, pool, &token(server, pool), vec![Scripted::babbling()], None, capabilities);
        eventually(|| (ready() > before).then_some(()));
        remote
    }

    pub fn dial(server: &Server, pool: &str, token: &Value) -> Self {
        Self::dial_with(server, pool, token, vec![Scripted::babbling()], None)
    }

    pub fn dial_with(
        server: &Server,
        pool: &str,
        token: &Value,
        models: Vec<Scripted>,
        gpus: Option<GpuMonitor>,
    ) -> Self {
        Self::start(server, pool, token, models, gpus, Capabilities::all())
    }

    fn start(
        server: &Server,
        pool: &str,
        token: &Value,
        models: Vec<Scripted>,
        gpus: Option<GpuMonitor>,
        capabilities: Capabilities,
    ) -> Self {
        let introduction =
            Introduction { pool: pool.into(), instance: "box".into(), process: fastrand::u64(..).to_string() };
        let (gateway, token) = (format!("http://{}", server.client.address), token["key"].as_str().unwrap().into());
        let config = JoinConfig {
            gateways: vec![gateway],
            token,
            introduction,
            orphan_timeout: None,
            max_lifetime: None,
            metadata_url: None,
            health_file: None,
        };
        let (notice, noticed) = oneshot::channel();
        let (controls, models) = (models[0].controls(), Mutex::new(Some(models)));
        let thread = std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            let start = |_| {
                let (hello, worker) = worker_with(models.lock().take().unwrap(), gpus.clone());
                Ok((Hello { capabilities, ..hello }, worker))
            };
            runtime.block_on(work(&config, &start, async { _ = noticed.await }))
        });
        Self { model: controls, notice: Some(notice), thread }
    }

    pub fn failure(self) -> String {
        match self.thread.join().unwrap() {
            ExitReason::Failed(reason) => reason,
            reason => panic!("{reason:?}"),
        }
    }
}

pub fn token(server: &Server, pool: &str) -> Value {
    server.admin.post("/admin/keys", &json!({ "pool": pool })).ok()
}
