//! The worker's end of `aloft_vllm.py`, which runs inside vLLM.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::{env, fs};

use aloft_types::EngineCapacity;
use aloft_types::protocol::TokenBytes;
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::process::Command;
use tokio::sync::OnceCell;
use tokio::sync::mpsc::UnboundedSender;
use tokio::task::{JoinSet, spawn_blocking};
use tokio_util::task::AbortOnDropHandle;

use crate::driver::Setup;
use crate::progress::{Progress, Step, Work};

pub const SCHEDULER: &str = "aloft_vllm.scheduler";
/// A request's extra arguments: the tokens that it has had so far, and whether to put them out again.
pub const RESUME: &str = "aloft_resume";
pub const SAY_AGAIN: &str = "aloft_say_again";

pub struct Plugin {
    limits: Arc<OnceLock<Limits>>,
    vocabulary_path: PathBuf,
    has_vocabulary: OnceCell<()>,
    _listener: AbortOnDropHandle<()>,
}

/// Each is one line of JSON.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Line {
    Limits(Limits),
    Begun(Vec<Work>),
    Step(Step),
}

#[derive(Deserialize)]
struct Limits {
    context: usize,
    kv_tokens: usize,
    batch_sequences: usize,
}

impl Plugin {
    pub fn install(setup: &Setup<'_>, command: &mut Command) -> Result<Self, String> {
        let failed = |error| format!("cannot prepare {}: {error}", setup.folder.display());
        fs::write(setup.folder.join("aloft_vllm.py"), include_str!("aloft_vllm.py")).map_err(failed)?;
        let listener = UnixListener::bind(setup.folder.join("steps.sock")).map_err(failed)?;
        command.env("ALOFT_ENGINE_FOLDER", setup.folder);
        let limits = Arc::default();
        let listener = tokio::spawn(listen(listener, Arc::clone(&limits), setup.progress.clone()));
        Ok(Self {
            limits,
            vocabulary_path: setup.folder.join("vocabulary.json"),
            has_vocabulary: OnceCell::new(),
            _listener: AbortOnDropHandle::new(listener),
        })
    }

    /// The engine's context and capacity. `None` if the plug-in has not started.
    pub fn limits(&self) -> Option<(usize, EngineCapacity)> {
        let &Limits { context, kv_tokens, batch_sequences } = self.limits.get()?;
        Some((context, EngineCapacity { kv_tokens, batch_sequences }))
    }

    /// The plug-in reads it when the first grammar comes.
    pub async fn share_vocabulary(&self, vocabulary: &Arc<TokenBytes>) -> Result<(), String> {
        let write = async || {
            let (path, vocabulary) = (self.vocabulary_path.clone(), Arc::clone(vocabulary));
            spawn_blocking(move || fs::write(path, serde_json::to_vec(&vocabulary)?)).await?
        };
        let outcome = self.has_vocabulary.get_or_try_init(write).await;
        outcome.map(drop).map_err(|error| format!("cannot write its vocabulary: {error}"))
    }
}

/// Puts the plug-in's folder before whatever `PYTHONPATH` the engine would have had.
pub fn make_importable(setup: &Setup<'_>, command: &mut Command) -> Result<(), String> {
    let own = setup.launch.settings.env.get("PYTHONPATH").map(OsString::from).or_else(|| env::var_os("PYTHONPATH"));
    let others = own.iter().flat_map(env::split_paths);
    let path = env::join_paths([setup.folder.to_owned()].into_iter().chain(others));
    command.env("PYTHONPATH", path.map_err(|error| format!("cannot extend PYTHONPATH: {error}"))?);
    Ok(())
}

/// With data parallelism, one vLLM has several schedulers.
async fn listen(listener: UnixListener, limits: Arc<OnceLock<Limits>>, progress: UnboundedSender<Progress>) {
    let mut schedulers = JoinSet::new();
    while let Ok((stream, _)) = listener.accept().await {
        schedulers.spawn(read(stream, Arc::clone(&limits), progress.clone()));
    }
}

async fn read(stream: UnixStream, limits: Arc<OnceLock<Limits>>, progress: UnboundedSender<Progress>) {
    let mut lines = BufReader::new(stream).lines();
    while let Ok(Some(line)) = lines.next_line().await {
        match serde_json::from_str(&line) {
            Ok(Line::Limits(reported)) => _ = limits.set(reported),
            Ok(Line::Begun(jobs)) => jobs.into_iter().for_each(|work| _ = progress.send(Progress::Work(work))),
            Ok(Line::Step(step)) => _ = progress.send(Progress::Step(step)),
            Err(error) => tracing::warn!(%error, "cannot read a line from vLLM's scheduler"),
        }
    }
}
