//! A mixture of experts that the host routes. Each is multiplied once a step, by all the rows that chose it.

use aloft_checkpoint::{self as described, SigmoidRouting};
use candle_core::{Result, Tensor};

use crate::backend::{Backend, Loader};
use crate::parts::Mlp;

pub struct HostRouted<B: Backend> {
    router: B::Matrix,
    mlps: Vec<Mlp<B>>,
    active: usize,
    renormalize: bool,
    /// With its biases.
    sigmoid: Option<(SigmoidRouting, Vec<f32>)>,
    /// It may be empty.
    scales: Vec<f32>,
}

impl<B: Backend> HostRouted<B> {
    pub fn load(loader: &mut Loader<'_, B>, experts: &described::Experts) -> Result<Self> {
        let mlps = experts.mlps.iter().map(|mlp| loader.mlp(mlp)).collect::<Result<_>>()?;
        Ok(Self {
            router: loader.matrix(&experts.router)?,
            mlps,
            active: experts.active,
            renormalize: experts.renormalize,
            sigmoid: match &experts.sigmoid {
                Some(routing) => Some((routing.clone(), loader.values(Some(&routing.biases))?)),
                None => None,
            },
            scales: loader.values(experts.scales.as_ref())?,
        })
    }

    /// A row adds up its experts in their own order, whichever other rows share them.
    pub fn add_to(&self, backend: &B, sum: Tensor, routed: &Tensor, input: &Tensor) -> Result<Tensor> {
        let mut choosers = vec![(Vec::new(), Vec::new()); self.mlps.len()];
        for (row, scores) in (0u32..).zip(backend.matmul(routed, &self.router)?.to_vec2()?) {
            for (expert, weight) in self.route(&scores) {
                choosers[expert].0.push(row);
                choosers[expert].1.push(weight * self.scales.get(expert).unwrap_or(&1.0));
            }
        }
        let (mut all_rows, mut outputs) = (Vec::new(), Vec::new());
        for (mlp, (rows, weights)) in self.mlps.iter().zip(choosers).filter(|(_, (rows, _))| !rows.is_empty()) {
            let chosen = input.index_select(&Tensor::new(&rows[..], backend.device())?, 0)?;
            let output = mlp.run(backend, &chosen)?;
            outputs.push(output.broadcast_mul(&Tensor::from_vec(weights, ((), 1), backend.device())?)?);
            all_rows.extend(rows);
        }
        sum.index_add(&Tensor::new(all_rows, backend.device())?, &Tensor::cat(&outputs, 0)?, 0)
    }

    fn route(&self, scores: &[f32]) -> Vec<(usize, f32)> {
        let Some((routing, biases)) = &self.sigmoid else { return choose(scores, self.active, self.renormalize) };
        let weights: Vec<f32> = scores.iter().map(|&score| (1.0 + f64::from(-score).exp()).recip() as f32).collect();
        let mut merits: Vec<f32> = weights.iter().zip(biases).map(|(weight, bias)| weight + bias).collect();
        let size = merits.len() / routing.groups;
        let two_best = |group: &[f32]| ranked(group).into_iter().take(2).map(|expert| group[expert]).sum();
        let groups: Vec<f32> = merits.chunks(size).map(two_best).collect();
        for dropped in ranked(&groups).into_iter().skip(routing.kept_groups) {
            merits[dropped * size..][..size].fill(f32::NEG_INFINITY);
        }
        let chosen = &ranked(&merits)[..self.active];
        let total =
            if self.renormalize { chosen.iter().map(|&expert| weights[expert]).sum::<f32>() + 1e-20 } else { 1.0 };
        chosen.iter().map(|&expert| (expert, weights[expert] / total * routing.scale)).collect()
    }
}

/// The indices of `scores`, from the highest down.
fn ranked(scores: &[f32]) -> Vec<usize> {
    let mut ranked: Vec<usize> = (0..scores.len()).collect();
    ranked.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    ranked
}

/// The `active` experts with the highest scores, each with its weight.
pub fn choose(scores: &[f32], active: usize, renormalize: bool) -> Vec<(usize, f32)> {
    let ranked = ranked(scores);
    // In f64, so that the rounding to f32 hides the differences between C libraries.
    let weight = |&expert: &usize| f64::from(scores[expert] - scores[ranked[0]]).exp();
    let total: f64 = ranked[..if renormalize { active } else { scores.len() }].iter().map(weight).sum();
    ranked[..active].iter().map(|expert| (*expert, (weight(expert) / total) as f32)).collect()
}
