//! transformers, on the same files and the same device.

use std::io::{Read, Seek};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use aloft_models::Processor;
use aloft_types::Span;
use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::trials::ANSWER_TOKENS;

const LIMIT: Duration = Duration::from_secs(10 * 60);

pub fn measure(
    python: &Path,
    folder: &Path,
    processor: &Processor,
    sequences: &[usize],
    prompt_tokens: usize,
) -> Result<Value> {
    let job = json!({
        "folder": folder,
        "device": processor.card().map_or("cpu".into(), |card| format!("cuda:{}", card.index)),
        "sequences": sequences,
        "prompt_tokens": prompt_tokens,
        "answer_tokens": ANSWER_TOKENS,
    });
    tracing::info!("timing transformers, if it is installed");
    // A file cannot fill up and stall it, as a pipe could.
    let mut printed = tempfile::tempfile()?;
    let mut command = Command::new(python);
    command.args(["-c", include_str!("peer.py"), &job.to_string()]).env("HF_HUB_OFFLINE", "1");
    command.stdin(Stdio::null()).stdout(printed.try_clone()?).stderr(printed.try_clone()?);
    let (mut child, started) =
        (command.spawn().with_context(|| format!("cannot run {}", python.display()))?, Instant::now());
    while child.try_wait()?.is_none() {
        if started.elapsed() > LIMIT {
            child.kill().and_then(|()| child.wait())?;
            bail!("it took more than {}", Span(LIMIT));
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    let mut text = String::new();
    printed.rewind().and_then(|()| printed.read_to_string(&mut text))?;
    let result = text.lines().rev().find_map(|line| serde_json::from_str::<Value>(line).ok().filter(Value::is_object));
    result.with_context(|| text.trim().lines().last().unwrap_or("it printed nothing").to_owned())
}
