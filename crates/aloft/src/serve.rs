//! `aloft serve`.

use std::io::IsTerminal;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aloft_gateway::Gateway;
use aloft_registry::{Model, Registry, Server, parse_address, parse_name, parse_rate, parse_source};
use aloft_types::{HourlyRate, Precision};
use anyhow::{Context, Result, anyhow, bail};
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tracing_subscriber::EnvFilter;

use crate::embedded;

/// Connections that may wait to be accepted. The usual 128 drops some of a burst.
const BACKLOG: u32 = 4096;

#[derive(clap::Args)]
pub struct Options {
    /// Serve this one hub id or folder, with no registry file
    #[arg(long, value_name = "SOURCE", conflicts_with = "config")]
    model: Option<String>,
    /// How to hold the weights of --model: q8 or f32 [default: q8]
    #[arg(long, requires = "model", value_parser = parse_name::<Precision>)]
    precision: Option<Precision>,
    /// What this machine costs an hour, for the cost on each reply
    #[arg(long, value_name = "USD", value_parser = parse_rate)]
    hourly_usd: Option<HourlyRate>,
    /// Where to listen [default: 127.0.0.1:8080]
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    listen: Option<SocketAddr>,
    /// The folder for the gateway's own files [default: .aloft]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Answer anyone who can reach the address, not only this machine
    #[arg(long)]
    allow_unauthenticated: bool,
    /// [default: text on a terminal, json anywhere else]
    #[arg(long, value_name = "FORMAT")]
    log_format: Option<LogFormat>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

pub fn run(config: &Path, options: Options) -> Result<()> {
    start_logging(options.log_format);
    let registry = registry(config, options)?;
    check_exposure(&registry.server)?;
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(serve(registry));
    runtime.shutdown_background();
    outcome
}

pub fn check_exposure(server: &Server) -> Result<()> {
    if !server.listen.ip().is_loopback() && !server.allow_unauthenticated {
        bail!(
            "listening on {} would let anyone who can reach this machine use it\n  help: listen on 127.0.0.1, \
             or opt in with --allow-unauthenticated or `allow_unauthenticated = true` under [server]",
            server.listen
        );
    }
    Ok(())
}

/// The file's settings, with the flags over them.
fn registry(config: &Path, options: Options) -> Result<Registry> {
    let mut registry = match options.model {
        Some(name) => {
            let source = parse_source(&name, Path::new("")).map_err(|problem| anyhow!("--model {problem}"))?;
            Registry::single(Model { precision: options.precision.unwrap_or_default(), ..Model::new(name, source) })
        }
        None => Registry::read(config)?,
    };
    let server = &mut registry.server;
    server.listen = options.listen.unwrap_or(server.listen);
    server.data_dir = options.data_dir.unwrap_or(server.data_dir.clone());
    server.allow_unauthenticated |= options.allow_unauthenticated;
    registry.pool.rate = options.hourly_usd.or(registry.pool.rate);
    Ok(registry)
}

async fn serve(registry: Registry) -> Result<()> {
    let settings = registry.server.clone();
    let listener = listen(settings.listen).with_context(|| format!("cannot listen on {}", settings.listen))?;
    let url = format!("http://{}/v1", listener.local_addr()?);
    let gateway = Gateway::new(&registry.cache);

    let (stopped, worker_outcome) = oneshot::channel();
    let for_worker = Arc::clone(&gateway);
    std::thread::Builder::new().name("worker".into()).spawn(move || {
        let _ = stopped.send(embedded::run(&registry, &for_worker, || tracing::info!(url, "ready")));
    })?;

    // The first signal lets replies finish, and the second does not.
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut next_signal = async || tokio::select! { _ = interrupt.recv() => (), _ = terminate.recv() => () };
    let (drain, draining) = oneshot::channel();
    let signals = async {
        next_signal().await;
        tracing::info!("shutting down once the replies under way have finished");
        let _ = drain.send(());
        next_signal().await;
    };
    tokio::select! {
        () = aloft_gateway::serve(gateway, &settings, listener, draining) => Ok(()),
        () = signals => Ok(()),
        outcome = worker_outcome => outcome.unwrap_or_else(|_| Err(anyhow!("the worker crashed"))),
    }
}

fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

fn start_logging(format: Option<LogFormat>) {
    let terminal = std::io::stderr().is_terminal();
    let filter = EnvFilter::try_from_env("ALOFT_LOG").unwrap_or_else(|_| "warn,aloft=info".into());
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).with_target(false);
    match format.unwrap_or(if terminal { LogFormat::Text } else { LogFormat::Json }) {
        LogFormat::Text => logs.with_ansi(terminal && std::env::var_os("NO_COLOR").is_none()).init(),
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
}
