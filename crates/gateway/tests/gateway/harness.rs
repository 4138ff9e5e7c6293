use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Once};
use std::time::Duration;

use aloft_checkpoint::{Checkpoint, Hub, Manifest};
use aloft_fleet::provider::Provider;
use aloft_fleet::{DeploymentInfo, Sizing};
use aloft_gateway::{Gateway, ModelInfo, Notifier, ResolvedRegistry, Setup};
use aloft_ledger::Ledger;
use aloft_registry::Registry;
use aloft_testkit::http::{Client, Reply};
use aloft_testkit::scripted::{Controls, Scripted};
use aloft_testkit::webhook::Webhook;
use aloft_testkit::{eventually, tiny};
use aloft_text::ModelText;
use aloft_types::model::{Model, Speed};
use aloft_types::protocol::{Command, Hello, Message, Sequence};
use aloft_types::{Capabilities, Kernels, Pool, Source};
use aloft_worker::{GpuMonitor, Loader, Worker};
use parking_lot::Mutex;
use serde_json::{Value, json};
use sqlx::{Connection, SqliteConnection};
use tempfile::TempDir;

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
/// The model's context, and all that its KV cache holds.
pub const CONTEXT: usize = 512;
/// In a server's settings, it makes room for the default tool prompt, a byte to a token.
pub const ROOMY: &str = "context = 4096\nkv_cache = '4608 KiB'\n";

/// The pool costs a dollar a second, so before any request has ended, the gateway expects a token to
/// cost a tenth of a cent.
const SPEED: Speed = Speed { per_input_token: Duration::from_millis(1), per_output_token: Duration::from_millis(1) };
const ADMIN_KEY: &str = "the-admin-key";
pub const METRICS_KEY: &str = "the-metrics-key";

static LOG: Mutex<Vec<Value>> = Mutex::new(Vec::new());

/// While this is locked, a reload that has the pool `slow` holds up the control plane. The other counts such reloads.
pub static SLOW_PROVIDER: Mutex<()> = Mutex::new(());
pub static PROVIDERS_ASKED: AtomicUsize = AtomicUsize::new(0);

type NextModel = Arc<Mutex<Option<Scripted>>>;

