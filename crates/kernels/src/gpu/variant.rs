//! The tuned kernels. Each has a simpler one behind it, which is used where it is not.

use super::Features;

/// In order of preference, where two do the same work.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Variant {
    /// Products of packed weights and many tokens, on Hopper's asynchronous tensor-core instruction.
    ProductWgmma,
    /// The same on the tensor-core instruction that every GPU has.
    ProductMma,
    /// Attention for prompts through shared memory, on each of those instructions.
    PrefillWgmma,
    PrefillMma,
    /// Attention for decoding, with long contexts split among warps.
    DecodeSplit,
    NormVectorized,
    ActivationVectorized,
    /// `top_k` and `top_p` by histograms.
    SamplingRadix,
}

impl Variant {
    pub const ALL: [Self; 8] = [
        Self::ProductWgmma,
        Self::ProductMma,
        Self::PrefillWgmma,
        Self::PrefillMma,
        Self::DecodeSplit,
        Self::NormVectorized,
        Self::ActivationVectorized,
        Self::SamplingRadix,
    ];

    pub fn runs_on(self, features: &Features) -> bool {
        match self {
            Self::ProductWgmma | Self::PrefillWgmma => features.has_wgmma,
            Self::ProductMma | Self::PrefillMma => features.has_copies,
            Self::DecodeSplit | Self::NormVectorized | Self::ActivationVectorized | Self::SamplingRadix => true,
        }
    }
}
