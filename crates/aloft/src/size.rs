//! `aloft size`.

use aloft_checkpoint::{Architecture, Checkpoint, Estimate, GPUS, Hub, Load, usable_gpu_bytes};
use aloft_registry::{Engine, Model, parse_bytes, parse_name};
use aloft_types::{EngineKind, KvPrecision, Named, Precision};
use anyhow::{Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use clap::value_parser;
use serde_json::{Value, json};

use crate::size_engine::{self, Question};
use crate::{Config, output};

#[derive(clap::Args)]
pub struct Options {
    /// A hub id, a folder, a GGUF file, or a model in the registry
    source: String,
    /// Tokens in one sequence [default: the model's own]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(2..))]
    context: Option<u32>,
    /// Sequences of that length at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=1_000_000))]
    concurrency: u32,
    /// The one that must fit --gpu or --memory [default: q8, a GGUF file's own, or the registry's]
    #[arg(long, value_parser = parse_name::<Precision>)]
    precision: Option<Precision>,
    /// `q8` halves the KV cache [default: auto, or the registry's]
    #[arg(long, value_parser = parse_name::<KvPrecision>)]
    kv_precision: Option<KvPrecision>,
    /// Size it for vllm, sglang or llama-server [default: the registry's, or aloft's own]
    #[arg(long, value_name = "NAME", value_parser = parse_name::<EngineKind>)]
    engine: Option<EngineKind>,
    /// How many GPUs that engine splits it over [default: the registry's, or 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=64))]
    gpus: Option<u8>,
    /// Exit 1 unless it fits this GPU, such as L4 or H100
    #[arg(long, value_name = "NAME", value_parser = gpu, conflicts_with = "memory")]
    gpu: Option<(&'static str, u64)>,
    /// Exit 1 unless it fits this much, such as 16GiB
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    memory: Option<u64>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

struct Findings {
    architecture: Architecture,
    asked: Load,
    /// At each precision.
    loads: Vec<Load>,
    target: Option<Target>,
}

struct Target {
    name: String,
    bytes: u64,
    fits: bool,
    nearest: Vec<Load>,
}

pub fn run(config: &Config, options: &Options) -> Result<()> {
    let (_, model) = config.model(&options.source)?;
    let model = options.engine.into_iter().fold(model, |model, kind| model.with_engine(Engine::new(kind)));
    if model.engine.is_some() {
        let question = Question {
            concurrency: options.concurrency as usize,
            gpus: options.gpus.map(usize::from),
            target: target(options),
            json: options.json,
        };
        let model = Model {
            context: options.context.map(|context| context as usize).or(model.context),
            precision: options.precision.unwrap_or(model.precision),
            kv_precision: options.kv_precision.unwrap_or(model.kv_precision),
            ..model
        };
        return size_engine::run(model, &question);
    }
    ensure!(
        options.gpus.is_none_or(|gpus| gpus == 1),
        "--gpus needs --engine, since aloft's own engine uses one for each copy"
    );
    let sized = size(&model, options)?;
    if options.json { output::print_json(&as_json(&model, &sized)) } else { output::print(&as_text(&model, &sized)) }?;
    match sized.target {
        Some(Target { name, fits: false, .. }) => bail!("it does not fit {name}"),
        _ => Ok(()),
    }
}

fn size(model: &Model, options: &Options) -> Result<Findings> {
    let architecture = Checkpoint::describe(&model.source, &Hub::from_env())?;
    let longest = architecture.max_context;
    let context = options.context.map(|context| context as usize).or(model.context).unwrap_or(longest);
    ensure!(context <= longest, "the context is {context} tokens, but the model was trained for {longest}");
    let precision = Model::check_precision(&model.source, options.precision.unwrap_or(model.precision));
    let precision = precision.map_err(|problem| anyhow!("--precision {problem}"))?;
    let kv_precision =
        options.kv_precision.map_or(Ok(model.kv_precision), |asked| Model::check_kv_precision(precision, asked));
    let kv_precision = kv_precision.map_err(|problem| anyhow!("--kv-precision {problem}"))?;
    let asked = Load {
        precision,
        kv_precision,
        context,
        concurrency: options.concurrency as usize,
        batch: model.batch.least(),
    };

    let is_possible = |&&precision: &&Precision| Model::check_precision(&model.source, precision).is_ok();
    let loads = Precision::ALL.iter().filter(is_possible).map(|&precision| Load { precision, ..asked }).collect();
    let target = target(options).map(|(name, bytes)| {
        let fits = asked.estimate(&architecture).total() <= bytes;
        Target { name, bytes, fits, nearest: if fits { Vec::new() } else { asked.nearest(&architecture, bytes) } }
    });
    Ok(Findings { architecture, asked, loads, target })
}

/// The name and the memory of what the model must fit.
fn target(options: &Options) -> Option<(String, u64)> {
    let gpu = options.gpu.map(|(name, bytes)| (name, usable_gpu_bytes(bytes)));
    let gpu = gpu.map(|(name, bytes)| (format!("{name} ({} usable)", ByteSize(bytes)), bytes));
    gpu.or(options.memory.map(|bytes| (ByteSize(bytes).to_string(), bytes)))
}

pub fn gpu(text: &str) -> Result<(&'static str, u64), String> {
    let plain = |name: &str| {
        name.to_uppercase().replace("NVIDIA", "").replace([' ', '-', '_'], "").replace("RTX", "").replace("GB", "")
    };
    let found = GPUS.into_iter().find(|(name, _)| plain(name) == plain(text));
    found.ok_or_else(|| format!("aloft knows {}; for another, use --memory", GPUS.map(|(name, _)| name).join(", ")))
}

fn gpus_for(estimate: &Estimate) -> Vec<&'static str> {
    GPUS.into_iter().filter(|(_, bytes)| estimate.total() <= usable_gpu_bytes(*bytes)).map(|(name, _)| name).collect()
}

fn as_text(model: &Model, Findings { architecture, asked, loads, target }: &Findings) -> String {
    let total = |load: &Load| ByteSize(load.estimate(architecture).total());
    let row = |load: &Load| {
        let estimate @ Estimate { weights, kv_cache, scratch, process } = load.estimate(architecture);
        let gpus = size_engine::gpus_text(&gpus_for(&estimate));
        let sizes = [weights, kv_cache, scratch, process, estimate.total()].map(|bytes| ByteSize(bytes).to_string());
        [load.precision.name().into(), gpus].into_iter().chain(sizes).collect()
    };
    let millions = architecture.parameters() as f64 / 1e6;
    let Load { precision, context, concurrency, .. } = asked;
    let mut text = format!(
        "{}: {}, {millions:.0}M weights, {concurrency} × {context} tokens\n\n",
        model.source, architecture.family
    );
    text += &output::table(
        &["precision", "common GPUs that hold it", "weights", "KV cache", "scratch", "process", "total"],
        2,
        loads.iter().map(row),
    );

    let Some(Target { name, fits, nearest, .. }) = target else { return text };
    text += &format!("\nAt {} it needs {}, ", precision.name(), total(asked));
    text += &match (fits, &nearest[..]) {
        (true, _) => format!("and fits {name}.\n"),
        (false, []) => format!("and no setting fits {name}.\n"),
        (false, _) => format!("and does not fit {name}. The nearest settings that do:\n"),
    };
    nearest.iter().fold(text, |text, load @ Load { precision, context, concurrency, .. }| {
        text + &format!(
            "  --precision {} --context {context} --concurrency {concurrency}  ({})\n",
            precision.name(),
            total(load)
        )
    })
}

fn as_json(model: &Model, Findings { architecture, asked, loads, target }: &Findings) -> Value {
    let entry = |load: &Load| {
        let estimate = load.estimate(architecture);
        json!({
            "precision": load.precision.name(),
            "context": load.context,
            "concurrency": load.concurrency,
            "bits_per_weight": (estimate.weights as f64 * 800.0 / architecture.parameters() as f64).round() / 100.0,
            "weights_bytes": estimate.weights,
            "kv_cache_bytes": estimate.kv_cache,
            "scratch_bytes": estimate.scratch,
            "process_bytes": estimate.process,
            "total_bytes": estimate.total(),
            "gpus": gpus_for(&estimate),
        })
    };
    json!({
        "source": model.source.to_string(),
        "architecture": architecture.family,
        "parameters": architecture.parameters(),
        "precision": asked.precision.name(),
        "precisions": loads.iter().map(entry).collect::<Value>(),
        "memory_bytes": target.as_ref().map(|target| target.bytes),
        "fits": target.as_ref().map(|target| target.fits),
        "nearest": target.iter().flat_map(|target| &target.nearest).map(entry).collect::<Value>(),
    })
}
