//! One layer: attention, and then an MLP or experts.

use aloft_checkpoint as described;
use candle_core::{DType, Result, Tensor};

use crate::backend::{Attention, Backend, Loader, Norm};
use crate::parts::Mlp;

/// What passes from one layer to the next.
pub struct Rows {
    pub sum: Tensor,
    /// What the next block reads of the sum.
    pub normed: Tensor,
    pub layer_inputs: Option<Tensor>,
}

/// See [`described::Layer`].
pub struct Layer<B: Backend> {
    pub attention_norm: Option<Norm<B>>,
    qkv: B::Matrix,
    /// Those that attention does not apply itself, each with its width.
    qkv_norms: [Option<(Norm<B>, usize)>; 3],
    attention: Attention<B>,
    attention_output: B::Matrix,
    mlp_norm: Option<Norm<B>>,
    feed_forward: FeedForward<B>,
    output_norms: Option<[Norm<B>; 2]>,
    own_input: Option<(Mlp<B>, Norm<B>)>,
    scale: Option<f32>,
    is_post_norm: bool,
}

enum FeedForward<B: Backend> {
    Dense(Mlp<B>),
    Sparse { experts: B::Experts, shared: Option<Mlp<B>> },
    Branches(Box<Branches<B>>),
}

/// See [`described::Branches`].
struct Branches<B: Backend> {
    mlp: Mlp<B>,
    experts: B::Experts,
    /// For the router, and for the experts.
    input_norms: [Norm<B>; 2],
    output_norms: [Norm<B>; 2],
}

impl<B: Backend> Layer<B> {
    pub fn load(loader: &mut Loader<'_, B>, layer: &described::Layer) -> Result<Self> {
        let attention = &layer.attention;
        let separate_norm = |which: usize| {
            let norm = attention.norms[which].as_ref().filter(|_| !attention.has_head_norms());
            norm.map(|norm| loader.norm(norm).map(|loaded| (loaded, norm.width))).transpose()
        };
        Ok(Self {
            attention_norm: loader.optional_norm(layer.attention_norm.as_ref())?,
            qkv_norms: [separate_norm(0)?, separate_norm(1)?, separate_norm(2)?],
            qkv: loader.matrix(&attention.qkv)?,
            attention: Attention::load(loader, attention)?,
            attention_output: loader.matrix(&attention.output)?,
            mlp_norm: loader.optional_norm(layer.mlp_norm.as_ref())?,
            feed_forward: FeedForward::load(loader, &layer.feed_forward)?,
            output_norms: layer.output_norms.as_ref().map(|norms| loader.norm_pair(norms.each_ref())).transpose()?,
            own_input: match &layer.own_input {
                Some((mlp, norm)) => Some((loader.mlp(mlp)?, loader.norm(norm)?)),
                None => None,
            },
            scale: loader.values(layer.scale.as_ref())?.pop(),
            is_post_norm: loader.checkpoint.architecture.stack.is_post_norm,
        })
    }

