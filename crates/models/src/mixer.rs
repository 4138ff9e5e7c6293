//! What brings earlier positions into a layer: attention, or linear attention.

use aloft_checkpoint as described;
use aloft_types::arithmetic::DeltaRule;
use candle_core::{DType, Result, Tensor};

use crate::backend::{Attention, Backend, Loader, Norm};

pub struct Mixer<B: Backend> {
    input: B::Matrix,
    kind: Kind<B>,
    /// It multiplies what [`Self::mix`] gives.
    pub output: B::Matrix,
}

enum Kind<B: Backend> {
    Attention {
        how: Attention<B>,
        /// Those that attention does not apply itself, each with its width.
        norms: [Option<(Norm<B>, usize)>; 3],
        gate: Option<B::Matrix>,
    },
    Linear {
        rule: DeltaRule,
        rates: B::Matrix,
    },
}

impl<B: Backend> Mixer<B> {
    pub fn load(loader: &mut Loader<'_, B>, mixer: &described::Mixer) -> Result<Self> {
        let (kind, output) = match mixer {
            described::Mixer::Attention(attention) => (Kind::attention(loader, attention)?, &attention.output),
            described::Mixer::Linear(linear) => (Kind::linear(loader, linear)?, &linear.output),
        };
        Ok(Self { input: loader.matrix(mixer.input())?, kind, output: loader.matrix(output)? })
    }

    pub fn mix(&self, backend: &mut B, input: &Tensor, step: &B::Step) -> Result<Tensor> {
        let projected = backend.matmul(input, &self.input)?;
        match &self.kind {
            Kind::Attention { how, norms, gate } => {
                let attended = backend.attend(&complete(backend, projected, how, norms)?, how, step)?;
                match gate {
                    Some(gate) => backend.gate(&attended, &backend.matmul(input, gate)?),
                    None => Ok(attended),
                }
            }
            Kind::Linear { rule, rates } => {
                let rates = backend.matmul(input, rates)?;
                backend.delta_rule([&projected, &rates], rule, step)
            }
        }
    }
}

impl<B: Backend> Kind<B> {
    fn attention(loader: &mut Loader<'_, B>, attention: &described::Attention) -> Result<Self> {
        let separate_norm = |which: usize| {
            let norm = attention.norms[which].as_ref().filter(|_| !attention.has_head_norms());
            norm.map(|norm| loader.norm(norm).map(|loaded| (loaded, norm.width))).transpose()
        };
        Ok(Self::Attention {
            how: Attention::load(loader, attention)?,
            norms: [separate_norm(0)?, separate_norm(1)?, separate_norm(2)?],
            gate: attention.gate.as_ref().map(|gate| loader.matrix(gate)).transpose()?,
        })
    }

    fn linear(loader: &mut Loader<'_, B>, linear: &described::LinearAttention) -> Result<Self> {
        let (heads, by_channel) = (linear.heads, loader.values(Some(&linear.convolution))?);
        let rule = DeltaRule {
            heads,
            slot: linear.slot,
            convolution: (0..heads.taps)
                .flat_map(|tap| by_channel[tap..].iter().step_by(heads.taps))
                .copied()
                .collect(),
            log_decays: loader.values(Some(&linear.log_decays))?,
            step_biases: loader.values(Some(&linear.step_biases))?,
            norm_weight: loader.values(linear.norm.weight().as_ref())?,
            norm_epsilon: linear.norm.epsilon,
        };
        Ok(Self::Linear { rule, rates: loader.matrix(&linear.rates)? })
    }
}

/// Gives queries that come alone some keys and values, which are not read, and applies `norms`.
fn complete<B: Backend>(
    backend: &B,
    mut qkv: Tensor,
    how: &Attention<B>,
    norms: &[Option<(Norm<B>, usize)>; 3],
) -> Result<Tensor> {
    let widths = [how.heads.query, how.heads.kv, how.heads.kv].map(|count| count * how.heads.dim);
    if !how.stores {
        qkv = qkv.pad_with_zeros(1, 0, widths[1] + widths[2])?;
    }
    if norms.iter().all(Option::is_none) {
        return Ok(qkv);
    }
    let (mut parts, mut start) = (Vec::new(), 0);
    for (width, norm) in widths.into_iter().zip(norms) {
        let part = qkv.narrow(1, start, width)?;
        parts.push(match norm {
            Some((norm, own_width)) => {
                let normed = backend.norm(&part.contiguous()?.reshape(((), *own_width))?, norm)?;
                normed.to_dtype(DType::F32)?.reshape(part.shape())?
            }
            None => part,
        });
        start += width;
    }
    Tensor::cat(&parts, 1)?.contiguous()
}
