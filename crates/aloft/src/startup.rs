//! From a registry to a gateway that answers: sizing, the models' text, the fleet and the embedded worker.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use aloft_checkpoint::ModelCache;
use aloft_checkpoint::{AdapterManifest, Checkpoint, Hub, Manifest, Outline};
use aloft_fleet::{DeploymentInfo, Description, Sizing};
use aloft_gateway::{Catalog, Gateway, ModelInfo, ResolvedRegistry};
use aloft_ledger::{Deployment, Leadership, Ledger};
use aloft_models::supports;
use aloft_registry::{Model, Registry};
use aloft_text::ModelText;
use aloft_types::protocol::Message;
use aloft_types::{Pool, Provider, Task};
use aloft_worker::Worker;
use anyhow::{Context, Result, anyhow, bail};
use futures_util::future::OptionFuture;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::task::spawn_blocking;

use crate::check_engine::is_installed;
use crate::data_dir::reachable;
use crate::devices::Devices;
use crate::loading::ModelFiles;
use crate::{companions, machine};

/// With any of these, an operator has told the engine how to handle a model's text, so the engine is left to do that.
const TEXT_FLAGS: [&str; 8] = [
    "--chat-template",
    "--chat-template-file",
    "--default-chat-template-kwargs",
    "--tokenizer",
    "--tokenizer-path",
    "--tool-call-parser",
    "--reasoning-parser",
    "--mmproj",
];

/// All that can be known to work without the weights. It completes the registry's local pools.
pub fn size(registry: &mut Registry, hub: &Hub) -> Result<Sizing> {
    size_with_adapters(registry, hub).map(|(sizing, _)| sizing)
}

/// Likewise, with the manifest of each adapter. Their weights are small, and are read.
fn size_with_adapters(registry: &mut Registry, hub: &Hub) -> Result<(Sizing, Vec<AdapterManifest>)> {
    machine::share_out(&mut registry.pools)?;
    for pool in &registry.pools {
        let kernels = machine::kernels(pool);
        for model in registry.models.iter().filter(|model| model.engine.is_none() && model.may_run_on(pool)) {
            supports(kernels, model.precision, model.kv_precision).with_context(about(model))?;
        }
        aloft_providers::check(pool).map_err(|problem| anyhow!("pool `{}`: {problem}", pool.name))?;
    }
    check_local_devices(registry)?;
    let is_elsewhere = |pool: &&Pool| pool.provider.rents() && !pool.provider.is_local();
    if let Some(pool) = registry.pools.iter().find(is_elsewhere)
        && registry.server.listen.ip().is_unspecified()
        && registry.fleet.join_urls.is_empty()
    {
        bail!(
            "the machines of the pool `{}` cannot dial {}\n  help: under [fleet], set `join_url` to where they can reach this gateway",
            pool.name,
            registry.server.listen
        );
    }
    let descriptions = once_for_each_source(registry.models.iter(), |_, model| describe(model, hub))?;
    check_stand_ins(registry, &descriptions)?;
    let adapters = companions::read_adapters(registry, &descriptions, hub)?;
    let with_draft = |(model, description)| {
        let draft = companions::describe_draft(model, &description, hub)?;
        Ok((description, draft.map(Arc::new)))
    };
    let descriptions = registry.models.iter().zip(descriptions).map(with_draft).collect::<Result<_>>()?;
    Ok((Sizing::with_drafts(registry, descriptions)?, adapters))
}

/// Reads a model's config, and no weights.
pub fn describe(model: &Model, hub: &Hub) -> Result<Description> {
    let Some(engine) = &model.engine else {
        return Ok(Checkpoint::describe(&model.source, hub).with_context(about(model))?.into());
    };
    let outline = Outline::of(&model.source, hub).with_context(about(model))?;
    let task = engine.settings.task().unwrap_or(outline.task);
    let is_plain = task == Task::Generate && !engine.has_flag(&TEXT_FLAGS);
    Ok(Description::Outline(Outline {
        task,
        known_vocabulary: outline.known_vocabulary.filter(|_| is_plain),
        ..outline
    }))
}