pub struct Server {
    pub client: Client,
    pub admin: Client,
    pub webhook: Webhook,
    gateway: Gateway,
    ledger: Ledger,
    registry: Registry,
    /// Those of each model that was loaded, in order.
    controls: Mutex<Vec<Controls>>,
    /// What the worker loads next.
    next_model: NextModel,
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
        server.load(model, 0);
        server
    }

    /// `settings` is TOML that continues the table of the model `m`.
    pub fn unloaded(settings: &str) -> Self {
        Self::on(Arc::new(TempDir::new().unwrap()), None, settings)
    }

    /// The embedded worker has this much memory, and `m` has no fixed context or KV cache.
    pub fn with_memory(bytes: u64, settings: &str) -> Self {
        let server = Self::on(Arc::new(TempDir::new().unwrap()), Some(bytes), settings);
        server.load(Scripted::babbling(), 0);
        server
    }

    /// Shuts down, and starts again on the same ledger.
    pub fn restarted(self, settings: &str) -> Self {
        assert!(self.close());
        let server = Self::on(self.data_dir, None, settings);
        server.load(Scripted::babbling(), 0);
        server
    }

    pub fn close(&self) -> bool {
        self.runtime.block_on(self.gateway.close(false))
    }

    fn on(data_dir: Arc<TempDir>, memory_bytes: Option<u64>, settings: &str) -> Self {
        static LOGGING: Once = Once::new();
        LOGGING.call_once(|| tracing_subscriber::fmt().json().flatten_event(true).with_writer(|| LogLine).init());
        // The pool's name tells this server's log lines from those of other tests.
        static SERVERS: AtomicUsize = AtomicUsize::new(0);
        let pool = format!("[pools.test{}]", SERVERS.fetch_add(1, Ordering::Relaxed));
        let price = if settings.contains("# no price") { "" } else { "hourly_usd = 3600" };
        let room = format!("context = {CONTEXT}\nkv_cache = '108 KiB'");
        // Many tests count steps.
        let model = format!(
            "source = 'unused'\nspeculation = 'off'\naliases = ['org/alias']\n{}",
            if settings.contains(ROOMY) || memory_bytes.is_some() { "" } else { &room }
        );
        let memory = memory_bytes.map(|bytes| format!("memory = '{bytes} B'")).unwrap_or_default();
        let text = format!("{pool}\n{price}\n{memory}\n[models.m]\n{model}\n{settings}");
        let registry = Registry::parse(&text, Path::new("models.toml")).unwrap();

        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let (client, webhook) = (Client::new(listener.local_addr().unwrap()), Webhook::start());
        let notifier = Notifier::webhook(webhook.url.clone()).unwrap();
        let ledger = runtime.block_on(Ledger::open(data_dir.path())).unwrap();
        let ledger = runtime.block_on(ledger.claim_journal(registry.journal)).unwrap();
        let metrics_key = Some(METRICS_KEY.into());
        let setup =
            Setup { admin_key: ADMIN_KEY.into(), metrics_key, notifier, leadership: Default::default(), adviser: None };
        let gateway = runtime.block_on(Gateway::start(&registry, ledger.clone(), setup)).unwrap();
        let server = aloft_gateway::Server::new(&registry.server).unwrap();
        gateway.serve_on(&server);
        runtime.spawn(server.run(listener, std::future::pending::<()>()));
        let (admin, controls, commands) = (client.with_key(ADMIN_KEY), Mutex::default(), Arc::default());
        Self {
            client,
            admin,
            webhook,
            gateway,
            ledger,
            registry,
            controls,
            next_model: NextModel::default(),
            commands,
            runtime,
            data_dir,
        }
    }

    /// The first call starts the fleet, and later ones swap. Models with one `seed` have the same files.
    pub fn load(&self, model: Scripted, seed: u64) {
        let folder = tiny::folder(&json!({ "max_position_embeddings": 4096 }), seed);
        tiny::write_json(folder.path(), "generation_config.json", &json!({ "temperature": 0.5, "top_k": 20 }));
        let source = Source::Folder(folder.path().into());
        let manifest = || Manifest::of(&source, &Hub::from_env()).unwrap();
        let architectures =
            vec![Checkpoint::describe(&source, &Hub::from_env()).unwrap().into(); self.registry.models.len()];
        let sizing = Sizing::new(&self.registry, architectures).unwrap();
        let describe = |settings: &aloft_registry::Model| {
            let manifest = manifest();
            let text = ModelText::new(&manifest.text_origin, &manifest.text, ModelInfo::overrides(settings)).unwrap();
            Arc::new(ModelInfo { text: Some(text), manifest, draft: None })
        };
        let models = self.registry.models.iter().map(describe).collect();
        let resolved = ResolvedRegistry { registry: self.registry.clone(), sizing, models, adapters: Vec::new() };
        self.controls.lock().push(model.controls());
        *self.next_model.lock() = Some(model);
        if self.controls.lock().len() > 1 {
            return self.runtime.block_on(self.gateway.swap(resolved)).unwrap();
        }
        let (url, data_dir) = (format!("http://{}", self.client.address), self.data_dir.path().into());
        let site = DeploymentInfo {
            deployment: "test".into(),
            join_urls: vec![url.clone()],
            local_urls: vec![url],
            leadership: Default::default(),
            secret: ADMIN_KEY.into(),
            data_dir,
        };
        let catalog = self.runtime.block_on(self.gateway.prepare(resolved, site, no_provider)).unwrap();

        let (mut hello, worker) = worker_loading(vec![Arc::clone(&self.next_model)], None);
        hello.memory_bytes = self.registry.pools[0].hardware.memory_bytes.unwrap_or(hello.memory_bytes);
        let (worker, seen) = (Arc::new(worker), Arc::clone(&self.commands));
        let obedient = Arc::clone(&worker);
        let obey = move |command: Command| {
            obedient.obey(command.clone());
            seen.lock().push(command);
        };
        let session = self.runtime.block_on(catalog.embed(hello, obey)).unwrap();
        worker.connect(Box::new(move |message| match message {
            Message::Loaded { model, .. } => {
                session.deliver(Message::Loaded { model, speed: SPEED, engine: None, times: Default::default() })
            }
            message => session.deliver(message),
        }));
        self.runtime.block_on(async {
            self.gateway.publish(catalog).await;
            self.gateway.started().await;
        });
    }

    pub fn model(&self) -> Controls {
        self.controls.lock().last().unwrap().clone()
    }

    pub fn status(&self) -> Value {
        self.admin.get("/admin/status").ok()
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
            // Some tests have made the ledger fail.
            let _ = self.ledger.catch_up().await;
            sqlx::query_scalar(statement).fetch_all(&mut self.connect().await).await.unwrap()
        })
    }

    /// Nothing can be written to the ledger until this is dropped.
    pub fn lock_ledger(&self) -> SqliteConnection {
        self.runtime.block_on(async {
            let mut connection = self.connect().await;
            sqlx::query("BEGIN IMMEDIATE").execute(&mut connection).await.unwrap();
            connection
        })
    }

    async fn connect(&self) -> SqliteConnection {
        SqliteConnection::connect(&self.data_dir.path().join("aloft.db").to_string_lossy()).await.unwrap()
    }

    /// A model that reasons, says `script`, and has room for tools.
    pub fn saying(script: &str, settings: &str) -> Self {
        Self::start(Scripted::saying(&tiny::bytes(script)), &format!("{ROOMY}reasoning = true\n{settings}"))
    }

    /// Each sequence that has reached the worker.
    pub fn sequences(&self) -> Vec<Sequence> {
        let started =
            |command: &Command| if let Command::Start(sequences) = command { sequences.clone() } else { Vec::new() };
        self.commands.lock().iter().flat_map(started).collect()
    }

    /// The latest, with each special token as a bar.
    pub fn prompt(&self) -> String {
        self.sequences()
            .pop()
            .unwrap()
            .prompt
            .iter()
            .map(|&token| char::from(u8::try_from(token).unwrap_or(b'|')))
            .collect()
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
        let pool = format!("{}-", self.registry.pools[0].name);
        eventually(|| {
            let own: Vec<_> = LOG
                .lock()
                .iter()
                .filter(|line| line["worker"].as_str().is_some_and(|worker| worker.starts_with(&pool)))
                .cloned()
                .collect();
            (own.len() >= count).then_some(own)
        })
    }
}

