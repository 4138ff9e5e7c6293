//! A mixture of experts that the host routes. Each is multiplied once a step, by all the rows that chose it.

use aloft_checkpoint as described;
use candle_core::{Result, Tensor};

use crate::backend::{Backend, Loader};
use crate::parts::Mlp;

pub struct HostRouted<B: Backend> {
    router: B::Matrix,
    mlps: Vec<Mlp<B>>,
    active: usize,
    renormalize: bool,
}

impl<B: Backend> HostRouted<B> {
    pub fn load(loader: &mut Loader<'_, B>, experts: &described::Experts) -> Result<Self> {
        let mlps = experts.mlps.iter().map(|mlp| loader.mlp(mlp)).collect::<Result<_>>()?;
        Ok(Self {
            router: loader.matrix(&experts.router)?,
            mlps,
            active: experts.active,
            renormalize: experts.renormalize,
        })
    }

    /// A row adds up its experts in their own order, whichever other rows share them.
    pub fn add_to(&self, backend: &B, sum: Tensor, input: &Tensor) -> Result<Tensor> {
        let mut choosers = vec![(Vec::new(), Vec::new()); self.mlps.len()];
        for (row, scores) in (0u32..).zip(backend.matmul(input, &self.router)?.to_vec2()?) {
            for (expert, weight) in choose(&scores, self.active, self.renormalize) {
                choosers[expert].0.push(row);
                choosers[expert].1.push(weight);
            }
        }
        let (mut all_rows, mut outputs) = (Vec::new(), Vec::new());
        for (Mlp { up, down }, (rows, weights)) in
            self.mlps.iter().zip(choosers).filter(|(_, (rows, _))| !rows.is_empty())
        {
            let chosen = input.index_select(&Tensor::new(&rows[..], backend.device())?, 0)?;
            let output = backend.matmul(&backend.matmul(&chosen, up)?, down)?;
            outputs.push(output.broadcast_mul(&Tensor::from_vec(weights, ((), 1), backend.device())?)?);
            all_rows.extend(rows);
        }
        sum.index_add(&Tensor::new(all_rows, backend.device())?, &Tensor::cat(&outputs, 0)?, 0)
    }
}

/// The `active` experts with the highest scores, each with its weight.
pub fn choose(scores: &[f32], active: usize, renormalize: bool) -> Vec<(usize, f32)> {
    let mut ranked: Vec<usize> = (0..scores.len()).collect();
    ranked.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    // In f64, so that the rounding to f32 hides the differences between C libraries.
    let weight = |&expert: &usize| f64::from(scores[expert] - scores[ranked[0]]).exp();
    let total: f64 = ranked[..if renormalize { active } else { scores.len() }].iter().map(weight).sum();
    ranked[..active].iter().map(|expert| (*expert, (weight(expert) / total) as f32)).collect()
}