    pub fn attend(&self, backend: &mut B, input: &Tensor, step: &B::Step) -> Result<Tensor> {
        let mut qkv = backend.matmul(input, &self.qkv)?;
        let heads = self.attention.heads;
        let widths = [heads.query, heads.kv, heads.kv].map(|count| count * heads.dim);
        if !self.attention.stores {
            qkv = qkv.pad_with_zeros(1, 0, widths[1] + widths[2])?;
        }
        if self.qkv_norms.iter().any(Option::is_some) {
            let (mut parts, mut start) = (Vec::new(), 0);
            for (width, norm) in widths.into_iter().zip(&self.qkv_norms) {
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
            qkv = Tensor::cat(&parts, 1)?.contiguous()?;
        }
        backend.attend(&qkv, &self.attention, step)
    }

    /// All that follows attention. It returns the sum, and what the block with the `next` norm reads of that.
    pub fn finish(
        &self,
        backend: &B,
        sum: Tensor,
        attended: &Tensor,
        own_input: Option<Tensor>,
        next: Option<&Norm<B>>,
    ) -> Result<[Tensor; 2]> {
        let product = (attended, &self.attention_output);
        let [sum, input] = self.add(backend, sum, product, self.output_norm(0), self.mlp_norm.as_ref())?;
        if self.own_input.is_none() && self.scale.is_none() {
            return self.feed_forward(backend, sum, &input, next);
        }
        let [mut sum, _] = self.feed_forward(backend, sum, &input, None)?;
        if let Some(((mlp, norm), own_input)) = self.own_input.as_ref().zip(own_input) {
            let gated = (mlp.widen(backend, &sum)? * own_input)?;
            sum = backend.add_normed(sum, (&gated, &mlp.down), Some(norm))?;
        }
        self.with_norm(backend, (sum * f64::from(self.scale.unwrap_or(1.0)))?, next)
    }

    fn feed_forward(&self, backend: &B, sum: Tensor, input: &Tensor, next: Option<&Norm<B>>) -> Result<[Tensor; 2]> {
        let add_mlp = |sum, mlp: &Mlp<B>| {
            self.add(backend, sum, (&mlp.widen(backend, input)?, &mlp.down), self.output_norm(1), next)
        };
        match &self.feed_forward {
            FeedForward::Dense(mlp) => add_mlp(sum, mlp),
            FeedForward::Sparse { experts, shared } => {
                let sum = backend.add_experts(sum, input, input, experts)?;
                match shared {
                    Some(mlp) => add_mlp(sum, mlp),
                    None => self.with_norm(backend, sum, next),
                }
            }
            FeedForward::Branches(branches) => {
                let both = branches.run(backend, &sum, input)?;
                let both = self.output_norm(1).map_or(Ok(both.clone()), |norm| backend.norm(&both, norm))?;
                self.with_norm(backend, (sum + both)?, next)
            }
        }
    }

    /// Adds a product, under its `own` norm, to the sum.
    fn add(
        &self,
        backend: &B,
        sum: Tensor,
        product: (&Tensor, &B::Matrix),
        own: Option<&Norm<B>>,
        next: Option<&Norm<B>>,
    ) -> Result<[Tensor; 2]> {
        match next {
            Some(next) if next.bias.is_none() && !self.is_post_norm => backend.add_and_norm(sum, product, own, next),
            _ => self.with_norm(backend, backend.add_normed(sum, product, own)?, next),
        }
    }

    fn with_norm(&self, backend: &B, sum: Tensor, next: Option<&Norm<B>>) -> Result<[Tensor; 2]> {
        let normed = next.map_or(Ok(sum.clone()), |norm| backend.norm(&sum, norm))?;
        Ok([if self.is_post_norm { normed.clone() } else { sum }, normed])
    }

    fn output_norm(&self, block: usize) -> Option<&Norm<B>> {
        self.output_norms.as_ref().map(|norms| &norms[block])
    }
}

impl<B: Backend> FeedForward<B> {
    fn load(loader: &mut Loader<'_, B>, feed_forward: &described::FeedForward) -> Result<Self> {
        Ok(match feed_forward {
            described::FeedForward::Dense(mlp) => Self::Dense(loader.mlp(mlp)?),
            described::FeedForward::Sparse { experts, shared } => Self::Sparse {
                experts: B::load_experts(loader, experts)?,
                shared: shared.as_ref().map(|mlp| loader.mlp(mlp)).transpose()?,
            },
            described::FeedForward::Branches(branches) => Self::Branches(Box::new(Branches {
                mlp: loader.mlp(&branches.mlp)?,
                experts: B::load_experts(loader, &branches.experts)?,
                input_norms: loader.norm_pair([&branches.router_norm, &branches.experts_norm])?,
                output_norms: loader.norm_pair(branches.output_norms.each_ref())?,
            })),
        })
    }
}

impl<B: Backend> Branches<B> {
    fn run(&self, backend: &B, sum: &Tensor, mlp_input: &Tensor) -> Result<Tensor> {
        let [routed, input] = self.input_norms.each_ref().map(|norm| backend.norm(sum, norm));
        let sparse = backend.add_experts(sum.zeros_like()?, &routed?, &input?, &self.experts)?;
        let [dense_norm, sparse_norm] = &self.output_norms;
        backend.norm(&self.mlp.run(backend, mlp_input)?, dense_norm)? + backend.norm(&sparse, sparse_norm)?
    }
}