fn no_provider(pool: &Pool, _: &DeploymentInfo) -> Option<Arc<dyn Provider>> {
    if pool.name == "slow" {
        PROVIDERS_ASKED.fetch_add(1, Ordering::SeqCst);
        drop(SLOW_PROVIDER.lock());
    }
    None
}

/// A machine with a device for each of `models`, which it loads whichever model it is asked for.
pub fn worker_with(models: Vec<Scripted>, gauge: Option<GpuMonitor>) -> (Hello, Worker) {
    worker_loading(models.into_iter().map(|model| Arc::new(Mutex::new(Some(model)))).collect(), gauge)
}

fn worker_loading(models: Vec<NextModel>, gauge: Option<GpuMonitor>) -> (Hello, Worker) {
    let (device, devices) = ("test".into(), models.len());
    let hello = Hello {
        version: Some(aloft_types::protocol::ALOFT_VERSION.into()),
        device,
        devices,
        memory_bytes: 64 << 20,
        threads: 1,
        kernels: Kernels::Portable,
        arithmetic: 1,
        capabilities: Capabilities::all(),
    };
    let loader = |next: NextModel| -> Loader {
        Arc::new(move |_, _| Ok(Box::new(next.lock().clone().unwrap()) as Box<dyn Model>))
    };
    (hello, Worker::spawn(models.into_iter().map(loader).collect(), None, gauge).unwrap())
}

pub fn chat(changes: Value) -> Value {
    tiny::merged(json!({ "model": "m", "messages": [{ "role": "user", "content": "hi" }], "temperature": 0 }), &changes)
}

/// A call to the tool `f`, as the default prompt teaches it.
pub fn call(arguments: &str) -> String {
    format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {arguments}}}\n</tool_call>")
}

/// An object with one boolean, `on`.
pub fn flag_schema() -> Value {
    json!({ "type": "object", "properties": { "on": { "type": "boolean" } }, "required": ["on"] })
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
