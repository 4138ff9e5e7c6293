//! The devices that a worker takes: those that this build computes on, or GPUs that only a managed engine can use.

use std::process::Command;
use std::sync::Arc;

use aloft_checkpoint::usable_gpu_bytes;
use aloft_kernels::gpu::{GpuInfo, cuda};
use aloft_managed::Gpu;
use aloft_models::Processor;
use aloft_types::{Device, GpuReading, Hardware, Kernels};
use aloft_worker::GpuMonitor;
use anyhow::{Context, Result, bail, ensure};
use bytesize::MIB;

/// nvidia-smi's names for them.
const FIELDS: &str = "index,uuid,name,memory.total,memory.used,utilization.gpu,power.draw";

/// At least one, and all of one kind.
pub struct Devices {
    /// Empty where aloft's own engine cannot use them.
    pub processors: Vec<Processor>,
    /// Empty for a CPU.
    pub gpus: Vec<Gpu>,
    pub name: String,
}

/// One line of nvidia-smi.
struct Listed {
    uuid: String,
    name: String,
    reading: GpuReading,
}

impl Devices {
    /// A build without CUDA takes the machine's NVIDIA GPUs only for a pool that has managed engines.
    pub fn find(hardware: &Hardware) -> Result<Self> {
        if !cfg!(feature = "cuda") && hardware.runs_engines && hardware.kernels == Kernels::Auto {
            match hardware.device {
                Device::Cuda(index) => return Self::for_engines(index),
                Device::Auto => {
                    if let Ok(devices) = Self::for_engines(None) {
                        return Ok(devices);
                    }
                }
                Device::Cpu | Device::Metal => {}
            }
        }
        let processors = Processor::all(hardware)?;
        let visible = visible_ids();
        let gpu = |info: &GpuInfo| {
            let id = visible.as_ref().and_then(|ids| ids.get(usize::from(info.index)).cloned());
            Gpu { id: id.unwrap_or(info.index.to_string()), memory_bytes: info.memory_bytes }
        };
        let gpus = processors.iter().filter_map(Processor::gpu_info).map(gpu).collect();
        Ok(Self { gpus, name: processors[0].to_string(), processors })
    }

    pub fn count(&self) -> usize {
        self.gpus.len().max(1)
    }

    pub fn kernels(&self) -> Kernels {
        self.processors.first().map_or(Kernels::Cuda, Processor::kernels)
    }

    /// What models may take of each GPU. `None` for a device that uses the machine's own memory.
    pub fn usable_bytes(&self) -> Option<u64> {
        self.gpus.iter().map(|gpu| usable_gpu_bytes(gpu.memory_bytes)).min()
    }

    pub fn overlaps(&self, gpu: Option<&Gpu>) -> bool {
        gpu.map_or(self.gpus.is_empty(), |gpu| self.gpus.contains(gpu))
    }

    pub fn monitor(&self) -> Option<GpuMonitor> {
        if self.processors.is_empty() {
            let uuids: Vec<String> = self.gpus.iter().map(|gpu| gpu.id.clone()).collect();
            return Some(Arc::new(move || {
                let own = list().unwrap_or_default().into_iter().filter(|gpu| uuids.contains(&gpu.uuid));
                own.map(|gpu| gpu.reading).collect()
            }));
        }
        let gpus: Vec<GpuInfo> = self.processors.iter().map(|each| each.gpu_info().cloned()).collect::<Option<_>>()?;
        let gauge = cuda::gauge(&gpus).inspect_err(|problem| tracing::warn!(problem, "NVML cannot be read"));
        Some(Arc::new(gauge.ok()?))
    }

    fn for_engines(wanted: Option<u8>) -> Result<Self> {
        let all = list()?;
        let named =
            |id: &String| all.iter().find(|gpu| gpu.reading.index.to_string() == *id || gpu.uuid.starts_with(id));
        let mut chosen: Vec<&Listed> = match visible_ids() {
            Some(ids) => ids.iter().map_while(|id| named(id).filter(|_| !id.is_empty())).collect(),
            None => all.iter().collect(),
        };
        if let Some(index) = wanted.map(usize::from) {
            ensure!(index < chosen.len(), "there is no cuda:{index}, since this process can see {} GPUs", chosen.len());
            chosen = vec![chosen[index]];
        }
        let name = chosen.first().context("this process can see no NVIDIA GPU")?.name.clone();
        let gpu = |gpu: &&Listed| {
            let memory_bytes = gpu.reading.memory_bytes.context("nvidia-smi does not say how much memory a GPU has")?;
            Ok(Gpu { id: gpu.uuid.clone(), memory_bytes })
        };
        Ok(Self { processors: Vec::new(), gpus: chosen.iter().map(gpu).collect::<Result<_>>()?, name })
    }
}

fn visible_ids() -> Option<Vec<String>> {
    let ids = std::env::var("CUDA_VISIBLE_DEVICES").ok()?;
    Some(ids.split(',').map(|id| id.trim().to_owned()).collect())
}

fn list() -> Result<Vec<Listed>> {
    let arguments = [&format!("--query-gpu={FIELDS}"), "--format=csv,noheader,nounits"];
    let output =
        Command::new("nvidia-smi").args(arguments).output().context("cannot run `nvidia-smi` to find the GPUs")?;
    let text = String::from_utf8_lossy(&output.stdout);
    ensure!(output.status.success(), "`nvidia-smi` failed: {}", text.trim());
    text.lines().map(parse).collect()
}

/// A figure that a GPU does not have reads `[N/A]`.
fn parse(line: &str) -> Result<Listed> {
    let [index, uuid, name, total, used, utilization, power] = line.split(", ").collect::<Vec<_>>()[..] else {
        bail!("cannot read this line of `nvidia-smi`: {line}");
    };
    let bytes = |mebibytes: &str| mebibytes.parse::<u64>().ok().map(|count| count * MIB);
    let reading = GpuReading {
        index: index.parse()?,
        memory_bytes: bytes(total),
        memory_used_bytes: bytes(used),
        utilization: utilization.parse::<f64>().ok().map(|percent| percent / 100.0),
        power_watts: power.parse().ok(),
    };
    Ok(Listed { uuid: uuid.into(), name: name.into(), reading })
}
