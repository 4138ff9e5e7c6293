use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use aloft_testkit::http::Client;
use aloft_testkit::{eventually, signal, tiny};
use serde_json::{Value, json};
use sqlx::{Connection, SqliteConnection};
use tempfile::TempDir;

pub const POOL: &str = "[pools.local]\nhourly_usd = 0.1\nmemory = '64 MiB'\nthreads = 1\nkernels = 'portable'\n";

/// Workers that a failed test leaves behind end themselves.
pub const WORKERS: &str = "threads = 1\norphan_timeout = '20s'\n";

/// A tiny model's folder, with a `models.toml` in it.
pub fn project(registry: &str) -> TempDir {
    let folder = tiny::folder(&json!({}), 0);
    std::fs::write(folder.path().join("models.toml"), registry).unwrap();
    folder
}

/// The standard output of a command that must succeed.
#[track_caller]
pub fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn json_of(folder: &Path, arguments: &[&str]) -> Value {
    serde_json::from_str(&stdout(aloft(folder, arguments).arg("--json"))).unwrap()
}

/// The first column of a query on a stopped gateway's ledger.
pub fn sql(folder: &Path, query: &'static str) -> Vec<String> {
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let mut ledger = SqliteConnection::connect(&folder.join(".aloft/aloft.db").to_string_lossy()).await.unwrap();
        sqlx::query_scalar(query).fetch_all(&mut ledger).await.unwrap()
    })
}

pub fn aloft(folder: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_aloft"));
    command
        .current_dir(folder)
        .args(arguments)
        .env("HF_HUB_OFFLINE", "1")
        .env_remove("ALOFT_CONFIG")
        .env_remove("ALOFT_LOG")
        .env_remove("ALOFT_JOIN_TOKEN")
        .env_remove("ALOFT_ADMIN_KEY");
    command
}

/// `aloft serve` on a free port. It is killed when dropped.
pub struct Serving {
    pub client: Client,
    pub admin: Client,
    pub child: Child,
}

impl Serving {
    pub fn start(folder: &Path, arguments: &[&str]) -> Self {
        Self::on("127.0.0.1:0", folder, arguments)
    }

    /// Kills it, lets `meanwhile` happen, and starts it again at the same address.
    pub fn restart(self, folder: &Path, meanwhile: impl FnOnce()) -> Self {
        let address = self.client.address.to_string();
        drop(self);
        meanwhile();
        Self::on(&address, folder, &[])
    }

    /// The workers that are in `state`, once there are `count` of them.
    pub fn workers(&self, state: &str, count: usize) -> Vec<Value> {
        eventually(|| Some(self.workers_now(state)).filter(|workers| workers.len() == count))
    }

    pub fn workers_now(&self, state: &str) -> Vec<Value> {
        let status = self.admin.get("/admin/status").ok();
        status["workers"].as_array().unwrap().iter().filter(|worker| worker["state"] == state).cloned().collect()
    }

    /// The reason for each decision of one kind, newest first.
    pub fn decided(&self, action: &str) -> Vec<String> {
        let status = self.admin.get("/admin/status").ok();
        let decisions = status["decisions"].as_array().unwrap().iter().filter(|decision| decision["action"] == action);
        decisions.map(|decision| decision["reason"].as_str().unwrap().to_owned()).collect()
    }

    /// Shuts it down cleanly, which ends its `process` workers too.
    pub fn stop(mut self) {
        assert!(signal(self.child.id(), "TERM") && self.child.wait().unwrap().success());
    }

    fn on(address: &str, folder: &Path, arguments: &[&str]) -> Self {
        let mut child =
            aloft(folder, &["serve", "--listen", address]).args(arguments).stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(child.stderr.take().unwrap()).lines().map_while(Result::ok);
        let url = log.find_map(|line| {
            let line: Value = serde_json::from_str(&line).unwrap_or_else(|_| panic!("{line}"));
            line["url"].as_str().map(str::to_owned)
        });
        std::thread::spawn(|| log.count());
        let address = url.unwrap().trim_start_matches("http://").trim_end_matches("/v1").parse().unwrap();
        let (client, key) = (Client::new(address), std::fs::read_to_string(folder.join(".aloft/admin.key")).unwrap());
        Self { admin: client.with_key(key.trim()), client, child }
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
