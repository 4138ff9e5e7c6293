//! The log of a gateway or a worker.

use std::io::IsTerminal;

use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::EnvFilter;

/// Room for every row that the ledger may have to leave in the log.
const MAX_WAITING_LOG_LINES: usize = 128_000;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// Lines are written by a thread of their own, so a stalled reader of stderr loses lines, not requests.
pub fn start(format: Option<LogFormat>) -> WorkerGuard {
    let (writer, flush) =
        NonBlockingBuilder::default().buffered_lines_limit(MAX_WAITING_LOG_LINES).finish(std::io::stderr());
    let terminal = std::io::stderr().is_terminal();
    let filter = EnvFilter::try_from_env("ALOFT_LOG").unwrap_or_else(|_| "warn,aloft=info".into());
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(writer).with_target(false);
    match format.unwrap_or(if terminal { LogFormat::Text } else { LogFormat::Json }) {
        LogFormat::Text => logs.with_ansi(terminal && std::env::var_os("NO_COLOR").is_none()).init(),
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
    flush
}
