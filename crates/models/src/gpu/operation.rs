//! The parts of the GPU path that are checked, and then trusted or avoided, as a whole.

use aloft_kernels::gpu::Variant;
use aloft_types::Named;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Embedding,
    Product,
    QuantizedWeights,
    Norm,
    Activation,
    RopeAndStore,
    Attention,
    Experts,
    Adapters,
    Sampling,
    Graphs,
    /// Where this is avoided a simpler kernel takes its place, and not the plain path.
    Variant(Variant),
}

impl Operation {
    /// Those that a mixture of experts needs if the GPU is to route it.
    pub(super) const OF_EXPERTS: [Self; 3] = [Self::Experts, Self::Product, Self::Activation];

    /// Whether steps can still be recorded as graphs when it is avoided. The plain path cannot be, but sampling comes
    /// after the graph.
    pub(super) fn is_outside_graphs(self) -> bool {
        matches!(self, Self::Sampling | Self::Experts | Self::Adapters | Self::Variant(_))
    }
}

impl Named for Operation {
    const ALL: &[Self] = &[
        Self::Embedding,
        Self::Product,
        Self::QuantizedWeights,
        Self::Norm,
        Self::Activation,
        Self::RopeAndStore,
        Self::Attention,
        Self::Experts,
        Self::Adapters,
        Self::Sampling,
        Self::Graphs,
        Self::Variant(Variant::NormVectorized),
        Self::Variant(Variant::ActivationVectorized),
        Self::Variant(Variant::SamplingRadix),
        Self::Variant(Variant::DecodeSplit),
        Self::Variant(Variant::PrefillMma),
        Self::Variant(Variant::PrefillWgmma),
        Self::Variant(Variant::ProductMma),
        Self::Variant(Variant::ProductWgmma),
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Embedding => "embedding",
            Self::Product => "product",
            Self::QuantizedWeights => "quantized-weights",
            Self::Norm => "norm",
            Self::Activation => "activation",
            Self::RopeAndStore => "rope-and-store",
            Self::Attention => "attention",
            Self::Experts => "experts",
            Self::Adapters => "adapters",
            Self::Sampling => "sampling",
            Self::Graphs => "graphs",
            Self::Variant(Variant::NormVectorized) => "norm-vectorized",
            Self::Variant(Variant::ActivationVectorized) => "activation-vectorized",
            Self::Variant(Variant::SamplingRadix) => "sampling-radix",
            Self::Variant(Variant::DecodeSplit) => "decode-split",
            Self::Variant(Variant::PrefillMma) => "prefill-mma",
            Self::Variant(Variant::PrefillWgmma) => "prefill-wgmma",
            Self::Variant(Variant::ProductMma) => "product-mma",
            Self::Variant(Variant::ProductWgmma) => "product-wgmma",
        }
    }
}
