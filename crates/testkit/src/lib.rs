//! Test support. Nothing in the product depends on this crate.

pub mod cloud;
pub mod http;
pub mod postgres;
pub mod reference;
pub mod scripted;
pub mod tiny;
pub mod upstream;
pub mod webhook;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use aloft_types::DeviceTime;
use aloft_types::TokenId;
use aloft_types::model::Speed;
use aloft_types::protocol::{Report, Sequence, Update};
use serde::de::DeserializeOwned;

/// A path within `tests/fixtures`.
pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> T {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// Polls until `find` has something. The limit is there to end a hung test, not to time anything.
#[track_caller]
pub fn eventually<T>(mut find: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(120);
    loop {
        if let Some(found) = find() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Sends a signal, such as `KILL`, to a process that the test has caused to start.
pub fn signal(pid: impl ToString, name: &str) -> bool {
    let mut kill = std::process::Command::new("sh");
    kill.args(["-c", r#"kill -s "$0" "$1""#, name, &pid.to_string()]).output().unwrap().status.success()
}

/// With [`ticking_clock`], a step of many rows seems to take no longer than a step of one. So every draft is worth its row.
pub const CHEAP_ROWS: Speed =
    Speed { per_input_token: Duration::from_millis(1), per_output_token: Duration::from_secs(1) };

/// Each reading is a second later than the last.
pub fn ticking_clock() -> impl Fn() -> Instant + Send {
    let now = std::cell::Cell::new(Instant::now());
    move || now.replace(now.get() + Duration::from_secs(1))
}

/// How many tokens were drafted, and how many of them were accepted.
pub fn drafts(report: &Report) -> (usize, usize) {
    let mut total = DeviceTime::default();
    for (_, update) in report {
        if let Update::Used(time) = update {
            total += *time;
        }
    }
    (total.drafted_tokens, total.accepted_tokens)
}

/// A greedy sequence with no end token.
pub fn sequence(id: u64, prompt: &[TokenId], max_tokens: usize) -> Sequence {
    Sequence { model: "m".into(), ..Sequence::greedy(id, prompt, max_tokens) }
}
