//! Which cases check each operation, and the check of them all at start-up.

use std::sync::Arc;

use aloft_kernels::Cpu;
use aloft_kernels::gpu::{Gpu, Variant};
use aloft_types::Named;
use aloft_types::arithmetic::Encoding;
use candle_core::Result;

use super::{Check, TOLERANCE, attention, worst};
use crate::Error;
use crate::backend::is_lost;
use crate::gpu::Operation;

impl Check {
    /// With only the simple kernels, or if `operation` is a variant, with that one.
    fn of(gpu: &Gpu, cpu: &Arc<Cpu>, operation: Operation) -> Self {
        Self::new(&gpu.keeping(|variant| operation == Operation::Variant(variant)), cpu)
    }

    /// Whether the GPU has the instructions that it needs.
    pub fn applies(gpu: &Gpu, operation: Operation) -> bool {
        !matches!(operation, Operation::Variant(variant) if !gpu.uses(variant))
    }

    /// The start-up check: the `unwanted` operations, untried, and those that fail on this GPU, which `device` names.
    pub fn avoided(
        gpu: &Gpu,
        cpu: &Arc<Cpu>,
        device: &str,
        unwanted: &[Operation],
    ) -> std::result::Result<Vec<Operation>, Error> {
        let mut avoided = unwanted.to_vec();
        let is_wanted = |&&operation: &&Operation| !unwanted.contains(&operation) && Self::applies(gpu, operation);
        for &operation in Operation::ALL.iter().filter(is_wanted) {
            let problem = match Self::error(gpu, cpu, operation) {
                Ok(error) if error <= TOLERANCE => continue,
                Ok(error) => format!("it is off by {:.1}%", error * 100.0),
                Err(error) => error.to_string(),
            };
            if is_lost(gpu.device()) {
                return Err(Error::KernelCrashed { device: device.into(), operation: operation.name(), problem });
            }
            tracing::error!(
                device,
                operation = operation.name(),
                problem,
                "A GPU KERNEL FAILED ITS CHECK, so a slower path takes its place. Please report `aloft gpu-check`"
            );
            avoided.push(operation);
        }
        Ok(avoided)
    }

    /// The worst of its cases, to be held to [`TOLERANCE`].
    pub fn error(gpu: &Gpu, cpu: &Arc<Cpu>, operation: Operation) -> Result<f32> {
        let check = Self::of(gpu, cpu, operation);
        match operation {
            Operation::Embedding => check.embedding(&check.matrix(Encoding::Bf16, 70, 300)?),
            Operation::Product => check.products(&check.matrix(Encoding::Bf16, 70, 300)?, &[1, 5, 130]),
            Operation::QuantizedWeights => check.quantized(),
            Operation::Variant(Variant::ProductMma | Variant::ProductWgmma) => worst([check.tiled(), check.experts()]),
            Operation::Norm | Operation::Variant(Variant::NormVectorized) => {
                worst([(1, 4_100), (7, 70), (3, 72)].map(|(rows, width)| check.norm(rows, width)))
            }
            Operation::Activation | Operation::Variant(Variant::ActivationVectorized) => check.activations(),
            Operation::RopeAndStore => worst(attention::SHAPES.map(|(heads, _)| check.rope_and_store(heads))),
            Operation::Attention
            | Operation::Variant(Variant::DecodeSplit | Variant::PrefillMma | Variant::PrefillWgmma) => {
                worst(attention::SHAPES.map(|(heads, reach)| check.attention(heads, reach, 400)))
            }
            Operation::Experts => check.experts(),
            Operation::Adapters => check.adapters(),
            Operation::Sampling | Operation::Variant(Variant::SamplingRadix) => check.sampling(),
            Operation::Graphs => check.graphs(),
        }
    }
}
