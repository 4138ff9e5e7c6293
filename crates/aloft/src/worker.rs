//! `aloft worker`.

use std::path::PathBuf;
use std::time::Duration;

use aloft_checkpoint::{Mirror, ModelCache};
use aloft_link::{FILES_PATH, Introduction};
use aloft_registry::{parse_bytes, parse_duration, parse_name, parse_url};
use aloft_types::{Device, Hardware, Kernels};
use aloft_worker::remote::{self, ExitReason, JoinConfig};
use anyhow::{Context, Result, anyhow};
use sysinfo::System;

use crate::loading::ModelFiles;
use crate::logging::{self, LogFormat};
use crate::signals::Signals;
use crate::{block_on, health, machine, variable};

/// Longer than what can be left of a notice.
const PREEMPTION_WAIT: Duration = Duration::from_secs(150);

#[derive(clap::Args)]
#[command(after_help = "The join token is read from ALOFT_JOIN_TOKEN. `aloft keys create --pool NAME` makes one.")]
pub struct Options {
    /// The gateway, as an http, https, ws or wss URL. Add its standbys with commas
    #[arg(long, value_name = "URL", value_parser = parse_url, value_delimiter = ',', required = true)]
    join: Vec<String>,
    /// The pool that this machine belongs to
    #[arg(long, value_name = "NAME")]
    pool: String,
    /// What `aloft status` calls a manual machine [default: HOST:PID]
    #[arg(long, value_name = "NAME")]
    instance: Option<String>,
    /// cpu, cuda, cuda:N or metal [default: the pool's]
    #[arg(long, value_name = "NAME")]
    device: Option<Device>,
    /// Of each device, for weights, scratch and KV caches [default: the pool's, or most of a GPU, or half of this machine's]
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    memory: Option<u64>,
    /// [default: the pool's, or every core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// [default: the pool's]
    #[arg(long, value_name = "NAME", value_parser = parse_name::<Kernels>)]
    kernels: Option<Kernels>,
    /// Where to keep models that come from the gateway, and packed weights [default: ~/.cache/aloft/models]
    #[arg(long, value_name = "DIR")]
    model_cache: Option<PathBuf>,
    /// The most to keep there [default: the pool's, or 100 GiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    model_cache_limit: Option<u64>,
    /// Stop after this long with no gateway [default: the pool's, or never]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    orphan_timeout: Option<Duration>,
    /// Hand over and stop after this long
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    max_lifetime: Option<Duration>,
    /// Watch for EC2's spot interruption notice at this address, which is usually http://169.254.169.254
    #[arg(long, value_name = "URL", value_parser = parse_url)]
    ec2_metadata_url: Option<String>,
    /// A shell command that ends this machine. It is run when the worker stops for any reason but a signal
    #[arg(long, value_name = "COMMAND")]
    shutdown: Option<String>,
    /// [default: text on a terminal, json anywhere else]
    #[arg(long, value_name = "FORMAT")]
    log_format: Option<LogFormat>,
    /// How the `process` provider knows its own
    #[arg(long, hide = true)]
    mark: Option<String>,
}

pub fn run(options: &Options) -> Result<()> {
    let _flush_logs = logging::start(options.log_format);
    let reason = block_on(work(options));
    if let Some(command) = options.shutdown.as_ref().filter(|_| !matches!(reason, Ok(ExitReason::Notice))) {
        match std::process::Command::new("sh").args(["-c", command]).env_remove("ALOFT_JOIN_TOKEN").status() {
            Ok(status) if status.success() => {}
            outcome => tracing::error!(?outcome, "the --shutdown command failed, so this machine may still be running"),
        }
    }
    let reason = match reason? {
        ExitReason::Notice => "it was told to",
        ExitReason::Preempted => "its cloud gave notice, and has not taken the machine",
        ExitReason::ShutDown => "the gateway no longer wants it",
        ExitReason::Expired => "it has reached its max_lifetime",
        ExitReason::Failed(problem) => return Err(anyhow!(problem)),
    };
    tracing::info!(reason, "stopping");
    Ok(())
}

async fn work(options: &Options) -> Result<ExitReason> {
    let token = variable("ALOFT_JOIN_TOKEN").with_context(|| {
        format!(
            "ALOFT_JOIN_TOKEN is not set\n  help: on the gateway, `aloft keys create --pool {}` makes a token",
            options.pool
        )
    })?;
    let host = || format!("{}:{}", System::host_name().unwrap_or_default(), std::process::id());
    let config = JoinConfig {
        gateways: options.join.clone(),
        token,
        introduction: Introduction {
            pool: options.pool.clone(),
            instance: options.instance.clone().unwrap_or_else(host),
            process: aloft_gateway::new_secret("")?,
        },
        orphan_timeout: options.orphan_timeout,
        max_lifetime: options.max_lifetime,
        metadata_url: options.ec2_metadata_url.clone(),
        health_file: health::file(),
    };
    let start = |pool: Hardware| {
        let hardware = Hardware {
            device: options.device.filter(|&device| device != Device::Auto).unwrap_or(pool.device),
            memory_bytes: options.memory.or(pool.memory_bytes),
            threads: options.threads.map(usize::from).or(pool.threads),
            kernels: options.kernels.unwrap_or(pool.kernels),
            ..pool
        };
        let urls = config.gateways.iter().map(|gateway| format!("{gateway}{FILES_PATH}")).collect();
        let cache = ModelCache::new(options.model_cache.clone(), options.model_cache_limit.or(pool.model_cache_bytes));
        let mirror = Some(Mirror::new(urls, config.token.clone(), cache.clone()));
        machine::start_workers(hardware, ModelFiles { mirror, cache }).map_err(|error| format!("{error:#}"))
    };
    let mut signals = Signals::new()?;
    let reason = remote::work(&config, &start, signals.next()).await;
    // An exit would power the machine off, and EC2 waives a first hour only if it ends the machine itself.
    if reason == ExitReason::Preempted && tokio::time::timeout(PREEMPTION_WAIT, signals.next()).await.is_ok() {
        return Ok(ExitReason::Notice);
    }
    Ok(reason)
}
