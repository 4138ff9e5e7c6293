//! From a registry to a gateway that answers: sizing, the models' text, the fleet and the embedded worker.

use std::net::SocketAddr;
use std::sync::Arc;

use aloft_checkpoint::{Checkpoint, Hub, Manifest};
use aloft_fleet::{Site, Sizing};
use aloft_gateway::{Catalog, Described, Gateway};
use aloft_ledger::Ledger;
use aloft_models::Compute;
use aloft_registry::{Model, Registry};
use aloft_text::ModelText;
use aloft_types::protocol::Message;
use aloft_types::{Pool, Provider};
use anyhow::{Context, Result, anyhow, bail};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::task::spawn_blocking;

use crate::data_dir::reachable;
use crate::machine;

/// All that can be known to work without the weights. It completes the registry's local pools.
pub fn size(registry: &mut Registry, hub: &Hub) -> Result<Sizing> {
    machine::share_out(&mut registry.pools)?;
    for pool in registry.pools.iter().filter(|pool| pool.provider.is_local()) {
        let compute = Compute::new(pool.hardware.kernels, 1)?;
        let mut models = registry.models.iter().filter(|model| model.may_run_on(pool));
        models.try_for_each(|model| compute.supports(model.precision).with_context(about(model)))?;
    }
    let is_elsewhere = |pool: &&Pool| pool.provider.rents() && !pool.provider.is_local();
    if let Some(pool) = registry.pools.iter().find(is_elsewhere)
        && registry.server.listen.ip().is_unspecified()
        && registry.fleet.join_url.is_none()
    {
        bail!(
            "the machines of the pool `{}` cannot dial {}\n  help: under [fleet], set `join_url` to where they can reach this gateway",
            pool.name,
            registry.server.listen
        );
    }
    let describe = |model: &Model| Checkpoint::describe(&model.source, hub).with_context(about(model));
    Ok(Sizing::new(registry, registry.models.iter().map(describe).collect::<Result<_>>()?)?)
}

pub fn describe(model: &Model, hub: &Hub) -> Result<Described> {
    let manifest = Manifest::of(&model.source, hub).with_context(about(model))?;
    Ok(Described { text: ModelText::load(&manifest.folder).with_context(about(model))?, manifest })
}

fn about(model: &Model) -> impl FnOnce() -> String {
    || format!("model `{}`", model.name)
}

pub async fn site(registry: &Registry, ledger: &Ledger, address: SocketAddr, secret: String) -> Result<Site> {
    let proposal = &aloft_gateway::new_secret("aloft-")?[..22];
    Ok(Site {
        deployment: ledger.deployment(proposal).await.context("cannot write the ledger")?,
        join_url: registry.fleet.join_url.clone().unwrap_or(reachable(address)),
        local_url: reachable(address),
        secret,
        data_dir: registry.server.data_dir.clone(),
    })
}

/// Calls `ready` once requests can be answered, and returns only if the gateway cannot go on.
pub async fn run(mut registry: Registry, gateway: &Gateway, site: Site, ready: impl FnOnce()) -> Result<()> {
    let reading = spawn_blocking(move || {
        let hub = Hub::from_env();
        let sizing = size(&mut registry, &hub)?;
        let models = registry.models.iter().map(|model| describe(model, &hub)).collect::<Result<Vec<_>>>()?;
        anyhow::Ok((registry, sizing, models))
    });
    let (registry, sizing, models) = reading.await.context("a model's files could not be read")??;
    let catalog = gateway.prepare(&registry, models, sizing, site).await.context("cannot read the ledger")?;
    let embedded = registry.pools.iter().find(|pool| pool.provider == Provider::Embedded);
    let failures = embedded.map(|pool| embed(pool, &catalog)).transpose()?;
    gateway.publish(catalog);

    let Some(mut failures) = failures else {
        ready();
        return std::future::pending().await;
    };
    tokio::select! {
        biased;
        failure = failures.recv() => bail!(failure.unwrap_or("the worker crashed".into())),
        () = gateway.started() => ready(),
    }
    // From here on a model that fails to load is the fleet's to report and to try again.
    while failures.recv().await.is_some() {}
    bail!("the worker crashed")
}

/// The channel brings each failure to load, and closes if the worker crashes.
fn embed(pool: &Pool, catalog: &Catalog) -> Result<UnboundedReceiver<String>> {
    let (hello, worker) = machine::start_worker(pool.hardware, None)?;
    let worker = Arc::new(worker);
    let obedient = Arc::clone(&worker);
    let session = catalog.embed(hello, move |command| obedient.obey(command));
    let (session, (failed, failures)) =
        (session.ok_or_else(|| anyhow!("the embedded worker was not let in"))?, unbounded_channel());
    worker.connect(Box::new(move |message| {
        if let Message::LoadFailed { model, problem } = &message {
            let _ = failed.send(format!("model `{model}`: {problem}"));
        }
        session.deliver(message);
    }));
    Ok(failures)
}
