//! What is measured of one model.

use std::time::Duration;

use crate::agreement::Agreement;

pub struct Outcome {
    /// `None` for a model whose tokens or vectors are not the reference's.
    pub agreement: Option<Agreement>,
    /// The share of answers that are the reference's, word for word.
    pub same_answers: Option<f64>,
    /// Over the prompts that have an expected answer.
    pub accuracy: Option<f64>,
    /// Prefilled and decoded, with the prompts batched as a server would batch them.
    pub tokens: usize,
    pub time: Duration,
}

/// The share that are true. `None` if there are none at all.
pub(crate) fn share(outcomes: impl Iterator<Item = bool>) -> Option<f64> {
    let (count, met) = outcomes.fold((0, 0), |(count, met), is_met| (count + 1, met + u32::from(is_met)));
    (count > 0).then(|| f64::from(met) / f64::from(count))
}
