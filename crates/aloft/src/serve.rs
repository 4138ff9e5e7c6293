//! `aloft serve`.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use aloft_fleet::DeploymentInfo;
use aloft_gateway::{Gateway, Setup};
use aloft_ledger::Leadership;
use aloft_registry::{Model, Registry, Server, parse_address, parse_name, parse_rate, parse_source};
use aloft_types::{Device, HourlyRate, Precision, Provider};
use anyhow::{Context, Result, anyhow, bail, ensure};
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use crate::admin::notifier;
use crate::data_dir::{self, DataDir, reachable};
use crate::logging::{self, LogFormat};
use crate::reload::{self, Watched};
use crate::signals::Signals;
use crate::{Config, advise, cluster, health, startup};

/// Connections that may wait to be accepted. The usual 128 drops some of a burst.
const BACKLOG: u32 = 4096;
const KEYS_POLL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Options {
    /// Serve this one hub id, folder or GGUF file, with no registry file
    #[arg(long, value_name = "SOURCE", conflicts_with = "config")]
    model: Option<String>,
    /// How to hold the weights of --model: q4, q8, bf16 or f32 [default: q8, or a GGUF file's own]
    #[arg(long, requires = "model", value_parser = parse_name::<Precision>)]
    precision: Option<Precision>,
    /// auto, cpu, cuda, cuda:N or metal [default: the embedded pool's, or auto]
    #[arg(long, value_name = "NAME")]
    device: Option<Device>,
    /// What this machine costs an hour, for the cost on each reply
    #[arg(long, value_name = "USD", value_parser = parse_rate)]
    hourly_usd: Option<HourlyRate>,
    /// Where to listen [default: 127.0.0.1:8080]
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    listen: Option<SocketAddr>,
    /// The folder for the ledger and the admin key [default: .aloft]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Answer nobody until there is a key
    #[arg(long, conflicts_with = "allow_unauthenticated")]
    require_keys: bool,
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

pub async fn check_exposure(server: &Server) -> Result<()> {
    if server.listen.ip().is_loopback() || server.require_keys || server.allow_unauthenticated {
        return Ok(());
    }
    let has_key = match data_dir::existing_ledger(server).await? {
        Some(ledger) => data_dir::has_api_key(&ledger).await?,
        None => false,
    };
    if !has_key {
        bail!(
            "listening on {} with no keys would let anyone who can reach this machine use it\n  help: make a key with \
             `aloft keys create default`, start closed with --require-keys, or opt out with --allow-unauthenticated. \
             Under [server] those two are `require_keys = true` and `allow_unauthenticated = true`",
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
    server.require_keys |= options.require_keys;
    server.allow_unauthenticated |= options.allow_unauthenticated;
    if options.hourly_usd.is_some() || options.device.is_some() {
        let embedded = registry.pools.iter_mut().find(|pool| pool.provider == Provider::Embedded);
        let pool =
            embedded.context("--hourly-usd and --device are for the embedded pool, and this registry has none")?;
        pool.rate = options.hourly_usd.or(pool.rate);
        pool.hardware.device = options.device.unwrap_or(pool.hardware.device);
    }
    Ok(registry)
}

async fn serve(file: &Watched, options: &Options) -> Result<()> {
    let (read, hangups, mut signals) = (|| registry(file, options), signal(SignalKind::hangup())?, Signals::new()?);
    let mut registry = read()?;
    let settings = registry.server.clone();
    let Some(data_dir) = DataDir::claim(&settings.data_dir)? else {
        bail!(
            "another gateway is using {}\n  help: stop it, or give this one a --data-dir of its own",
            settings.data_dir.display()
        );
    };
    let ledger = data_dir::open_ledger(&settings).await?;
    data_dir::check_keys_survive(&settings, &ledger).await?;
    let deployment = startup::deployment(&ledger).await?;
    let replayed = async {
        ledger.replay_spool(&settings.data_dir, &deployment.id).await?;
        ledger.with_data_dir(&settings.data_dir).await?.claim_journal(registry.journal).await
    };
    let ledger = replayed.await.context("cannot write the rows that were left waiting")?;
    check_exposure(&settings).await?;
    let notifier = notifier(&registry)?;
    let admin_key = data_dir.admin_key()?;
    let metrics_key = data_dir::key_from("ALOFT_METRICS_KEY")?;
    let server = aloft_gateway::Server::new(&settings).map_err(anyhow::Error::msg)?;
    let listener = listen(settings.listen).with_context(|| format!("cannot listen on {}", settings.listen))?;
    let address = listener.local_addr()?;
    let announce = || {
        health::file()
            .map(|file| std::fs::write(file, reachable(address)))
            .transpose()
            .context("cannot write ALOFT_HEALTH_FILE")?;
        data_dir.announce(address)
    };
    let (drain, draining) = oneshot::channel();
    let mut serving = pin!(Arc::clone(&server).run(listener, draining));

    let mut leadership = Leadership::default();
    if let Some(lease) = cluster::lease(&ledger, Some(reachable(address)))? {
        announce()?;
        if crate::variable("ALOFT_ADMIN_KEY").is_none() {
            tracing::warn!("ALOFT_ADMIN_KEY is not set, so a standby that takes over will have another admin key");
        }
        let waiting = cluster::stand_by(lease, || _ = tokio::spawn(startup::prefetch(registry.clone())));
        leadership = tokio::select! { leadership = waiting => leadership, () = signals.next() => return Ok(()), () = &mut serving => return Ok(()) };
        // The file may have been edited meanwhile. If it is bad now, the last good one serves.
        match read() {
            Ok(latest) => registry = Registry { server: settings.clone(), ..latest },
            Err(error) => {
                tracing::error!(error = error.to_string().lines().next(), "keeping the registry as it was at the start")
            }
        }
    }
    let adviser = options.model.is_none().then(|| advise::adviser(file.path()));
    let setup = Setup { admin_key, metrics_key, notifier: notifier.clone(), leadership: leadership.clone(), adviser };
    let gateway = Gateway::start(&registry, ledger.clone(), setup).await.map_err(anyhow::Error::msg)?;
    gateway.serve_on(&server);
    if leadership.term().is_none() {
        announce()?;
    }

    let info =
        DeploymentInfo { leadership: leadership.clone(), ..startup::deployment_info(&registry, deployment, address) };
    let peers = registry.fleet.join_urls.clone();
    let mut has_lost_leadership = false;
    // The first signal lets replies finish, and the second does not.
    let ending = async {
        tokio::select! { () = signals.next() => {}, () = cluster::lost_leadership(&leadership, &peers) => return has_lost_leadership = true }
        tracing::info!("shutting down once the replies under way have finished");
        if leadership.term().is_some() {
            gateway.hand_over().await;
        }
        let _ = drain.send(());
        signals.next().await;
    };
    let once_ready = async {
        let scheme = if settings.tls.is_some() { "https" } else { "http" };
        tracing::info!(
            url = format!("{scheme}://{address}/v1"),
            dashboard = format!("{scheme}://{address}/ui"),
            "ready"
        );
        reload::follow(&gateway, options.model.is_none().then_some(file), hangups, read).await;
    };
    let noting_keys = async {
        while !gateway.has_api_key() {
            tokio::time::sleep(KEYS_POLL).await;
        }
        data_dir::note_keys_required(&settings.data_dir);
        std::future::pending().await
    };
    let outcome = tokio::select! {
        () = noting_keys => Ok(()),
        () = serving => Ok(()),
        () = ending => Ok(()),
        outcome = startup::run(registry, &gateway, info, once_ready) => outcome,
    };
    let recorded = gateway.close(has_lost_leadership).await;
    leadership.give_up().await;
    ledger.close().await;
    notifier.flush();
    outcome?;
    ensure!(recorded, "the ledger could not be written; the rows that it lacks are in the journal or the log");
    ensure!(!has_lost_leadership, "another gateway has taken over\n  help: start this one again, and it will stand by");
    Ok(())
}

fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}
