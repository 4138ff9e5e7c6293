//! `aloft check`.

use std::path::Path;

use aloft_checkpoint::Hub;
use aloft_fleet::Sizing;
use aloft_registry::{Adapter, Model, Registry, Split};
use aloft_types::memory::DeviceSize;
use aloft_types::{BatchLimits, Device, HourlyRate, Kernels, Named, Pool, Provider, Source, Span, WhenIdle, Workload};
use anyhow::Result;
use bytesize::ByteSize;
use serde_json::{Value, json};

use crate::check_engine::{self, Fit};
use crate::machine::kernels;
use crate::serve::check_exposure;
use crate::{Config, block_on, check_model, output, startup, upstreams};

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
        (Ok((registry, sizing)), false) => as_text(config, registry, sizing),
        (Ok((registry, sizing)), true) => format!("{:#}\n", as_json(registry, sizing)),
        (Err(error), true) => format!("{:#}\n", failure_as_json(error)),
        (Err(_), false) => String::new(),
    };
    output::print(&report)?;
    outcome.map(drop)
}

fn check(config: &Path) -> Result<(Registry, Sizing)> {
    let (mut registry, hub) = (Registry::read(config)?, Hub::from_env());
    block_on(check_exposure(&registry.server))?;
    aloft_gateway::Server::new(&registry.server).map_err(anyhow::Error::msg)?;
    let sizing = startup::size(&mut registry, &hub)?;
    // A local model's other files are at hand, so they can be checked without a download.
    for model in sizing.models.iter().filter(|model| !matches!(model.settings.source, Source::Hub { .. })) {
        startup::read_files(&model.settings, &model.description, &hub)?;
    }
    Ok((registry, sizing))
}

/// The limits of a model's steps, on the first of its pools whose memory is known.
pub fn batch_of(registry: &Registry, model: usize) -> BatchLimits {
    let mut sized = registry.clone();
    let sizing = startup::size(&mut sized, &Hub::from_env()).ok();
    let fitted = sizing.and_then(|sizing| fits(&sized, &sizing, model).into_iter().find_map(|(_, fit)| fit?.ok()));
    fitted.map_or(registry.models[model].batch.least(), |allotment| allotment.batch)
}

/// For each pool that the model may run in.
fn fits<'a>(registry: &'a Registry, sizing: &Sizing, model: usize) -> Vec<(&'a Pool, Fit)> {
    let pools = registry.pools.iter().filter(|pool| registry.models[model].may_run_on(pool));
    let fit = |pool: &Pool| {
        let device = DeviceSize { memory_bytes: pool.hardware.memory_bytes?, is_gpu: kernels(pool) == Kernels::Cuda };
        Some(sizing.allotment(model, pool, device))
    };
    pools.map(|pool| (pool, fit(pool))).collect()
}

fn as_text(config: &Path, registry: &Registry, sizing: &Sizing) -> String {
    let mut text = format!("{} is valid.\n\n", config.display());
    text.extend(registry.pools.iter().map(pool_text));
    for (index, Model { name, source, precision, engine, .. }) in registry.models.iter().enumerate() {
        let warnings = check_model::warnings(&sizing.models[index], &registry.pools);
        let warnings: String = warnings.iter().map(|warning| format!("  warning: {warning}\n")).collect();
        if engine.is_some() {
            text += &check_engine::as_text(&sizing.models[index], &fits(registry, sizing, index));
            text += &warnings;
            continue;
        }
        text +=
            &format!("\nmodel {name}: {source} at {}, context {}\n", precision.name(), sizing.models[index].context());
        if let Some(draft) = &registry.models[index].draft {
            text += &format!("  its memory includes the draft model {draft}\n");
        }
        if let Some(bytes) = registry.models[index].adapter_bytes {
            text += &format!("  its weights include {} for adapters\n", ByteSize(bytes));
        }
        for (settings @ Pool { name: pool, .. }, fit) in fits(registry, sizing, index) {
            let if_gpu = if kernels(settings) == Kernels::Auto && settings.hardware.device == Device::Auto {
                " on a CPU"
            } else {
                ""
            };
            text += &match fit {
                Some(Ok(memory)) => {
                    let [weights, scratch, kv] =
                        [memory.footprint.weights, memory.footprint.scratch, memory.kv_bytes()].map(ByteSize);
                    let tokens = memory.kv_tokens();
                    format!(
                        "  fits {pool}: weights {weights}, scratch {scratch}, KV cache up to {kv} for {tokens} tokens; steps of up to {} tokens and {} sequences{if_gpu}\n",
                        memory.batch.tokens, memory.batch.sequences
                    )
                }
                Some(Err(error)) => format!("  does not fit {}\n", error.to_string().replace('\n', "\n  ")),
                None => format!("  may fit {pool}: set the pool's `memory` to know before a worker joins\n"),
            };
            if let Some(other) = sizing.displaced_by_long_sequences(index, settings) {
                text += &format!(
                    "    its longest requests need the memory of `{other}`, which then waits; a shorter `context` prevents that\n"
                );
            }
        }
        text += &warnings;
    }
    for Adapter { settings, base, source, .. } in &registry.adapters {
        text += &format!("\nmodel {}: the adapter {source}, on {base}\n", settings.name);
    }
    text += &upstreams::check_text(registry);
    for Split { name, shares, .. } in &registry.splits {
        let total: usize = shares.iter().map(|(_, weight)| weight).sum();
        let shares: Vec<_> = shares
            .iter()
            .map(|(model, weight)| format!("{:.1}% to {model}", *weight as f64 * 100.0 / total as f64))
            .collect();
        text += &format!("\nmodel {name}: {}\n", shares.join(", "));
    }
    text
}

