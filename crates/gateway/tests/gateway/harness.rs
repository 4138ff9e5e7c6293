use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Once};
use std::time::Duration;

use aloft_gateway::{Catalog, Gateway, Loaded, Notifier, ServedModel, WorkerLink};
use aloft_ledger::Ledger;
use aloft_registry::Registry;
use aloft_testkit::http::{Client, Reply};
use aloft_testkit::scripted::{Controls, Scripted};
use aloft_testkit::webhook::Webhook;
use aloft_testkit::{eventually, tiny};
use aloft_text::ModelText;
use aloft_types::model::Speed;
use aloft_types::protocol::Command;
use aloft_worker::{Engine, Worker};
use parking_lot::Mutex;
use serde_json::{Value, json};
use sqlx::{Connection, SqliteConnection};
use tempfile::TempDir;

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
/// The model's context, and all that its KV cache holds.
pub const CONTEXT: usize = 512;

/// The pool costs a dollar a second, so before any request has ended, the gateway expects a token to
/// cost a tenth of a cent.
const SPEED: Speed = Speed { per_input_token: Duration::from_millis(1), per_output_token: Duration::from_millis(1) };
const ADMIN_KEY: &str = "the-admin-key";

static LOG: Mutex<Vec<Value>> = Mutex::new(Vec::new());

pub struct Server {
    pub client: Client,
    pub admin: Client,
    pub webhook: Webhook,
    gateway: Arc<Gateway>,
    registry: Registry,
    /// Those of each model that was loaded, in order.
    controls: Mutex<Vec<Controls>>,
    /// Commands that the worker has been handed.
    commands: Arc<Mutex<Vec<Command>>>,
    runtime: tokio::runtime::Runtime,
    data_dir: Arc<TempDir>,
}

impl Server {
    pub fn babbling(settings: &str) -> Self {
        Self::start(Scripted::babbling(), settings)
    }

    pub fn start(model: Scripted, settings: &str) -> Self {
        let server = Self::unloaded(settings);
        server.load(model, "fp_first");
        server
    }

    /// `settings` is TOML that continues the table of the model `m`.
    pub fn unloaded(settings: &str) -> Self {
        Self::on(Arc::new(TempDir::new().unwrap()), settings)
    }

    /// Shuts down, and starts again on the same ledger.
    pub fn restarted(self, settings: &str) -> Self {
        assert!(self.close());
        let server = Self::on(self.data_dir, settings);
        server.load(Scripted::babbling(), "fp_first");
        server
    }

    pub fn close(&self) -> bool {
        self.runtime.block_on(self.gateway.close())
    }

    fn on(data_dir: Arc<TempDir>, settings: &str) -> Self {
        static LOGGING: Once = Once::new();
        LOGGING.call_once(|| tracing_subscriber::fmt().json().flatten_event(true).with_writer(|| LogLine).init());
        // The pool's name tells this server's log lines from those of other tests.
        static SERVERS: AtomicUsize = AtomicUsize::new(0);
        let pool = format!("[pools.test{}]", SERVERS.fetch_add(1, Ordering::Relaxed));
        let price = if settings.contains("# no price") { "" } else { "hourly_usd = 3600" };
        let text = format!("{pool}\n{price}\n[models.m]\nsource = 'unused'\naliases = ['org/alias']\n{settings}");
        let registry = Registry::parse(&text, Path::new("models.toml")).unwrap();

        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let (client, webhook) = (Client::new(listener.local_addr().unwrap()), Webhook::start());
        let notifier = Notifier::webhook(webhook.url.clone()).unwrap();
        let ledger = runtime.block_on(Ledger::open(data_dir.path())).unwrap();
        let gateway = runtime.block_on(Gateway::start(&registry, ledger, ADMIN_KEY, notifier)).unwrap();
        let (serving, settings) = (Arc::clone(&gateway), registry.server.clone());
        runtime.spawn(
            async move { aloft_gateway::serve(serving, &settings, listener, std::future::pending::<()>()).await },
        );
        let (admin, controls, commands) = (client.with_key(ADMIN_KEY), Mutex::default(), Arc::default());
        Self { client, admin, webhook, gateway, registry, controls, commands, runtime, data_dir }
    }

