//! The log of a gateway or a worker.

use std::io::{self, BufWriter, IsTerminal, Stderr, Write};
use std::time::Duration;

use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::EnvFilter;

/// Room for every row that the ledger may have to leave in the log.
const MAX_WAITING_LOG_LINES: usize = 128_000;
/// A write of up to this many bytes to a pipe is never mixed with another process's.
const ATOMIC_WRITE_BYTES: usize = 4096;
const GATHERING_TIME: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// Pauses after each flush. Lines gather meanwhile, and no request has to wake the log's thread.
struct Gathered(BufWriter<Stderr>);

impl Write for Gathered {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.write(line)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()?;
        std::thread::sleep(GATHERING_TIME);
        Ok(())
    }
}

/// Lines are written by a thread of their own, so a stalled reader of stderr loses lines, not requests.
pub fn start(format: Option<LogFormat>) -> WorkerGuard {
    let stderr = Gathered(BufWriter::with_capacity(ATOMIC_WRITE_BYTES, io::stderr()));
    let (writer, flush) = NonBlockingBuilder::default().buffered_lines_limit(MAX_WAITING_LOG_LINES).finish(stderr);
    let terminal = io::stderr().is_terminal();
    let filter = EnvFilter::try_from_env("ALOFT_LOG").unwrap_or_else(|_| "warn,aloft=info".into());
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(writer).with_target(false);
    match format.unwrap_or(if terminal { LogFormat::Text } else { LogFormat::Json }) {
        LogFormat::Text => logs.with_ansi(terminal && std::env::var_os("NO_COLOR").is_none()).init(),
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
    flush
}

/// For a command that keeps no log, so that a webhook's failure is seen.
pub fn show_errors() {
    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::ERROR)
        .with_writer(std::io::stderr)
        .without_time()
        .with_target(false)
        .init();
}
