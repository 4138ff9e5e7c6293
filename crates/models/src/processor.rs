//! What a `device` setting comes to on this machine. Finding out takes no memory on any GPU.

use std::fmt;

use aloft_checkpoint::usable_gpu_bytes;
use aloft_kernels::Isa;
use aloft_kernels::gpu::{GpuInfo, cuda};
use aloft_types::{Device, Hardware, Kernels, KvPrecision, Named, Precision};

use crate::Error;

#[derive(Debug, Clone)]
pub enum Processor {
    /// With no ISA, it runs the reference.
    Cpu(Option<Isa>),
    Cuda(GpuInfo),
    Metal,
}

impl Processor {
    /// At least one, and all of one kind. Only `auto` ever settles for the CPU.
    pub fn all(&Hardware { device, kernels, .. }: &Hardware) -> Result<Vec<Self>, Error> {
        let missing = |reason: String| Error::MissingDevice { wanted: device, reason };
        match (device, kernels) {
            (Device::Auto, Kernels::Auto) => match cuda::gpus() {
                Ok(gpus) if !gpus.is_empty() => Ok(gpus.into_iter().map(Self::Cuda).collect()),
                _ => Ok(vec![Self::cpu(kernels)?]),
            },
            (Device::Auto | Device::Cpu, _) => Ok(vec![Self::cpu(kernels)?]),
            (Device::Cuda(index), Kernels::Auto) => choose(cuda::gpus().map_err(missing)?, index).map_err(missing),
            (Device::Metal, Kernels::Auto) if cfg!(feature = "metal") => Ok(vec![Self::Metal]),
            (Device::Metal, Kernels::Auto) => Err(missing(
                "this aloft was built without Metal\n  help: on a Mac, build it with `--features metal`".into(),
            )),
            (Device::Cuda(_) | Device::Metal, _) => {
                Err(missing(format!("the `{}` kernels are for the CPU", kernels.name())))
            }
        }
    }

    pub fn cpu(wanted: Kernels) -> Result<Self, Error> {
        if wanted == Kernels::Reference { Ok(Self::Cpu(None)) } else { Ok(Self::Cpu(Some(isa(wanted)?))) }
    }

    /// Never [`Kernels::Auto`].
    pub fn kernels(&self) -> Kernels {
        match self {
            Self::Cpu(isa) => isa.map_or(Kernels::Reference, Isa::kernels),
            Self::Cuda(_) => Kernels::Cuda,
            Self::Metal => Kernels::Metal,
        }
    }

    /// `None` for one that uses the machine's own memory.
    pub fn gpu_info(&self) -> Option<&GpuInfo> {
        if let Self::Cuda(gpu_info) = self { Some(gpu_info) } else { None }
    }

    /// What models may take of a GPU.
    pub fn usable_bytes(&self) -> Option<u64> {
        self.gpu_info().map(|gpu_info| usable_gpu_bytes(gpu_info.memory_bytes))
    }
}

impl fmt::Display for Processor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cpu(_) => "cpu",
            Self::Cuda(gpu_info) => &gpu_info.name,
            Self::Metal => "metal",
        })
    }
}

pub fn supports(kernels: Kernels, precision: Precision, kv_precision: KvPrecision) -> Result<(), Error> {
    match kernels {
        Kernels::Reference | Kernels::Metal if precision != Precision::F32 => Err(Error::NeedsF32(kernels)),
        Kernels::Cuda if kv_precision == KvPrecision::Q8 => Err(Error::NoQuantizedCache),
        _ => Ok(()),
    }
}

pub fn isa(wanted: Kernels) -> Result<Isa, Error> {
    let isas = Isa::available();
    isas.iter().copied().find(|isa| wanted == Kernels::Auto || wanted == isa.kernels()).ok_or_else(|| {
        let names: Vec<_> = isas.iter().map(|isa| isa.kernels().name()).collect();
        Error::MissingInstructions { wanted, available: names.join(", ") }
    })
}

fn choose(gpus: Vec<GpuInfo>, index: Option<u8>) -> Result<Vec<Processor>, String> {
    let names: Vec<_> = gpus.iter().map(|gpu_info| format!("cuda:{} ({})", gpu_info.index, gpu_info.name)).collect();
    let chosen: Vec<_> = gpus
        .into_iter()
        .filter(|gpu_info| index.is_none_or(|index| index == gpu_info.index))
        .map(Processor::Cuda)
        .collect();
    match (&chosen[..], &names[..]) {
        ([], []) => Err("this machine has no NVIDIA card".into()),
        ([], _) => Err(format!("this machine has only {}", names.join(", "))),
        _ => Ok(chosen),
    }
}

#[cfg(test)]
mod tests {
    use bytesize::GIB;

    use super::*;

    #[test]
    fn gpus_are_chosen_by_number_and_keep_their_headroom() {
        let gpu_info = |(index, gibibytes): (u8, u64)| GpuInfo {
            index,
            name: "X".into(),
            memory_bytes: gibibytes * GIB,
            bandwidth: 0.0,
        };
        let budgets = |index| {
            let chosen = choose([(0, 16), (1, 80)].map(gpu_info).into(), index)?;
            Ok::<_, String>(
                chosen.iter().filter_map(Processor::usable_bytes).map(|bytes| bytes / GIB).collect::<Vec<_>>(),
            )
        };
        assert_eq!([budgets(None), budgets(Some(1))], [Ok(vec![14, 72]), Ok(vec![72])]);
        assert_eq!(budgets(Some(2)).unwrap_err(), "this machine has only cuda:0 (X), cuda:1 (X)");
        assert_eq!(choose(Vec::new(), None).unwrap_err(), "this machine has no NVIDIA card");
    }
}
