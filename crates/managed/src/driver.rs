//! What differs from one engine to the next: how it is started, and how it is asked.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;

use aloft_types::protocol::{Ending, Replica, Sequence, TokenBytes};
use aloft_types::{EngineLaunch, EngineReport, FinishReason, Source};
use futures_util::future::BoxFuture;
use tokio::process::Command;
use tokio::sync::mpsc::UnboundedSender;

use crate::client::Client;
use crate::host::{AdapterLocator, Gpu};
use crate::progress::{JobId, Progress, Reporter};

/// One run of one engine's process.
pub trait Driver: Send + Sync {
    fn client(&self) -> &Client;

    /// What the engine says of itself. `Ok(None)` while it is still starting.
    fn inspect(&self) -> BoxFuture<'_, Result<Option<EngineReport>, String>>;

    /// Runs a job to its end. Dropping the future aborts the job.
    fn run<'a>(&'a self, job: &'a Job, reporter: &'a mut Reporter) -> BoxFuture<'a, Result<FinishReason, Ending>>;
}

/// What a driver is made from.
pub struct Setup<'a> {
    pub replica: &'a Replica,
    pub launch: &'a EngineLaunch,
    /// A hub's folder at one commit, or a folder or a file on this machine.
    pub source: &'a Source,
    pub locate_adapter: &'a AdapterLocator,
    /// Empty on a CPU.
    pub gpus: &'a [Gpu],
    pub threads: usize,
    /// Private to this run.
    pub folder: &'a Path,
    /// For the steps of an engine that reports them.
    pub progress: &'a UnboundedSender<Progress>,
}

pub struct Job {
    pub id: JobId,
    pub sequence: Sequence,
    /// The gateway sends it before the first sequence that needs it.
    pub vocabulary: Option<Arc<TokenBytes>>,
}

impl Job {
    /// Names its cache scope in a form that every engine takes. Only the worker can reach the engine, so it is no secret.
    pub fn cache_salt(&self) -> String {
        blake3::hash(self.sequence.cache_scope().as_bytes()).to_hex().to_string()
    }

    /// The request's own for a first choice's first attempt. Otherwise a new one, so that no draw is made twice.
    pub fn seed(&self) -> u64 {
        let Sequence { seed, choice, generated, .. } = &self.sequence;
        let offset = (*choice as u64) << 24 | generated.len() as u64;
        seed.wrapping_add(offset) & i64::MAX as u64
    }
}

pub trait Flags {
    /// Adds a flag and its value, if there is a value.
    fn flag(&mut self, name: &str, value: Option<impl ToString>) -> &mut Self;

    fn path_flag(&mut self, name: &str, value: impl AsRef<OsStr>) -> &mut Self;
}

impl Flags for Command {
    fn flag(&mut self, name: &str, value: Option<impl ToString>) -> &mut Self {
        self.args(value.into_iter().flat_map(|value| [name.to_owned(), value.to_string()]))
    }

    fn path_flag(&mut self, name: &str, value: impl AsRef<OsStr>) -> &mut Self {
        self.arg(name).arg(value)
    }
}

/// A warning unless `version` starts with one of those that are `supported`.
pub fn version_warning(name: &str, version: &str, supported: &str) -> Option<String> {
    let is_supported = version.strip_prefix(supported).is_some_and(|rest| !rest.starts_with(char::is_numeric));
    (!is_supported).then(|| format!("aloft supports {name} {supported}, and has not been tested with {version}"))
}
