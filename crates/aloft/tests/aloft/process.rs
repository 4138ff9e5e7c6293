use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use aloft_testkit::http::Client;
use aloft_testkit::tiny;
use serde_json::{Value, json};
use tempfile::TempDir;

pub const POOL: &str = "[pools.local]\nhourly_usd = 0.1\nmemory = '64 MiB'\nthreads = 1\nkernels = 'portable'\n";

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

pub fn aloft(folder: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_aloft"));
    command
        .current_dir(folder)
        .args(arguments)
        .env("HF_HUB_OFFLINE", "1")
        .env_remove("ALOFT_LOG")
        .env_remove("ALOFT_ADMIN_KEY");
    command
}

/// `aloft serve` on a free port. It is killed when dropped.
pub struct Serving {
    pub client: Client,
    pub child: Child,
}

impl Serving {
    pub fn start(folder: &Path, arguments: &[&str]) -> Self {
        let mut child = aloft(folder, &["serve", "--listen", "127.0.0.1:0"])
            .args(arguments)
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut log = BufReader::new(child.stderr.take().unwrap()).lines().map_while(Result::ok);
        let url = log.find_map(|line| {
            let line: Value = serde_json::from_str(&line).unwrap_or_else(|_| panic!("{line}"));
            line["url"].as_str().map(str::to_owned)
        });
        std::thread::spawn(|| log.count());
        let address = url.unwrap().trim_start_matches("http://").trim_end_matches("/v1").parse().unwrap();
        Self { client: Client::new(address), child }
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
