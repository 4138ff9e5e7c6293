//! `aloft check`.

use std::path::Path;

use aloft_checkpoint::{Allotment, Checkpoint, Hub};
use aloft_registry::{Model, Registry};
use aloft_text::ModelText;
use aloft_types::model::PAGE_TOKENS;
use aloft_types::{HourlyRate, Named, Source, Workload};
use anyhow::{Context, Result};
use bytesize::ByteSize;
use serde_json::{Value, json};

use crate::embedded::{Plan, about};
use crate::serve::check_exposure;
use crate::{Config, block_on, data_dir, output};

#[derive(clap::Args)]
pub struct Options {
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(config: &Config, options: &Options) -> Result<()> {
    let config = config.path();
    let outcome = check(config);
    let report = match (&outcome, options.json) {
        (Ok((registry, plan)), false) => as_text(config, registry, plan),
        (Ok((registry, plan)), true) => format!("{:#}\n", as_json(registry, plan)),
        (Err(error), true) => format!("{:#}\n", failure_as_json(error)),
        (Err(_), false) => String::new(),
    };
    output::print(&report)?;
    outcome.map(drop)
}

fn check(config: &Path) -> Result<(Registry, Plan)> {
    let (registry, hub) = (Registry::read(config)?, Hub::from_env());
    block_on(async {
        let ledger = data_dir::existing_ledger(&registry.server.data_dir).await?;
        check_exposure(&registry.server, ledger.as_ref()).await
    })?;
    let plan = Plan::make(&registry, &hub)?;
    // A folder's other files are at hand, so they can be checked without a download.
    for model in registry.models.iter().filter(|model| matches!(model.source, Source::Folder(_))) {
        let checkpoint = Checkpoint::open(&model.source, &hub).with_context(about(model))?;
        ModelText::load(&checkpoint.folder).with_context(about(model))?;
    }
    Ok((registry, plan))
}

fn as_text(config: &Path, Registry { pool, models, .. }: &Registry, plan: &Plan) -> String {
    let price = pool.rate.map_or("no price, so replies carry no cost".into(), |rate| format!("{} an hour", rate.0));
    let mut text = format!(
        "{} is valid.\n\npool {}: memory {}, threads {}, kernels {}, {}, {price}\n",
        config.display(),
        pool.name,
        ByteSize(plan.machine.memory_bytes),
        plan.machine.threads,
        plan.compute.kernels().name(),
        pool.tier.name(),
    );
    for (model, memory) in models.iter().zip(&plan.allotments) {
        let [weights, scratch, kv] =
            [memory.footprint.weights, memory.footprint.scratch, memory.kv_bytes()].map(ByteSize);
        let Model { name, source, precision, .. } = model;
        text += &format!("\nmodel {name} fits: {source} at {}, context {}\n", precision.name(), memory.context);
        text += &format!("  weights   {weights}\n  scratch   {scratch}\n");
        text += &format!("  KV cache  up to {kv}, for {} tokens\n", memory.kv_pages * PAGE_TOKENS);
    }
    text
}

fn as_json(Registry { server, cache, pool, models, workloads, retention, .. }: &Registry, plan: &Plan) -> Value {
    let model = |(model, memory): (&Model, &Allotment)| {
        json!({
            "name": model.name,
            "aliases": model.aliases,
            "source": model.source.to_string(),
            "precision": model.precision.name(),
            "pools": [{
                "name": pool.name,
                "fits": true,
                "context": memory.context,
                "weights_bytes": memory.footprint.weights,
                "scratch_bytes": memory.footprint.scratch,
                "kv_cache_bytes": memory.kv_bytes(),
                "kv_cache_tokens": memory.kv_pages * PAGE_TOKENS,
            }],
        })
    };
    json!({
        "ok": true,
        "server": { "listen": server.listen.to_string(), "max_body_bytes": server.max_body_bytes },
        "cache": { "size_bytes": cache.bytes, "ttl_seconds": cache.ttl.as_secs_f64() },
        "ledger": { "retention_seconds": retention.as_secs_f64() },
        "workloads": workloads.iter().map(workload_json).collect::<Value>(),
        "pools": [{
            "name": pool.name,
            "tier": pool.tier.name(),
            "hourly_usd": pool.rate.map(HourlyRate::usd),
            "memory_bytes": plan.machine.memory_bytes,
            "threads": plan.machine.threads,
            "kernels": plan.compute.kernels().name(),
        }],
        "models": models.iter().zip(&plan.allotments).map(model).collect::<Value>(),
    })
}

fn workload_json(workload: &Workload) -> Value {
    json!({
        "name": workload.name,
        "owner": workload.owner,
        "priority": workload.priority.name(),
        "limits": { "requests_per_minute": workload.requests_per_minute, "tokens_per_minute": workload.tokens_per_minute },
        "budget": workload.budget.map(|budget| json!({ "usd": budget.limit.usd(), "per": budget.per.name(), "action": budget.action.name() })),
    })
}

fn failure_as_json(error: &anyhow::Error) -> Value {
    let in_file = error.downcast_ref::<aloft_registry::Error>().filter(|error| error.line().is_some());
    let text = in_file.map_or_else(|| format!("{error:#}"), |error| error.problem.to_string());
    let (message, hint) = text.split_once("\n  help: ").map_or((&*text, None), |(message, hint)| (message, Some(hint)));
    json!({ "ok": false, "error": { "message": message, "line": in_file.and_then(|error| error.line()), "hint": hint } })
}
