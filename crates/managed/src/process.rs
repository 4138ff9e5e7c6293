//! An engine's process, and all its children. They cannot outlive the worker.
//!
//! They run in a process group with a guard: a shell that waits on a pipe from the worker. However the worker ends, the
//! pipe closes, and the guard kills the group. A signal on the parent's death would reach only the first process.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::engine_log::EngineLog;

/// SIGTERM comes first, so that the engine can remove its shared memory.
const GUARD: &str = r#"trap '' HUP INT TERM; read -r _; kill -s TERM 0; sleep 1; rm -rf -- "$1"; kill -s KILL 0"#;
const GUARD_LIMIT: Duration = Duration::from_secs(3);
/// For a process that has been killed to go, and for its last lines to be read.
const EXIT_LIMIT: Duration = Duration::from_secs(30);
const OUTPUT_LIMIT: Duration = Duration::from_millis(500);
const MAX_LINE_BYTES: u64 = 16 << 10;
/// aloft's own secrets, and keys that would make the engine refuse its worker.
const WITHHELD_VARIABLES: [&str; 4] = ["ALOFT_JOIN_TOKEN", "ALOFT_ADMIN_KEY", "VLLM_API_KEY", "LLAMA_API_KEY"];

pub struct Process {
    engine: Child,
    guard: Child,
    group: Pid,
    log: Arc<Mutex<EngineLog>>,
    readers: JoinSet<()>,
    _folder: TempDir,
}

/// A folder for an engine's sockets, which no other user can enter.
pub fn private_folder() -> Result<TempDir, String> {
    let folder =
        tempfile::Builder::new().prefix("aloft-").permissions(std::fs::Permissions::from_mode(0o700)).tempdir();
    folder.map_err(|error| format!("cannot make a folder for its socket: {error}"))
}

impl Process {
    /// `folder` is removed when the process ends.
    pub fn spawn(mut command: Command, folder: TempDir, model: &str) -> Result<Self, String> {
        let (guard, group) = spawn_guard(&folder).map_err(|error| format!("cannot run `sh`: {error}"))?;
        for variable in WITHHELD_VARIABLES {
            command.env_remove(variable);
        }
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut engine = command.process_group(group.as_raw_pid()).spawn().map_err(|error| {
            let program = command.as_std().get_program().display();
            format!("cannot run `{program}`: {error}; install it on the worker, or set the engine's `command`")
        })?;
        tracing::info!(model, pid = engine.id(), "starting an engine");

        let (log, mut readers) = (Arc::<Mutex<EngineLog>>::default(), JoinSet::new());
        readers.spawn(read_lines(engine.stdout.take(), Arc::clone(&log), model.to_owned()));
        readers.spawn(read_lines(engine.stderr.take(), Arc::clone(&log), model.to_owned()));
        Ok(Self { engine, guard, group, log, readers, _folder: folder })
    }

    /// Completes if the engine ends by itself, and says how.
    pub async fn exit(&mut self) -> String {
        match self.engine.wait().await {
            Ok(status) => format!("it ended with {status}"),
            Err(error) => format!("it cannot be waited for: {error}"),
        }
    }

    /// What it has said so far is no cause of any later failure.
    pub fn forget_output(&self) {
        self.log.lock().forget();
    }

    /// Adds the engine's own words to a `problem`, and logs the end of its output.
    pub async fn explain(&mut self, model: &str, problem: String) -> String {
        let _ = timeout(OUTPUT_LIMIT, async { while self.readers.join_next().await.is_some() {} }).await;
        let log = self.log.lock();
        tracing::error!(model, problem, output = log.tail(), "an engine has failed");
        log.cause().map_or(problem.clone(), |cause| format!("{problem}: {cause}"))
    }

    /// Returns once its memory is free, or after a limit.
    pub async fn stop(mut self) {
        // Waiting closes the guard's pipe.
        let _ = timeout(GUARD_LIMIT, self.guard.wait()).await;
        // In case the guard was itself killed or frozen. The group's id was the guard's until a moment ago.
        let _ = kill_process_group(self.group, Signal::KILL);
        let _ = timeout(EXIT_LIMIT, self.engine.wait()).await;
    }
}

fn spawn_guard(folder: &TempDir) -> io::Result<(Child, Pid)> {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", GUARD, "aloft-engine-guard"]).arg(folder.path()).process_group(0);
    let guard = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    let group = guard.id().and_then(|id| Pid::from_raw(id as i32)).ok_or(io::ErrorKind::NotFound)?;
    Ok((guard, group))
}

async fn read_lines(output: Option<impl AsyncRead + Unpin>, log: Arc<Mutex<EngineLog>>, model: String) {
    let Some(output) = output else { return };
    let (mut output, mut bytes) = (BufReader::new(output), Vec::new());
    while let Ok(1..) = (&mut output).take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes).await {
        let line = String::from_utf8_lossy(&bytes);
        tracing::debug!(target: "aloft_managed::output", model, line = line.trim_end());
        log.lock().add(&line);
        bytes.clear();
    }
}
