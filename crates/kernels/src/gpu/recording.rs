//! What a graph must keep alive.

use std::collections::{HashMap, HashSet};

use candle_core::{Tensor, TensorId};

/// The tensors of a recording that is under way.
#[derive(Default)]
pub(super) struct Recording {
    /// Each run makes and frees these for itself.
    pub made: HashSet<TensorId>,
    pub borrowed: HashMap<TensorId, Tensor>,
}