fn pool_text(pool: &Pool) -> String {
    let mut facts = vec![pool.provider.name().to_owned()];
    facts.extend((pool.hardware.device != Device::Auto).then(|| format!("device {}", pool.hardware.device)));
    facts.extend(pool.hardware.memory_bytes.map(|bytes| format!("memory {}", ByteSize(bytes))));
    facts.extend(pool.hardware.threads.map(|threads| format!("threads {threads}")));
    facts.extend([format!("kernels {}", kernels(pool).name()), pool.tier.name().into()]);
    facts.push(pool.rate.map_or("no price, so its replies carry no cost".into(), |rate| format!("{} an hour", rate.0)));
    if pool.provider.rents() {
        let fate = if pool.when_idle == WhenIdle::End { "ended" } else { "reported" };
        facts.push(format!(
            "{} to {} machines, {fate} after {} idle",
            pool.min_machines,
            pool.max_machines,
            Span(pool.idle_timeout)
        ));
    }
    format!("pool {}: {}\n", pool.name, facts.join(", "))
}

fn as_json(registry: &Registry, sizing: &Sizing) -> Value {
    let Registry { server, cache, pools, fleet, models, workloads, retention, .. } = registry;
    let model = |(index, model): (usize, &Model)| {
        json!({
            "name": model.name,
            "aliases": model.aliases,
            "source": model.source.to_string(),
            "precision": model.precision.name(),
            "engine": model.engine_name(),
            "warnings": check_model::warnings(&sizing.models[index], &registry.pools),
            "min_replicas": model.replication.min,
            "slo": { "first_token_seconds": model.slo.first_token.as_secs_f64(), "per_token_seconds": model.slo.per_token.as_secs_f64() },
            "pools": fits(registry, sizing, index).into_iter().map(fit_json).collect::<Value>(),
        })
    };
    let adapter = |Adapter { settings, base, source, .. }: &Adapter| json!({ "name": settings.name, "aliases": settings.aliases, "base": base, "adapter": source.to_string() });
    json!({
        "ok": true,
        "server": { "listen": server.listen.to_string(), "max_body_bytes": server.max_body_bytes },
        "cache": { "size_bytes": cache.bytes, "ttl_seconds": cache.ttl.as_secs_f64() },
        "ledger": { "retention_seconds": retention.as_secs_f64() },
        "fleet": { "max_hourly_usd": fleet.max_rate.map(HourlyRate::usd), "join_urls": fleet.join_urls, "audit_at": fleet.audit_at },
        "workloads": workloads.iter().map(workload_json).collect::<Value>(),
        "pools": pools.iter().map(pool_json).collect::<Value>(),
        "models": models.iter().enumerate().map(model).collect::<Value>(),
        "adapters": registry.adapters.iter().map(adapter).collect::<Value>(),
        "upstreams": upstreams::check_json(registry),
        "splits": registry.splits.iter().map(|Split { name, shares, .. }| json!({ "name": name, "weights": Value::from_iter(shares.iter().cloned()) })).collect::<Value>(),
    })
}

fn fit_json((pool, fit): (&Pool, Fit)) -> Value {
    match fit {
        Some(Ok(memory)) => json!({
            "name": pool.name,
            "fits": true,
            "context": memory.context,
            "weights_bytes": memory.footprint.weights,
            "scratch_bytes": memory.footprint.scratch,
            "kv_cache_bytes": memory.kv_bytes(),
            "kv_cache_tokens": memory.kv_tokens(),
            "batch_tokens": memory.batch.tokens,
            "batch_sequences": memory.batch.sequences,
        }),
        Some(Err(error)) => {
            json!({ "name": pool.name, "fits": false, "problem": error.problem, "hint": error.remedy })
        }
        None => json!({ "name": pool.name, "fits": null }),
    }
}

fn pool_json(pool: &Pool) -> Value {
    json!({
        "name": pool.name,
        "provider": pool.provider.name(),
        "tier": pool.tier.name(),
        "hourly_usd": pool.rate.map(HourlyRate::usd),
        "device": pool.hardware.device.to_string(),
        "memory_bytes": pool.hardware.memory_bytes,
        "threads": pool.hardware.threads,
        "kernels": kernels(pool).name(),
        "min_machines": pool.min_machines,
        "max_machines": pool.max_machines,
        "idle_timeout_seconds": (pool.provider != Provider::Embedded).then_some(pool.idle_timeout.as_secs_f64()),
        "max_lifetime_seconds": pool.max_lifetime.map(|lifetime| lifetime.as_secs_f64()),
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
