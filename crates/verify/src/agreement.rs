//! Comparing what two models make of one position, or of one text.

use std::collections::BTreeMap;

/// Of the reference's tokens, this many of the likeliest are kept for each position. The rest count as one.
const KEPT_TOKENS: usize = 64;
/// Keeps the logarithm finite where rounding leaves nothing for the rest.
const LEAST_PROBABILITY: f64 = 1e-12;

/// What the reference gave.
pub enum Trace {
    /// Its likeliest tokens, best first, with their probabilities.
    Tokens(Vec<(usize, f64)>),
    Vector(Vec<f32>),
}

/// The probabilities of one position's likeliest tokens, by their bytes.
pub type Likeliest = BTreeMap<Vec<u8>, f64>;

/// Sums over positions, or over texts.
#[derive(Debug, Clone, Copy, Default)]
pub struct Agreement {
    count: usize,
    divergence: f64,
    same_best: Option<usize>,
}

impl Trace {
    pub fn of_logits(logits: &[f32]) -> Self {
        let mut tokens: Vec<(usize, f64)> = probabilities(logits).into_iter().enumerate().collect();
        let (kept, best_first) = (KEPT_TOKENS.min(tokens.len()), |a: &(usize, f64), b: &(usize, f64)| {
            b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
        });
        tokens.select_nth_unstable_by(kept - 1, best_first);
        tokens[..kept].sort_by(best_first);
        Self::Tokens(tokens[..kept].to_vec())
    }
}

impl Agreement {
    pub(crate) fn add(&mut self, reference: &Trace, row: &[f32]) {
        self.count += 1;
        self.divergence += match reference {
            Trace::Tokens(tokens) => {
                let ours = probabilities(row);
                *self.same_best.get_or_insert(0) += usize::from(ours.iter().all(|&other| other <= ours[tokens[0].0]));
                let pairs = || tokens.iter().map(|&(token, theirs)| (theirs, ours[token]));
                let rest = pairs().fold((1.0, 1.0), |rest, (theirs, ours)| (rest.0 - theirs, rest.1 - ours));
                pairs().chain([rest]).map(|(theirs, ours)| kullback_leibler(theirs, ours)).sum()
            }
            // A reranker's score, as the odds that the document is relevant.
            Trace::Vector(theirs) if theirs.len() == 1 => {
                let theirs = probabilities(&[theirs[0], 0.0]);
                let ours = probabilities(&[row[0], 0.0]);
                kullback_leibler(theirs[0], ours[0]) + kullback_leibler(theirs[1], ours[1])
            }
            Trace::Vector(theirs) => {
                let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| f64::from(a * b)).sum::<f64>();
                1.0 - dot(theirs, row) / (dot(theirs, theirs) * dot(row, row)).sqrt()
            }
        };
    }

    /// For a position at which only each model's likeliest tokens are known. What is not known is taken in the other
    /// model's favour, so the divergence errs low.
    pub(crate) fn add_likeliest(&mut self, reference: &Likeliest, other: &Likeliest, is_same_best: bool) {
        let least_listed = other.values().copied().fold(1.0, f64::min);
        let unlisted_limit = least_listed.min(1.0 - other.values().sum::<f64>()).max(0.0);
        let (mut their_rest, mut our_rest) = (1.0, 1.0);
        for (token, &theirs) in reference {
            let Some(ours) = other.get(token).copied().or((theirs > least_listed).then_some(unlisted_limit)) else {
                continue;
            };
            self.divergence += kullback_leibler(theirs, ours);
            (their_rest, our_rest) = (their_rest - theirs, our_rest - ours);
        }
        // Several unlisted tokens cannot all be at their limit, and would leave the rest nothing.
        self.divergence += kullback_leibler(their_rest, f64::max(our_rest, unlisted_limit));
        self.count += 1;
        *self.same_best.get_or_insert(0) += usize::from(is_same_best);
    }

    /// The mean Kullback-Leibler divergence from the reference in nats; for embeddings, the cosine distance.
    pub fn divergence(&self) -> f64 {
        let mean = self.divergence / self.count.max(1) as f64;
        if mean.is_nan() { f64::INFINITY } else { mean.max(0.0) }
    }

    /// The share of positions at which the likeliest token is the reference's. `None` for an encoder.
    pub fn top_1(&self) -> Option<f64> {
        self.same_best.map(|same| same as f64 / self.count as f64)
    }
}

fn kullback_leibler(theirs: f64, ours: f64) -> f64 {
    theirs.max(0.0) * (theirs.max(LEAST_PROBABILITY) / ours.max(LEAST_PROBABILITY)).ln()
}

fn probabilities(logits: &[f32]) -> Vec<f64> {
    let highest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let weights: Vec<f64> = logits.iter().map(|logit| (logit - highest).exp().into()).collect();
    let total: f64 = weights.iter().sum();
    weights.into_iter().map(|weight| weight / total).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn divergence_is_that_of_the_distributions_and_zero_for_the_same() {
        let theirs = [0.5_f32, 0.25, 0.25].map(f32::ln);
        let ours = [0.25_f32, 0.5, 0.25].map(f32::ln);
        let mut agreement = Agreement::default();
        agreement.add(&Trace::of_logits(&theirs), &theirs.map(|logit| logit + 3.0));
        assert!(agreement.divergence() < 1e-6 && agreement.top_1() == Some(1.0));
        agreement.add(&Trace::of_logits(&theirs), &ours);
        assert!((agreement.divergence() - 0.25 * 2_f64.ln() / 2.0).abs() < 1e-6 && agreement.top_1() == Some(0.5));
    }
}
