//! `aloft size`, for a model with a managed engine. Its figures are for each of the engine's GPUs.

use aloft_checkpoint::{EngineDemand, GPUS, Hub, Outline, usable_gpu_bytes};
use aloft_fleet::engine_demand;
use aloft_registry::Model;
use aloft_types::model::PAGE_TOKENS;
use aloft_types::{Named, Task};
use anyhow::{Context, Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use serde::Serialize;
use serde_json::json;

use crate::output;

/// The numbers of GPUs that tensor parallelism usually takes.
const SPLITS: [usize; 4] = [1, 2, 4, 8];

pub struct Question {
    pub concurrency: usize,
    pub gpus: Option<usize>,
    /// The name and the memory of each device.
    pub target: Option<(String, u64)>,
    pub json: bool,
}

#[derive(Serialize)]
struct Split {
    gpus_per_replica: usize,
    weights_bytes: u64,
    kv_cache_bytes: u64,
    scratch_bytes: u64,
    total_bytes: u64,
    /// The common ones that hold it.
    gpus: Vec<&'static str>,
}

pub fn run(model: Model, question: &Question) -> Result<()> {
    let settings = &model.engine.as_ref().context("the model has no engine")?.settings;
    Model::check_engine_precision(settings.kind, model.precision)
        .map_err(|problem| anyhow!("--precision {problem}"))?;
    let outline = Outline::of(&model.source, &Hub::from_env())?;
    ensure!(
        outline.weights_bytes > 0,
        "{} has no weights that aloft can measure, and an engine's memory follows from those",
        model.source
    );
    let context = model.context.unwrap_or(outline.max_context);
    // An encoder keeps nothing between steps.
    let sequences = if outline.task == Task::Generate { question.concurrency } else { 1 };
    let tokens = sequences * context.next_multiple_of(PAGE_TOKENS);
    let demand = EngineDemand { context: Some(tokens), kv_bytes: None, ..engine_demand(&model, &outline, settings) };

    let asked = split(demand, question.gpus.unwrap_or(settings.gpus))?;
    let splits = SPLITS.into_iter().map(|gpus| split(demand, gpus)).collect::<Result<Vec<_>>>()?;
    let fits = question.target.as_ref().map(|(_, bytes)| asked.total_bytes <= *bytes);
    let fewest_gpus = question.target.as_ref().and_then(|(_, bytes)| demand.fewest_gpus(*bytes));
    if question.json {
        output::print_json(&json!({
            "source": model.source.to_string(),
            "architecture": outline.family,
            "engine": settings.kind.name(),
            "precision": model.precision.name(),
            "context": context,
            "concurrency": question.concurrency,
            "asked": asked,
            "splits": splits,
            "memory_bytes": question.target.as_ref().map(|(_, bytes)| bytes),
            "fits": fits,
            "fewest_gpus": fewest_gpus,
        }))?;
    } else {
        let heading = format!("{}: {} on {}", model.source, outline.family, settings.kind.name());
        let mut text = format!("{heading}, {} × {context} tokens, estimated for each GPU\n\n", question.concurrency);
        let header = ["gpus", "common GPUs that hold it", "weights", "KV cache", "engine", "total"];
        text += &output::table(&header, 2, splits.iter().map(row));
        if let Some((name, _)) = &question.target {
            let verdict = match (fits, fewest_gpus) {
                (Some(true), _) => format!("fits {name}"),
                (_, Some(gpus)) => format!("does not fit {name}. It does with --gpus {gpus}"),
                (_, None) => format!("does not fit {name}, even over {} of them", SPLITS[SPLITS.len() - 1]),
            };
            text += &format!(
                "\nWith gpus = {} it needs {}, and {verdict}.\n",
                asked.gpus_per_replica,
                ByteSize(asked.total_bytes)
            );
        }
        output::print(&text)?;
    }
    match &question.target {
        Some((name, _)) if fits == Some(false) => bail!("it does not fit {name}"),
        _ => Ok(()),
    }
}

fn split(demand: EngineDemand<'_>, gpus: usize) -> Result<Split> {
    let needs = EngineDemand { gpus, ..demand }.needs(None)?;
    let total_bytes = needs.least_bytes(0);
    Ok(Split {
        gpus_per_replica: gpus,
        weights_bytes: needs.weights_bytes,
        kv_cache_bytes: needs.least_pages as u64 * needs.kv_page_bytes,
        scratch_bytes: needs.least_batch.scratch_bytes,
        total_bytes,
        gpus: GPUS
            .into_iter()
            .filter(|(_, bytes)| total_bytes <= usable_gpu_bytes(*bytes))
            .map(|(name, _)| name)
            .collect(),
    })
}

fn row(split: &Split) -> Vec<String> {
    let sizes = [split.weights_bytes, split.kv_cache_bytes, split.scratch_bytes, split.total_bytes];
    let sizes = sizes.map(|bytes| ByteSize(bytes).to_string());
    [split.gpus_per_replica.to_string(), gpus_text(&split.gpus)].into_iter().chain(sizes).collect()
}

/// Some of the common GPUs, from the smallest up.
pub fn gpus_text(names: &[&str]) -> String {
    match names {
        [] => "none".into(),
        all if all.len() == GPUS.len() => "any".into(),
        [first, second, third, _, ..] => format!("{first}, {second}, {third} and larger"),
        few => few.join(", "),
    }
}