/// A model whose pools are all on this machine must be able to use the devices of one of them.
fn check_local_devices(registry: &Registry) -> Result<()> {
    let find =
        |pool: &Pool| (pool.provider.is_local() && pool.hardware.runs_engines).then(|| Devices::find(&pool.hardware));
    let found: Vec<Option<Devices>> =
        registry.pools.iter().map(|pool| find(pool).transpose()).collect::<Result<_>>()?;
    for model in &registry.models {
        let obstacle = |(pool, devices): (&Pool, &Option<Devices>)| {
            let (name, devices) = (&pool.name, devices.as_ref()?);
            match model.engine.as_ref().map(|engine| engine.in_pool(name).gpus) {
                Some(gpus) if gpus > devices.count() => Some(format!(
                    "it needs {gpus} GPUs, and the pool `{name}` has {}\n  help: lower `gpus`, or add a pool of larger machines",
                    devices.gpus.len()
                )),
                None if devices.processors.is_empty() => Some(format!(
                    "the pool `{name}` has GPUs for its managed engines, and this aloft was built without CUDA\n  \
                     help: give this model an `engine` too, or a pool of its own with `device = \"cpu\"`"
                )),
                _ => None,
            }
        };
        let own_pools = registry.pools.iter().zip(&found).filter(|(pool, _)| model.may_run_on(pool));
        if let Some(problem) =
            own_pools.map(obstacle).collect::<Option<Vec<_>>>().and_then(|all| all.into_iter().next())
        {
            return Err(anyhow!(problem)).with_context(about(model));
        }
    }
    Ok(())
}

/// Models that answer for one name must do the same kind of work. An upstream's kind is not known.
fn check_stand_ins(registry: &Registry, descriptions: &[Description]) -> Result<()> {
    let bases: HashMap<_, _> =
        registry.adapters.iter().map(|adapter| (&adapter.settings.name, &adapter.base)).collect();
    let task = |name| {
        let base = bases.get(name).copied().unwrap_or(name);
        Some((name, registry.models.iter().zip(descriptions).find(|(model, _)| model.name == *base)?.1.task()))
    };
    let all = registry.models.iter().chain(registry.adapters.iter().map(|adapter| &adapter.settings));
    let fallbacks =
        all.map(|model| ("fallback", &model.name, [&model.name].into_iter().chain(&model.fallback).collect()));
    let splits = registry
        .splits
        .iter()
        .map(|split| ("split", &split.name, split.shares.iter().map(|(name, _)| name).collect::<Vec<_>>()));
    for (key, owner, names) in fallbacks.chain(splits) {
        let tasks: Vec<_> = names.into_iter().filter_map(task).collect();
        if let Some((other, _)) = tasks.iter().find(|(_, task)| *task != tasks[0].1) {
            bail!(
                "the `{key}` of `{owner}` mixes `{}` and `{other}`, which do not do the same kind of work",
                tasks[0].0
            );
        }
    }
    Ok(())
}

/// Names a model's files, and reads those that shape its text.
pub fn read_files(settings: &Model, description: &Description, hub: &Hub) -> Result<ModelInfo> {
    let Description::Outline(outline) = description else {
        let (manifest, text) = read_own(settings, hub)?;
        return Ok(ModelInfo { manifest, draft: companions::read_draft(settings, &text, hub)?, text: Some(text) });
    };
    let manifest = Manifest::for_engine(&settings.source, outline, hub).with_context(about(settings))?;
    // Whatever aloft cannot read, or would prompt in another form than the model's own, is left to the engine.
    let text = read_text(settings, &manifest).ok().filter(|text| !text.has_foreign_tool_format());
    Ok(ModelInfo { manifest, text, draft: None })
}

/// For a model on aloft's own engine.
pub fn read_own(model: &Model, hub: &Hub) -> Result<(Manifest, ModelText)> {
    let manifest = Manifest::of(&model.source, hub).with_context(about(model))?;
    let text = read_text(model, &manifest)?;
    Ok((manifest, text))
}

