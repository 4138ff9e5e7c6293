//! Workers as processes beside the gateway. A mark on each one's command line is all the record there is.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use aloft_types::Pool;
use futures_util::future::BoxFuture;
use sysinfo::{ProcessRefreshKind, RefreshKind, System, UpdateKind};

use aloft_fleet::provider::{DeploymentInfo, Instance, LaunchError, Order, Provider, ProviderCapabilities};

const LOG_FILE: &str = "workers.log";
/// Past this, the next launch empties it.
const MAX_LOG_BYTES: u64 = 16 << 20;

pub struct Process {
    /// The machine's id completes it.
    mark: String,
    log: PathBuf,
}

impl Process {
    pub fn new(pool: &Pool, info: &DeploymentInfo) -> Self {
        Self { mark: format!("--mark={}/{}/", info.deployment, pool.name), log: info.data_dir.join(LOG_FILE) }
    }

    fn spawn(&self, order: &Order) -> io::Result<Instance> {
        let log = File::options().create(true).append(true).open(&self.log)?;
        if log.metadata()?.len() > MAX_LOG_BYTES {
            log.set_len(0)?;
        }
        // On Linux this is the running program even after an upgrade has replaced its file.
        let program = if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? };
        let mut child = tokio::process::Command::new(program)
            .arg0("aloft")
            .args(&order.worker_arguments)
            .arg(format!("{}{}", self.mark, order.machine))
            .env("ALOFT_JOIN_TOKEN", &order.join_token)
            .env_remove("ALOFT_ADMIN_KEY")
            .env_remove("ALOFT_HEALTH_FILE")
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log)
            // Out of reach of the terminal's Ctrl-C, since the gateway drains through them.
            .process_group(0)
            .spawn()?;
        let pid = child.id().unwrap_or_default();
        tokio::spawn(async move { child.wait().await });
        Ok(Instance::new(pid.to_string(), &order.machine))
    }

    /// Lists the marked processes, and kills the one whose pid is `victim`.
    async fn survey(&self, victim: Option<String>) -> Result<Vec<Instance>, String> {
        let mark = self.mark.clone();
        let survey = tokio::task::spawn_blocking(move || {
            let wanted = ProcessRefreshKind::nothing().without_tasks().with_cmd(UpdateKind::Always);
            let system = System::new_with_specifics(RefreshKind::nothing().with_processes(wanted));
            let mut found = Vec::new();
            for (pid, process) in system.map_err(|error| error.to_string())?.processes() {
                let Some(machine) = process.cmd().last().and_then(|last| last.to_str()?.strip_prefix(&mark)) else {
                    continue;
                };
                if victim == Some(pid.to_string()) {
                    process.kill();
                }
                found.push(Instance::new(pid.to_string(), machine));
            }
            Ok(found)
        });
        survey.await.map_err(|error| error.to_string())?
    }
}

impl Provider for Process {
    fn launch<'a>(&'a self, order: &'a Order) -> BoxFuture<'a, Result<Instance, LaunchError>> {
        Box::pin(async {
            let running = self.survey(None).await.map_err(LaunchError::Refused)?;
            match running.into_iter().find(|running| running.machine == order.machine) {
                Some(running) => Ok(running),
                None => {
                    self.spawn(order).map_err(|error| LaunchError::Refused(format!("cannot start a process: {error}")))
                }
            }
        })
    }

    fn list(&self) -> BoxFuture<'_, Result<Vec<Instance>, String>> {
        Box::pin(self.survey(None))
    }

    fn terminate<'a>(&'a self, instance: &'a str) -> BoxFuture<'a, Result<bool, String>> {
        Box::pin(async { self.survey(Some(instance.into())).await.map(|_| false) })
    }

    fn capabilities(&self) -> ProviderCapabilities {
        ProviderCapabilities {
            list_interval: Duration::from_secs(2),
            list_lag: Duration::from_millis(200),
            outlives_gateway: false,
            ..ProviderCapabilities::default()
        }
    }
}
