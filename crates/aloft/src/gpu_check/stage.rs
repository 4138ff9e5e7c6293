//! One stage of the check, in a process of its own. It prints each result as a line of JSON.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;

use aloft_kernels::gpu::{Gpu, cuda};
use aloft_kernels::{Cpu, Isa};
use aloft_models::gpu::Operation;
use aloft_models::gpu::check::{Check, TOLERANCE};
use aloft_models::{Compute, Processor};
use aloft_types::{Hardware, Kernels, Named, Precision};
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::random_model::RandomModel;
use super::trials::{self, Peak, SpeedTest};
use super::{Options, timings};
use crate::{machine, output};

/// Of the 8B shape, for its logits. More would only make the CPU slow.
const COMPARED_LAYERS: usize = 2;
/// The side of the matrices whose product stands for a GPU's arithmetic peak.
const PEAK_SIZE: usize = 8_192;

#[derive(Serialize, Deserialize)]
pub enum Stage {
    /// Its name, and what it can do at best.
    Device,
    /// An [`Operation`], by name.
    Kernel(String),
    Write(RandomModel),
    Logits(RandomModel, Precision),
    Attention,
    Products,
    /// With no peak it gives no shares.
    Speeds(RandomModel, Precision, Option<Peak>),
    /// Becomes this program, with these arguments.
    Program(OsString, Vec<OsString>),
}

pub fn run(options: &Options, stage: Stage) -> Result<()> {
    // However the check ends, nothing that it started may go on holding the GPU. This outlasts `exec`.
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    let processor = processor(options)?;
    let unwanted = machine::unwanted_operations(true)?;
    let compute = || Compute::on(&processor, machine::cores(), 0, &unwanted);
    let gpu = || -> Result<Gpu> {
        let gpu = cuda::open(processor.gpu_info().context("this stage is for a GPU")?)?;
        Ok(gpu.keeping(|variant| !unwanted.contains(&Operation::Variant(variant))))
    };
    match stage {
        Stage::Device => {
            publish(json!({ "device": processor.to_string() }))?;
            publish(json!({ "peak": peak(&processor)? }))
        }
        Stage::Kernel(name) => check_kernel(&gpu()?, Operation::from_name(&name).context("there is no such kernel")?),
        Stage::Write(model) => model.write(),
        Stage::Program(program, arguments) => Err(Command::new(&program).args(arguments).exec())
            .with_context(|| format!("cannot run {}", program.display())),
        Stage::Logits(model, precision) => {
            // A CPU is held to its other kernels.
            let standard = if processor.gpu_info().is_some() { Kernels::Auto } else { Kernels::Portable };
            let standard = Compute::new(standard, machine::cores())?;
            let checkpoint = model.open(COMPARED_LAYERS)?;
            let error = trials::logit_error(&compute()?, &standard, &checkpoint, precision)?;
            let tolerance = trials::TOLERANCE;
            let model = model.shape.name();
            let precision = precision.name();
            let ok = error <= tolerance;
            publish(
                json!({ "logits": [{ "model": model, "precision": precision, "error": error, "tolerance": tolerance, "ok": ok }] }),
            )
        }
        Stage::Attention => timings::attention(&gpu()?, &publish),
        Stage::Products => timings::products(&gpu()?, &cpu()?, &publish),
        Stage::Speeds(model, precision, peak) => {
            let speed_test = SpeedTest {
                checkpoint: model.open(usize::MAX)?,
                precision,
                is_on_gpu: processor.gpu_info().is_some(),
                memory_bytes: machine::budget(processor.usable_bytes(), None, 1)?,
                peak,
                prompt_tokens: options.prompt_tokens.into(),
            };
            speed_test.speeds(
                &compute()?,
                &Vec::from_iter(options.sequences.iter().map(|&count| count.into())),
                &publish,
            )
        }
    }
}

pub fn processor(options: &Options) -> Result<Processor> {
    Ok(Processor::all(&Hardware { device: options.device(), ..Hardware::default() })?.swap_remove(0))
}

fn publish(results: Value) -> Result<()> {
    Ok(output::print(&format!("{results}\n"))?)
}

fn cpu() -> Result<Cpu> {
    Ok(Cpu::new(Isa::available()[0], machine::cores())?)
}

fn peak(processor: &Processor) -> Result<Peak> {
    let Some(gpu_info) = processor.gpu_info() else {
        let peak = cpu()?.peak()?;
        let flops = 2.0 * peak.float_products;
        let quantized_flops = 2.0 * peak.int_products;
        return Ok(Peak { bytes_per_second: peak.bytes, flops, quantized_flops });
    };
    let flops = 2.0 * cuda::open(gpu_info)?.peak_products(PEAK_SIZE)?;
    Ok(Peak { bytes_per_second: gpu_info.bandwidth, flops, quantized_flops: flops })
}

/// It says nothing of a variant that the GPU cannot run.
fn check_kernel(gpu: &Gpu, operation: Operation) -> Result<()> {
    if !Check::applies(gpu, operation) {
        return Ok(());
    }
    // Several of these run at once, and a pool's threads spin.
    let error = Check::error(gpu, &Arc::new(Cpu::new(Isa::available()[0], 1)?), operation)?;
    let (name, ok) = (operation.name(), error <= TOLERANCE);
    let problem = error.is_infinite().then_some("its results are not numbers");
    publish(
        json!({ "kernels": [{ "operation": name, "error": error, "problem": problem, "tolerance": TOLERANCE, "ok": ok }] }),
    )
}
