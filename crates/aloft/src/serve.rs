//! `aloft serve`.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aloft_gateway::Gateway;
use aloft_ledger::Ledger;
use aloft_registry::{Model, Registry, Server, parse_address, parse_name, parse_rate, parse_source};
use aloft_types::{HourlyRate, Precision, Provider};
use anyhow::{Context, Result, anyhow, bail};
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use crate::admin::notifier;
use crate::data_dir::DataDir;
use crate::logging::{self, LogFormat};
use crate::reload::{self, Watched};
use crate::{Config, startup};

/// Connections that may wait to be accepted. The usual 128 drops some of a burst.
const BACKLOG: u32 = 4096;

#[derive(clap::Args)]
pub struct Options {
    /// Serve this one hub id, folder or GGUF file, with no registry file
    #[arg(long, value_name = "SOURCE", conflicts_with = "config")]
    model: Option<String>,
    /// How to hold the weights of --model: q4, q8, bf16 or f32 [default: q8, or a GGUF file's own]
    #[arg(long, requires = "model", value_parser = parse_name::<Precision>)]
    precision: Option<Precision>,
    /// What this machine costs an hour, for the cost on each reply
    #[arg(long, value_name = "USD", value_parser = parse_rate)]
    hourly_usd: Option<HourlyRate>,
    /// Where to listen [default: 127.0.0.1:8080]
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    listen: Option<SocketAddr>,
    /// The folder for the ledger and the admin key [default: .aloft]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// While there are no keys, answer anyone who can reach the address
    #[arg(long)]
    allow_unauthenticated: bool,
    /// [default: text on a terminal, json anywhere else]
    #[arg(long, value_name = "FORMAT")]
    log_format: Option<LogFormat>,
}

pub fn run(config: &Config, options: Options) -> Result<()> {
    let _flush_logs = logging::start(options.log_format);
    crate::machine::allow_more_files();
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(serve(&Watched::new(config.path()), &options));
    runtime.shutdown_background();
    outcome
}

pub async fn check_exposure(server: &Server, ledger: Option<&Ledger>) -> Result<()> {
    let has_keys = match ledger {
        Some(ledger) => ledger.keys().await?.iter().any(|key| key.holder.workload().is_some()),
        None => false,
    };
    if !(server.listen.ip().is_loopback() || has_keys || server.allow_unauthenticated) {
        bail!(
            "listening on {} with no keys would let anyone who can reach this machine use it\n  help: make a key with \
             `aloft keys create default`, or opt out with --allow-unauthenticated or `allow_unauthenticated = true` under [server]",
            server.listen
        );
    }
    Ok(())
}

/// The file's settings, with the flags over them.
fn registry(file: &Watched, options: &Options) -> Result<Registry> {
    let mut registry = match &options.model {
        Some(name) => {
            let source = parse_source(name, Path::new("")).map_err(|problem| anyhow!("--model {problem}"))?;
            let precision = Model::check_precision(&source, options.precision.unwrap_or(source.default_precision()));
            let precision = precision.map_err(|problem| anyhow!("--precision {problem}"))?;
            Registry::single(Model { precision, ..Model::new(name.clone(), source) })
        }
        None => file.read()?,
    };
    let server = &mut registry.server;
    server.listen = options.listen.unwrap_or(server.listen);
    server.data_dir = options.data_dir.clone().unwrap_or(server.data_dir.clone());
    server.allow_unauthenticated |= options.allow_unauthenticated;
    if let Some(rate) = options.hourly_usd {
        let embedded = registry.pools.iter_mut().find(|pool| pool.provider == Provider::Embedded);
        embedded.context("--hourly-usd prices the embedded pool, and this registry has none")?.rate = Some(rate);
    }
    Ok(registry)
}

async fn serve(file: &Watched, options: &Options) -> Result<()> {
    let (read, hangups) = (|| registry(file, options), signal(SignalKind::hangup())?);
    let registry = read()?;
    let settings = registry.server.clone();
    let Some(data_dir) = DataDir::claim(&settings.data_dir)? else {
        bail!(
            "another gateway is using {}\n  help: stop it, or give this one a --data-dir of its own",
            settings.data_dir.display()
        );
    };
    let ledger = data_dir.ledger().await?;
    check_exposure(&settings, Some(&ledger)).await?;
    let notifier = notifier(&registry)?;
    let listener = listen(settings.listen).with_context(|| format!("cannot listen on {}", settings.listen))?;
    let (address, admin_key) = (listener.local_addr()?, data_dir.admin_key()?);
    let site = startup::site(&registry, &ledger, address, admin_key.clone()).await?;
    let gateway = Gateway::start(&registry, ledger.clone(), &admin_key, notifier.clone())
        .await
        .context("cannot read the ledger")?;
    data_dir.announce(address)?;
    let url = format!("http://{address}/v1");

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
    let once_ready = async {
        tracing::info!(url, "ready");
        reload::follow(&gateway, options.model.is_none().then_some(file), hangups, read).await;
    };
    let outcome = tokio::select! {
        () = aloft_gateway::serve(Arc::clone(&gateway), &settings, listener, draining) => Ok(()),
        () = signals => Ok(()),
        outcome = startup::run(registry, &gateway, site, once_ready) => outcome,
    };
    let recorded = gateway.close().await;
    ledger.close().await;
    notifier.flush();
    outcome.and_then(|()| {
        if recorded {
            Ok(())
        } else {
            Err(anyhow!("the ledger could not be written; the log has the rows that it lacks"))
        }
    })
}

fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}