fn read_text(model: &Model, manifest: &Manifest) -> Result<ModelText> {
    ModelText::new(&manifest.text_origin, &manifest.text, ModelInfo::overrides(model)).with_context(about(model))
}

/// With `fetch`, the weights that this machine may need are downloaded now, and not while requests wait.
pub async fn resolve(mut registry: Registry, fetch: bool) -> Result<ResolvedRegistry> {
    let reading = spawn_blocking(move || {
        let hub = Hub::from_env();
        let (sizing, manifests) = size_with_adapters(&mut registry, &hub)?;
        let manifests = companions::copy_adapters(manifests, &registry.server.data_dir)?;
        let is_needed_here = |model: &&Model| {
            fetch && registry.pools.iter().any(|pool| pool.provider.is_local() && model.may_run_on(pool))
        };
        for model in registry.models.iter().filter(is_needed_here) {
            check_installed(model, &registry.pools).with_context(about(model))?;
            let fetched = match model.engine {
                Some(_) => Checkpoint::locate_for_engine(&model.source, &hub).map(drop),
                None => model
                    .draft
                    .iter()
                    .chain([&model.source])
                    .try_for_each(|source| Checkpoint::open(source, &hub).map(drop)),
            };
            fetched.with_context(about(model))?;
        }
        let read = |index: usize, model: &Model| {
            let base = index.checked_sub(registry.models.len()).map_or(&model.name, |own| &registry.adapters[own].base);
            let base = sizing.models.iter().find(|own| own.settings.name == *base).context("an adapter has no base")?;
            read_files(model, &base.description, &hub).map(Arc::new)
        };
        let all = registry.models.iter().chain(registry.adapters.iter().map(|adapter| &adapter.settings));
        let mut models = once_for_each_source(all, read)?;
        let adapters = models.split_off(registry.models.len()).into_iter().zip(manifests).collect();
        Ok(ResolvedRegistry { registry, sizing, models, adapters })
    });
    reading.await.context("a model's files could not be read")?
}

/// Adding a model can restart the engines beside it, so one that is sure to fail is refused first.
fn check_installed(model: &Model, pools: &[Pool]) -> Result<()> {
    let Some(engine) = &model.engine else { return Ok(()) };
    let missing = |pool: &Pool| {
        let settings = engine.in_pool(&pool.name);
        let program = &settings.command[0];
        (pool.provider.is_local() && !is_installed(program, settings)).then_some(program)
    };
    let all_missing: Option<Vec<_>> = pools.iter().filter(|pool| model.may_run_on(pool)).map(missing).collect();
    match all_missing.as_deref() {
        Some([program, ..]) => bail!("`{program}` is not installed\n  help: install it, or set `engine.command`"),
        _ => Ok(()),
    }
}

/// Has a standby fetch what it would need, so that a takeover downloads nothing.
pub async fn prefetch(registry: Registry) {
    if let Err(error) = resolve(registry, true).await {
        tracing::error!(error = format!("{error:#}"), "this standby could not take over as things are");
    }
}

/// What `read` makes of each model. Models that have the same files, and parse their text alike, share one reading.
fn once_for_each_source<'a, T: Clone>(
    models: impl Iterator<Item = &'a Model>,
    read: impl Fn(usize, &Model) -> Result<T>,
) -> Result<Vec<T>> {
    let mut results: Vec<(&Model, T)> = Vec::new();
    for (index, model) in models.enumerate() {
        let is_alike = |(other, _): &&(&Model, T)| {
            (&other.source, &other.engine, &other.draft) == (&model.source, &model.engine, &model.draft)
                && ModelInfo::overrides(other) == ModelInfo::overrides(model)
        };
        let known = results.iter().find(is_alike).map(|(_, result)| result.clone());
        results.push((model, known.map_or_else(|| read(index, model), Ok)?));
    }
    Ok(results.into_iter().map(|(_, result)| result).collect())
}

