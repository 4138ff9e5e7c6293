//! What follows attention in a layer: an MLP, a mixture of experts, or both.

use super::{Linear, Mlp, NameAndShape, Norm};

#[derive(Debug, Clone, PartialEq)]
pub enum FeedForward {
    Dense(Mlp),
    Sparse {
        experts: Box<Experts>,
        /// An expert that every token goes through.
        shared: Option<Mlp>,
        /// It gives one number, whose sigmoid is that expert's weight.
        shared_gate: Option<Linear>,
    },
    Branches(Box<Branches>),
}

/// An MLP and experts side by side, as in Gemma 4. The router and the experts each read their own norm of the sum.
#[derive(Debug, Clone, PartialEq)]
pub struct Branches {
    pub mlp: Mlp,
    pub experts: Experts,
    pub router_norm: Norm,
    pub experts_norm: Norm,
    /// For what the MLP and the experts give.
    pub output_norms: [Norm; 2],
}

#[derive(Debug, Clone, PartialEq)]
pub struct Experts {
    pub router: Linear,
    pub mlps: Vec<Mlp>,
    /// How many of them each token goes through.
    pub active: usize,
    /// The chosen ones' weights are scaled to add up to 1.
    pub renormalize: bool,
    /// Without it, the weights are a softmax.
    pub sigmoid: Option<SigmoidRouting>,
    /// A factor for each expert's weight.
    pub scales: Option<NameAndShape>,
}

/// Each expert's weight is the sigmoid of its own score.
#[derive(Debug, Clone, PartialEq)]
pub struct SigmoidRouting {
    /// Added to the weights, only to choose among them.
    pub biases: NameAndShape,
    /// The experts are in equal groups, and are chosen from those whose two best are best.
    pub groups: usize,
    pub kept_groups: usize,
    /// Multiplies every weight at the end.
    pub scale: f32,
}

impl FeedForward {
    pub fn experts(&self) -> Option<&Experts> {
        self.parts().1
    }

    pub(super) fn linears(&self) -> Vec<&Linear> {
        let (always, experts) = self.parts();
        let mlps = always.into_iter().chain(experts.into_iter().flat_map(|experts| &experts.mlps));
        let shared_gate = if let Self::Sparse { shared_gate, .. } = self { shared_gate.as_ref() } else { None };
        mlps.flat_map(Mlp::linears).chain(experts.map(|experts| &experts.router)).chain(shared_gate).collect()
    }

    pub(super) fn mlps_mut(&mut self) -> Vec<&mut Mlp> {
        match self {
            Self::Dense(mlp) => vec![mlp],
            Self::Sparse { experts, shared, .. } => experts.mlps.iter_mut().chain(shared).collect(),
            Self::Branches(branches) => branches.experts.mlps.iter_mut().chain([&mut branches.mlp]).collect(),
        }
    }

    pub(super) fn vectors(&self) -> Vec<NameAndShape> {
        let mut vectors = Vec::new();
        if let Some(Experts { sigmoid, scales, .. }) = self.experts() {
            vectors.extend(sigmoid.iter().map(|routing| &routing.biases).chain(scales).cloned());
        }
        if let Self::Branches(branches) = self {
            let norms = [&branches.router_norm, &branches.experts_norm].into_iter().chain(&branches.output_norms);
            vectors.extend(norms.flat_map(Norm::tensors));
        }
        vectors
    }

    /// The numbers that one token has at the widest point of its MLP, or of all its experts together.
    pub(crate) fn width(&self) -> usize {
        let (always, experts) = self.parts();
        let chosen = |Experts { mlps, active, .. }: &Experts| active * mlps[0].up.rows().max(mlps[0].down.rows());
        always.map_or(0, |mlp| mlp.up.rows()).max(experts.map_or(0, chosen))
    }

    /// Multiply-adds for one token.
    pub(super) fn work(&self) -> u64 {
        let (always, experts) = self.parts();
        let chosen = experts.into_iter().flat_map(|experts| &experts.mlps[..experts.active]);
        always.into_iter().chain(chosen).map(Mlp::size).sum()
    }

    fn parts(&self) -> (Option<&Mlp>, Option<&Experts>) {
        match self {
            Self::Dense(mlp) => (Some(mlp), None),
            Self::Sparse { experts, shared, .. } => (shared.as_ref(), Some(experts)),
            Self::Branches(branches) => (Some(&branches.mlp), Some(&branches.experts)),
        }
    }
}

impl Experts {
    /// Whether a GPU's kernels can route them.
    pub fn has_gpu_kernels(&self) -> bool {
        self.sigmoid.is_none() && self.scales.is_none() && !self.router.bias && self.mlps[0].clamp.is_none()
    }
}
