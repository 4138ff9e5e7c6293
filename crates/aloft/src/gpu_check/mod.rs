//! `aloft gpu-check`: whether the kernels are right on this card, and how much of it they use.

mod peer;
mod random_model;
mod text;
mod trials;

use std::path::PathBuf;
use std::sync::Arc;

use aloft_kernels::gpu::cuda;
use aloft_kernels::{Cpu, Tier};
use aloft_models::gpu::Operation;
use aloft_models::gpu::check::{Check, TOLERANCE};
use aloft_models::{Compute, Processor};
use aloft_registry::parse_name;
use aloft_types::{Device, Hardware, Kernels, Named, Precision};
use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::output::{self, items};
use crate::signals::Signals;
use crate::{logging, machine};
use random_model::RandomModel;
use trials::{Bench, Peak};

/// Of the 8B shape, for its logits. More would only make the CPU slow.
const COMPARED_LAYERS: usize = 2;
/// The side of the matrices whose product stands for a card's arithmetic peak.
const PEAK_SIZE: usize = 8_192;

#[derive(clap::Args)]
pub struct Options {
    /// cuda:N for another card, or cpu
    #[arg(long, value_name = "NAME", default_value = "cuda:0")]
    device: Device,
    /// Of the model shaped like Llama-3-8B, which takes 2 GB of $TMPDIR and 0.44 GB a layer. 0 times the tiny one instead
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = clap::value_parser!(u8).range(..=128))]
    layers: u8,
    /// Any of q4, q8 and bf16
    #[arg(long, value_name = "LIST", default_value = "bf16,q8,q4", value_delimiter = ',', value_parser = parse_precision)]
    precision: Vec<Precision>,
    /// The batch sizes to time
    #[arg(long, value_name = "LIST", default_value = "1,16,64,256", value_delimiter = ',', value_parser = clap::value_parser!(u16).range(1..=1024))]
    sequences: Vec<u16>,
    /// The length of each timed prompt, and so of the context in decoding
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = clap::value_parser!(u16).range(1..=8_000))]
    prompt_tokens: u16,
    /// Launch every kernel by itself
    #[arg(long)]
    no_cuda_graphs: bool,
    /// transformers is timed too, if this Python has it
    #[arg(long, value_name = "PROGRAM", default_value = "python3")]
    python: PathBuf,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let flush_logs = logging::start(Some(logging::LogFormat::Text));
    let report = check(options);
    drop(flush_logs);
    let report = report?;
    if options.json { output::print_json(&report) } else { output::print(&text::render(&report)) }?;
    ensure!(report["ok"] == true, "the check failed on {}", options.device);
    Ok(())
}

fn check(options: &Options) -> Result<Value> {
    let device = if options.device == Device::Auto { Device::Cuda(None) } else { options.device };
    let processor = Processor::all(&Hardware { device, ..Hardware::default() })?.swap_remove(0);
    let (kernels, peak) = probe(&processor, options)?;

    let scratch = scratch()?;
    let mut models = vec![RandomModel::tiny(scratch.path())?];
    if options.layers > 0 {
        tracing::info!(layers = options.layers, "writing a random model shaped like Llama-3-8B");
        models.push(RandomModel::llama_8b(scratch.path(), options.layers.into())?);
    }
    let (timed, sequences) =
        (&models[models.len() - 1], Vec::from_iter(options.sequences.iter().map(|&count| count.into())));
    let prompt_tokens = options.prompt_tokens.into();
    // It goes first, because our own memory is not given back to the card.
    let peer = peer::measure(&options.python, timed.folder(), &processor, &sequences, prompt_tokens);

    let bench = Bench {
        compute: Compute::on(&processor, machine::cores(), 0, !options.no_cuda_graphs)?,
        // A CPU is held to its other kernels.
        standard: Compute::new(
            if device == Device::Cpu { Kernels::Portable } else { Kernels::Auto },
            machine::cores(),
        )?,
        memory_bytes: machine::budget(std::slice::from_ref(&processor), None, 1)?,
        peak,
        prompt_tokens,
    };
    let (mut logits, mut speeds) = (Vec::new(), Vec::new());
    let mut try_at = |precision: Precision| -> Result<()> {
        tracing::info!(precision = precision.name(), "comparing logits with the CPU's");
        for model in &models {
            let (error, tolerance) = (bench.logit_error(&model.open(COMPARED_LAYERS)?, precision)?, trials::TOLERANCE);
            logits.push(json!({
                "model": model.name,
                "precision": precision.name(),
                "error": error,
                "tolerance": tolerance,
                "ok": error <= tolerance,
            }));
        }
        tracing::info!(precision = precision.name(), "timing");
        bench.speeds(&timed.open(usize::MAX)?, precision, &sequences).map(|rows| speeds.extend(rows))
    };
    // Time on a card is dear, so a late error loses none of what came before it.
    let problem =
        |&precision: &Precision| try_at(precision).err().map(|error| format!("at {}: {error:#}", precision.name()));
    let problems: Vec<String> = options.precision.iter().filter_map(problem).collect();
    Ok(json!({
        "ok": problems.is_empty() && items(&kernels).chain(&logits).all(|finding| finding["ok"] == true),
        "device": processor.to_string(),
        "peak": { "bytes_per_second": peak.bytes, "flops": 2.0 * peak.products, "quantized_flops": 2.0 * peak.quantized_products },
        "kernels": kernels,
        "logits": logits,
        "timed": { "model": timed.name, "layers": timed.layers, "prompt_tokens": prompt_tokens },
        "targets": targets(&speeds),
        "speeds": speeds,
        "problems": problems,
        "transformers": peer.unwrap_or_else(|error| json!({ "problem": format!("{error:#}") })),
    }))
}

