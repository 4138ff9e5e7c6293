//! Loads a mixture of experts for the GPU to route.

use aloft_checkpoint::{self as described, Encodings, Linear, Tensors};
use aloft_kernels::gpu::{Gpu, Matrix, Mixture, Packed};
use candle_core::{Result, Tensor};

use super::Operation;
use super::operations::Operations;
use crate::stored::with_source;

pub struct GroupedExperts {
    /// It is held in 16 bits, as its input is and as checkpoints have it.
    router: Matrix,
    mixture: Box<Mixture>,
}

impl GroupedExperts {
    /// `None` if the kernels cannot route these experts.
    pub fn load(
        operations: &Operations,
        experts: &described::Experts,
        encodings: &Encodings,
        tensors: &Tensors,
    ) -> Result<Option<Self>> {
        let Operations { gpu, cpu, .. } = operations;
        let first = &experts.mlps[0];
        let encodings_of = |mlp: &described::Mlp| [encodings.of(&mlp.up), encodings.of(&mlp.down)];
        let has_kernels = experts.has_gpu_kernels()
            && Mixture::has_kernels(experts.mlps.len(), [first.up.inputs, first.down.inputs])
            && experts.mlps.iter().all(|mlp| encodings_of(mlp) == encodings_of(first))
            && Operation::OF_EXPERTS.iter().all(|&operation| operations.trusts(operation));
        let Some(activation) = first.up.activation.filter(|_| has_kernels && first.up.gated) else {
            return Ok(None);
        };

        let stack = |linear: fn(&described::Mlp) -> &Linear| {
            let (mut packed, mut biases) = (Packed::default(), Vec::<f32>::new());
            for linear in experts.mlps.iter().map(linear) {
                with_source(linear, encodings.of(linear), tensors, |source| {
                    biases.extend(source.bias.unwrap_or_default());
                    gpu.pack(cpu, source, &mut packed)
                })?;
            }
            let bias = linear(first).bias.then(|| Tensor::from_vec(biases, (experts.mlps.len(), ()), gpu.device()));
            Ok::<_, candle_core::Error>((gpu.upload_packed(&packed)?, bias.transpose()?))
        };
        let (up, up_bias) = stack(|mlp| &mlp.up)?;
        let (down, down_bias) = stack(|mlp| &mlp.down)?;
        let mixture = Mixture {
            up,
            down,
            biases: [up_bias, down_bias],
            activation,
            active: experts.active,
            renormalize: experts.renormalize,
        };
        let encoding = encodings.of(&experts.router);
        let router = with_source(&experts.router, encoding, tensors, |source| gpu.upload(cpu, source))?;
        Ok(Some(Self { router, mixture: mixture.into() }))
    }

    pub fn add_to(&self, gpu: &Gpu, sum: Tensor, routed: &Tensor, input: &Tensor) -> Result<Tensor> {
        let input = input.to_dtype(gpu.half())?;
        let scores = gpu.multiply(&routed.to_dtype(gpu.half())?, &self.router)?;
        gpu.add_experts(&sum, &input, &scores, &self.mixture)?;
        Ok(sum)
    }
}
