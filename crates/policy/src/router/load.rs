//! The work that a replica has been given.

use aloft_types::Priority;

/// What some requests ask of a replica.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Load {
    pub sequences: usize,
    pub pending_prefill_tokens: usize,
    pub kv_tokens: usize,
}

#[derive(Default)]
pub(super) struct LoadByPriority([Load; 3]);

impl Load {
    pub fn plus(self, other: Self) -> Self {
        self.zip(other, |a, b| a + b)
    }

    pub fn minus(self, other: Self) -> Self {
        self.zip(other, |a, b| a - b)
    }

    /// What the emptiest of some instances has of it.
    pub fn over(self, instances: usize) -> Self {
        self.zip(self, |total, _| total / instances)
    }

    fn zip(self, other: Self, combine: impl Fn(usize, usize) -> usize) -> Self {
        Self {
            sequences: combine(self.sequences, other.sequences),
            pending_prefill_tokens: combine(self.pending_prefill_tokens, other.pending_prefill_tokens),
            kv_tokens: combine(self.kv_tokens, other.kv_tokens),
        }
    }
}

impl LoadByPriority {
    /// The load that a request of this priority does not go ahead of.
    pub fn ahead_of(&self, priority: Priority) -> Load {
        self.0[..=priority as usize].iter().fold(Load::default(), |sum, load| sum.plus(*load))
    }

    pub fn sequences(&self) -> usize {
        self.0.iter().map(|load| load.sequences).sum()
    }

    pub fn replace(&mut self, priority: Priority, old: Load, new: Load) {
        let load = &mut self.0[priority as usize];
        *load = load.minus(old).plus(new);
    }
}