    pub fn load(&self, model: Scripted, fingerprint: &str) {
        let settings = self.registry.models[0].clone();
        let (link, mut end) = WorkerLink::channel(self.registry.pool.name.clone(), self.registry.pool.clone());
        self.controls.lock().push(model.controls());
        let mut worker = Worker::default();
        worker.add("m", Engine::new(Box::new(model), settings.batch, CONTEXT / 16));

        let (forward, forwarded) = std::sync::mpsc::channel();
        let (commands, seen) = (std::mem::replace(&mut end.commands, forwarded), Arc::clone(&self.commands));
        std::thread::spawn(move || {
            commands
                .into_iter()
                .try_for_each(|command| forward.send(command.clone()).map(|()| seen.lock().push(command)))
        });
        std::thread::spawn(move || worker.run(&end.commands, |report| end.deliver(report)));

        let text = ModelText::load(tiny::folder(&json!({}), 0).path()).unwrap();
        let loaded = Loaded {
            text,
            vocabulary: tiny::VOCABULARY,
            context: CONTEXT,
            fingerprint: fingerprint.into(),
            speed: SPEED,
        };
        let served = ServedModel::new(settings, loaded, link);
        self.gateway.publish(Catalog::new(vec![served]));
    }

    pub fn model(&self) -> Controls {
        self.controls.lock().last().unwrap().clone()
    }

    pub fn chat(&self, changes: Value) -> Reply {
        self.client.post(CHAT, &chat(changes))
    }

    pub fn complete(&self, changes: Value) -> Reply {
        self.client.post(COMPLETIONS, &completion(changes))
    }

    /// A client with a new key.
    pub fn client_of(&self, workload: &str) -> Client {
        self.client
            .with_key(self.admin.post("/admin/keys", &json!({ "workload": workload })).ok()["key"].as_str().unwrap())
    }

    /// Runs SQL on the ledger's file, and returns the first column.
    pub fn sql(&self, statement: &'static str) -> Vec<String> {
        self.runtime.block_on(async {
            let mut connection =
                SqliteConnection::connect(&self.data_dir.path().join("aloft.db").to_string_lossy()).await.unwrap();
            sqlx::query_scalar(statement).fetch_all(&mut connection).await.unwrap()
        })
    }

    /// Requests that have reached the worker.
    pub fn generations(&self) -> usize {
        self.commands.lock().iter().filter(|command| matches!(command, Command::Start(_))).count()
    }

    pub fn await_generations(&self, count: usize) {
        eventually(|| (self.generations() >= count).then_some(()));
    }

    pub fn await_cancel(&self) {
        eventually(|| self.commands.lock().iter().any(|command| matches!(command, Command::Cancel(_))).then_some(()));
    }

    /// Waits for this server to have logged `count` requests.
    pub fn log(&self, count: usize) -> Vec<Value> {
        eventually(|| {
            let own: Vec<_> =
                LOG.lock().iter().filter(|line| line["worker"] == self.registry.pool.name).cloned().collect();
            (own.len() >= count).then_some(own)
        })
    }
}

pub fn chat(changes: Value) -> Value {
    tiny::merged(json!({ "model": "m", "messages": [{ "role": "user", "content": "hi" }], "temperature": 0 }), &changes)
}

pub fn completion(changes: Value) -> Value {
    tiny::merged(json!({ "model": "m", "prompt": "hi", "temperature": 0 }), &changes)
}

struct LogLine;

impl std::io::Write for LogLine {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        LOG.lock().push(serde_json::from_slice(line)?);
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// Whether any server has logged such a line.
pub fn logged(wanted: impl Fn(&Value) -> bool) -> bool {
    LOG.lock().iter().any(wanted)
}
