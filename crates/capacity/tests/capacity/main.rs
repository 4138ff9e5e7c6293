//! Traces, traffic, the simulator and the planner. Load tests are with the program's own tests.

mod models;
mod plan;
mod simulation;
mod traces;
mod traffic;

use std::path::Path;

use aloft_capacity::Scenario;

/// A worker that finishes about five requests of the default size a second.
const WORKER: &str = "step_ms = [[1, 20], [16, 30]]\nprompt_token_ms = 0.6\nbatch_sequences = 16\nbatch_tokens = 512\n";

/// With the file's name taken out of an error.
fn from_file<T>(content: impl AsRef<[u8]>, read: fn(&Path) -> anyhow::Result<T>) -> Result<T, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, content).unwrap();
    read(file.path()).map_err(|error| format!("{error:#}").replace(file.path().to_str().unwrap(), "FILE"))
}

fn scenario(text: &str) -> Scenario {
    from_file(text, Scenario::read).unwrap()
}

#[track_caller]
fn assert_near(found: f64, expected: f64, tolerance: f64) {
    assert!((found / expected - 1.0).abs() <= tolerance, "{found} is not near {expected}");
}
