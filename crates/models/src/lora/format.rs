//! What a backend must do to have adapters.

use std::ops::Range;

use aloft_checkpoint::{Linear, Tensors};
use aloft_kernels::LowRankSource;
use candle_core::{Result, Tensor};

/// How a backend holds adapters, and multiplies by them. It is also used on the threads that load them.
pub trait Format: Clone + Send + Sync + 'static {
    /// One adapter's, to one matrix.
    type Updates: Send + Sync;
    type Head: Send + Sync;

    fn updates(&self, sources: &[LowRankSource]) -> Result<Self::Updates>;

    fn head(&self, linear: &Linear, tensors: &Tensors) -> Result<Self::Head>;

    /// What each run of rows' updates make of `input`, in rows of `width`. All else is zero.
    fn addend(&self, input: &Tensor, runs: &[(Range<usize>, &Self::Updates)], width: usize) -> Result<Tensor>;

    fn logits(&self, input: &Tensor, head: &Self::Head) -> Result<Tensor>;
}
