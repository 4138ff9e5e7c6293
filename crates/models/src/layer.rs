//! One layer: attention, and then an MLP or experts.

use aloft_checkpoint as described;
use candle_core::{Result, Tensor};

use crate::backend::{Backend, Loader, Norm};
use crate::mixer::Mixer;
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
    pub mixer: Mixer<B>,
    mlp_norm: Option<Norm<B>>,
    feed_forward: FeedForward<B>,
    output_norms: Option<[Norm<B>; 2]>,
    own_input: Option<(Mlp<B>, Norm<B>)>,
    scale: Option<f32>,
    is_post_norm: bool,
}

enum FeedForward<B: Backend> {
    Dense(Mlp<B>),
    Sparse { experts: B::Experts, shared: Option<Mlp<B>>, shared_gate: Option<B::Matrix> },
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
        Ok(Self {
            attention_norm: loader.optional_norm(layer.attention_norm.as_ref())?,
            mixer: Mixer::load(loader, &layer.mixer)?,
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

    /// All that follows attention. It returns the sum, and what the block with the `next` norm reads of that.
    pub fn finish(
        &self,
        backend: &B,
        sum: Tensor,
        attended: &Tensor,
        own_input: Option<Tensor>,
        next: Option<&Norm<B>>,
    ) -> Result<[Tensor; 2]> {
        let product = (attended, &self.mixer.output);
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
        let add_mlp =
            |sum, wide: Tensor, mlp: &Mlp<B>| self.add(backend, sum, (&wide, &mlp.down), self.output_norm(1), next);
        match &self.feed_forward {
            FeedForward::Dense(mlp) => add_mlp(sum, mlp.widen(backend, input)?, mlp),
            FeedForward::Sparse { experts, shared, shared_gate } => {
                let sum = backend.add_experts(sum, input, input, experts)?;
                let Some(mlp) = shared else { return self.with_norm(backend, sum, next) };
                let mut wide = mlp.widen(backend, input)?;
                if let Some(gate) = shared_gate {
                    wide = backend.gate(&wide, &backend.matmul(input, gate)?)?;
                }
                add_mlp(sum, wide, mlp)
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
            described::FeedForward::Sparse { experts, shared, shared_gate } => Self::Sparse {
                experts: B::load_experts(loader, experts)?,
                shared: shared.as_ref().map(|mlp| loader.mlp(mlp)).transpose()?,
                shared_gate: shared_gate.as_ref().map(|gate| loader.matrix(gate)).transpose()?,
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
