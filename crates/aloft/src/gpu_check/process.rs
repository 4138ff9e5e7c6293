//! Runs the check's stages within their time, and gathers what their processes print.

use std::cell::{Cell, RefCell};
use std::process::Stdio;
use std::time::{Duration, Instant};

use aloft_types::Span;
use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};
use tokio::process::{Child, Command};

use super::report::Report;
use super::text;
use crate::output::printable;

/// A stage that hangs may take one of this many parts of the whole limit.
const STAGE_SHARE: u32 = 3;
/// Likewise, what is kept for serving, which matters most and comes late.
const SERVING_SHARE: u32 = 5;

pub struct Runner {
    started: Instant,
    limit: Duration,
    /// Whether stages must leave time for serving.
    pub is_serving_to_come: Cell<bool>,
    pub report: RefCell<Report>,
}

impl Runner {
    pub fn new(limit: Duration) -> Self {
        Self { started: Instant::now(), limit, is_serving_to_come: false.into(), report: Report::new().into() }
    }

    /// Adds to the report, and says so on stderr at once.
    pub fn publish(&self, results: Value) {
        for line in text::progress(&results) {
            eprintln!("[{:5.1} s] {line}", self.started.elapsed().as_secs_f64());
        }
        self.report.borrow_mut().add(results);
    }

    /// Gives `work` up when its time is over.
    pub async fn stage(&self, name: &str, work: impl Future<Output = Result<()>>) -> Result<()> {
        let kept = if self.is_serving_to_come.get() { self.limit / SERVING_SHARE } else { Duration::ZERO };
        let started = Instant::now();
        let left = (self.limit - kept).saturating_sub(self.started.elapsed());
        if left.is_zero() {
            bail!("the --time-limit of {} left no time to start it", Span(self.limit));
        }
        let allowed = left.min(self.limit / STAGE_SHARE);
        let outcome = tokio::time::timeout(allowed, work).await;
        self.report
            .borrow_mut()
            .add(json!({ "stages": [{ "name": name, "seconds": started.elapsed().as_secs_f64() }] }));
        outcome.unwrap_or_else(|_| bail!("the --time-limit stopped it after {}", Span(allowed)))
    }

    /// Publishes each line of JSON that a process prints, until it ends. With `shows_log`, its stderr is passed on.
    pub async fn follow(&self, command: Command, shows_log: bool) -> Result<()> {
        let mut child = spawn(command)?;
        let results = for_each_line(child.stdout.take(), |line| {
            if let Ok(results @ Value::Object(_)) = serde_json::from_str(line) {
                self.publish(results);
            }
        });
        let mut last_error = LastError::default();
        let log = for_each_line(child.stderr.take(), |line| {
            last_error.observe(line);
            if shows_log {
                eprintln!("{}", printable(line));
            }
        });
        let (status, (), ()) = tokio::join!(child.wait(), results, log);
        match status? {
            status if status.success() => Ok(()),
            status => Err(last_error.into_error(status)),
        }
    }
}

/// What a process said on stderr that best explains its end.
#[derive(Default)]
pub struct LastError(Option<String>);

impl LastError {
    pub fn observe(&mut self, line: &str) {
        // An indented line goes with the one before it.
        if line.starts_with(|letter: char| !letter.is_whitespace()) && !line.starts_with("note: ") {
            self.0 = Some(line.trim_start_matches("error: ").into());
        }
    }

    pub fn into_error(self, status: std::process::ExitStatus) -> anyhow::Error {
        match self.0.filter(|_| status.code().is_some()) {
            Some(words) => anyhow::Error::msg(words),
            None => anyhow::anyhow!("its process ended with {status}"),
        }
    }
}

/// The process is killed when this is dropped.
pub fn spawn(mut command: Command) -> Result<Child> {
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    command.spawn().with_context(|| format!("cannot run {}", command.as_std().get_program().display()))
}

pub async fn for_each_line(output: Option<impl AsyncRead + Unpin>, mut take: impl FnMut(&str)) {
    let Some(output) = output else { return };
    let mut lines = BufReader::new(output).split(b'\n');
    while let Ok(Some(line)) = lines.next_segment().await {
        take(&String::from_utf8_lossy(&line));
    }
}