/// Those that were timed. They are meant for the whole 8B shape on a card, and missing one is no failure.
fn targets(speeds: &[Value]) -> Vec<Value> {
    let decode = |sequences: usize, figure: &str| {
        speeds.iter().find(|row| row["precision"] == "bf16" && row["sequences"] == sequences)?["decode"][figure]
            .as_f64()
    };
    let gain = decode(64, "tokens_per_second").zip(decode(1, "tokens_per_second")).map(|(many, one)| many / one);
    let target = |(name, measured, least): (&str, Option<f64>, f64)| {
        Some(json!({ "name": name, "measured": measured?, "least": least, "met": measured? >= least }))
    };
    [
        ("share of bandwidth, decoding one sequence at bf16", decode(1, "bandwidth_share"), 0.7),
        ("64 sequences over one, decoding at bf16", gain, 30.0),
    ]
    .into_iter()
    .filter_map(target)
    .collect()
}

/// It will hold gigabytes, so a signal removes it too.
fn scratch() -> Result<TempDir> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut signals = runtime.block_on(async { Signals::new() })?;
    let folder = TempDir::with_prefix("aloft-gpu-check-").context("cannot make a folder; set TMPDIR")?;
    let path = folder.path().to_owned();
    std::thread::spawn(move || {
        runtime.block_on(signals.next());
        let _ = std::fs::remove_dir_all(path);
        std::process::exit(130);
    });
    Ok(folder)
}

/// Each GPU operation's finding, and what the device can do at best.
fn probe(processor: &Processor, options: &Options) -> Result<(Value, Peak)> {
    let cpu = Arc::new(Cpu::new(Tier::available()[0], machine::cores())?);
    let card = match processor {
        Processor::Cuda(card) => card,
        Processor::Metal => bail!("Metal runs the plain candle path, and has no kernels to check"),
        Processor::Cpu(_) => {
            let peak = cpu.peak()?;
            return Ok((
                json!([]),
                Peak { bytes: peak.bytes, products: peak.float_products, quantized_products: peak.int_products },
            ));
        }
    };
    let gpu = Arc::new(cuda::open(card)?);
    let (products, check) = (gpu.peak_products(PEAK_SIZE)?, Check::new(&gpu, &cpu));
    let finding = |&operation: &Operation| {
        let outcome = check.error(operation).map_err(|error| error.to_string());
        // Said at once, since a kernel that crashes takes the rest of the check with it.
        tracing::info!(operation = operation.name(), ?outcome, "checked");
        let ok = outcome.as_ref().is_ok_and(|&error| error <= TOLERANCE);
        json!({
            "operation": operation.name(),
            "error": outcome.as_ref().ok(),
            "problem": outcome.as_ref().err(),
            "tolerance": TOLERANCE,
            "ok": ok,
        })
    };
    let wanted = Operation::ALL.iter().filter(|&&operation| operation != Operation::Graphs || !options.no_cuda_graphs);
    Ok((wanted.map(finding).collect(), Peak { bytes: card.bandwidth, products, quantized_products: products }))
}

fn parse_precision(text: &str) -> Result<Precision, &'static str> {
    let precision =
        parse_name(text).ok().filter(|precision| [Precision::Q4, Precision::Q8, Precision::Bf16].contains(precision));
    precision.ok_or("the GPU's kernels run q4, q8 and bf16")
}