fn about(model: &Model) -> impl FnOnce() -> String {
    || format!("model `{}`", model.name)
}

pub async fn deployment(ledger: &Ledger) -> Result<Deployment> {
    let proposal =
        Deployment { id: aloft_gateway::new_secret("aloft-")?[..22].into(), secret: aloft_gateway::new_secret("")? };
    ledger.deployment(&proposal).await.context("cannot write the ledger")
}

pub fn deployment_info(
    registry: &Registry,
    Deployment { id, secret }: Deployment,
    address: SocketAddr,
) -> DeploymentInfo {
    let local = reachable(address);
    let named = &registry.fleet.join_urls;
    let own = if registry.server.tls.is_some() { local.replacen("http", "https", 1) } else { local.clone() };
    // A worker beside this gateway may have to go on with a standby.
    let standbys = named.iter().filter(|url| registry.server.database.is_some() && **url != local).cloned();
    DeploymentInfo {
        deployment: id,
        join_urls: if named.is_empty() { vec![own] } else { named.clone() },
        local_urls: [local.clone()].into_iter().chain(standbys).collect(),
        secret,
        data_dir: registry.server.data_dir.clone(),
        leadership: Leadership::default(),
    }
}

/// Starts on `afterwards` once requests can be answered, and returns only if the gateway cannot go on.
pub async fn run(
    registry: Registry,
    gateway: &Gateway,
    info: DeploymentInfo,
    afterwards: impl Future<Output = ()>,
) -> Result<()> {
    let resolved = resolve(registry, false).await?;
    let embedded = resolved.registry.pools.iter().find(|pool| pool.provider == Provider::Embedded).cloned();
    let managed = resolved.registry.models.iter().filter(|model| model.engine.is_some());
    let managed = managed.map(|model| model.name.clone()).collect();
    let catalog = gateway.prepare(resolved, info, aloft_providers::open).await.map_err(|problem| anyhow!(problem))?;
    let embedded = match embedded {
        Some(pool) => Some(embed(&pool, &catalog, managed).await?),
        None => None,
    };
    gateway.publish(catalog).await;

    let (worker, load_failures) = embedded.unzip();
    let serving = async {
        if let Some(mut load_failures) = load_failures {
            tokio::select! {
                biased;
                failure = load_failures.recv() => bail!(failure.unwrap_or("the worker crashed".into())),
                () = gateway.started() => {}
            }
        }
        // From here on a model that fails to load is the fleet's to report and to try again.
        afterwards.await;
        Ok(())
    };
    tokio::select! {
        outcome = serving => outcome,
        Some(problem) = OptionFuture::from(worker.as_deref().map(Worker::failure)) => bail!(problem),
        problem = gateway.failure() => bail!(problem),
    }
}

/// Starts the worker in this process. The channel brings each failure to load, but for the `managed` models. An engine
/// can fail for a passing reason, such as a GPU that another process still holds, so it is reported and tried again.
async fn embed(
    pool: &Pool,
    catalog: &Catalog,
    managed: Vec<String>,
) -> Result<(Arc<Worker>, UnboundedReceiver<String>)> {
    let cache = ModelCache::new(None, pool.hardware.model_cache_bytes);
    let (hello, worker) = machine::start_workers(pool.hardware, ModelFiles { mirror: None, cache })?;
    let worker = Arc::new(worker);
    let commanded = Arc::clone(&worker);
    let session = catalog.embed(hello, move |command| commanded.obey(command)).await;
    let (session, (failed, failures)) =
        (session.ok_or_else(|| anyhow!("the embedded worker was not let in"))?, unbounded_channel());
    worker.connect(Box::new(move |message| {
        if let Message::LoadFailed { model, problem } = &message {
            let name = model.rsplit_once('@').unwrap_or_default().0;
            if !managed.iter().any(|other| other == name) {
                let _ = failed.send(format!("model `{name}`: {problem}"));
            }
        }
        session.deliver(message);
    }));
    Ok((worker, failures))
}
