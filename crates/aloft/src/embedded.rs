//! Planning and loading the worker that runs inside the gateway's process.

use std::sync::Arc;
use std::thread;

use aloft_checkpoint::{Allotment, Checkpoint, Hub};
use aloft_gateway::{Catalog, Gateway, Loaded, ServedModel, WorkerLink};
use aloft_models::{ARITHMETIC_VERSION, Compute};
use aloft_registry::{Model, Registry};
use aloft_text::ModelText;
use aloft_types::Named;
use aloft_types::model::PAGE_TOKENS;
use aloft_worker::{Engine, Worker, measure_speed};
use anyhow::{Context, Result, anyhow};
use bytesize::ByteSize;

use crate::machine::Machine;

/// All that can be known to work without the weights.
pub struct Plan {
    pub machine: Machine,
    pub compute: Compute,
    /// For the registry's models, in order.
    pub allotments: Vec<Allotment>,
}

impl Plan {
    pub fn make(registry: &Registry, hub: &Hub) -> Result<Self> {
        let machine = Machine::of(&registry.pool)?;
        let compute = Compute::new(registry.pool.kernels, machine.threads)?;
        let mut architectures = Vec::new();
        for model in &registry.models {
            compute.supports(model.precision).with_context(about(model))?;
            architectures.push(Checkpoint::describe(&model.source, hub).with_context(about(model))?);
        }
        let allotments = machine.fit(registry, architectures.iter())?;
        Ok(Self { machine, compute, allotments })
    }
}

pub fn about(model: &Model) -> impl FnOnce() -> String {
    || format!("model `{}`", model.name)
}

/// Loads the registry's models, offers them through `gateway`, calls `ready`, and then works.
pub fn run(registry: &Registry, gateway: &Gateway, ready: impl FnOnce()) -> Result<()> {
    let hub = Hub::from_env();
    let Plan { compute, allotments, machine } = Plan::make(registry, &hub)?;
    let (link, end) = WorkerLink::channel(format!("{}-0", registry.pool.name), registry.pool.clone());
    let (mut worker, mut served) = (Worker::default(), Vec::new());
    for (model, memory) in registry.models.iter().zip(&allotments) {
        let (engine, offer) = load(model, memory, &hub, &compute, &link).with_context(about(model))?;
        worker.add(&model.name, engine);
        served.push(offer);
        tracing::info!(
            model = model.name,
            precision = model.precision.name(),
            kernels = compute.kernels().name(),
            threads = machine.threads,
            weights = %ByteSize(memory.footprint.weights),
            context = memory.context,
            kv_cache_tokens = memory.kv_pages * PAGE_TOKENS,
            "loaded",
        );
    }
    gateway.publish(Catalog::new(served));
    ready();
    worker.run(&end.commands, |report| end.deliver(report));
    Ok(())
}

fn load(
    model: &Model,
    memory: &Allotment,
    hub: &Hub,
    compute: &Compute,
    link: &Arc<WorkerLink>,
) -> Result<(Engine, ServedModel)> {
    let checkpoint = Checkpoint::open(&model.source, hub)?;
    let (weights, text) = thread::scope(|scope| {
        let text = scope.spawn(|| anyhow::Ok((ModelText::load(&checkpoint.folder)?, checkpoint.identity()?)));
        (compute.load(&checkpoint, model.precision, memory), text.join())
    });
    let (text, identity) = text.map_err(|_| anyhow!("the tokenizer crashed on tokenizer.json"))??;

    let digest = blake3::hash(format!("{identity} {ARITHMETIC_VERSION}").as_bytes()).to_hex();
    let fingerprint = format!("fp_{}_{}_{}", &digest[..12], model.precision.name(), compute.kernels().name());
    let mut weights = weights?;
    let speed =
        measure_speed(&mut *weights, memory.kv_pages).map_err(|error| anyhow!("its first step failed: {error}"))?;
    let loaded =
        Loaded { text, vocabulary: checkpoint.architecture.vocabulary, context: memory.context, fingerprint, speed };
    Ok((Engine::new(weights, model.batch, memory.kv_pages), ServedModel::new(model.clone(), loaded, Arc::clone(link))))
}
