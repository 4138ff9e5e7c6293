//! Linear attention by the gated delta rule, which Qwen3-Next and Qwen3.5 have in most layers.

use aloft_types::arithmetic::DeltaHeads;

use super::config::Config;
use super::{Linear, NameAndShape, Norm, Role};
use crate::tensors::Fused;

/// See [`aloft_types::arithmetic::DeltaRule`].
#[derive(Debug, Clone, PartialEq)]
pub struct LinearAttention {
    pub heads: DeltaHeads,
    /// Gives the queries, the keys, the values and the output's gates.
    pub qkvz: Linear,
    /// Gives each value head's writing strength, and then each one's time step.
    pub rates: Linear,
    /// A row for each number of the queries, keys and values, and a column for each tap.
    pub convolution: NameAndShape,
    pub log_decays: NameAndShape,
    pub step_biases: NameAndShape,
    pub norm: Norm,
    pub output: Linear,
    /// Its place among the layers that keep a state.
    pub slot: usize,
}

impl LinearAttention {
    pub(super) fn describe(config: &Config, name: &str, slot: usize) -> Result<Self, String> {
        let heads = config.delta_heads()?;
        let (keys, values) = (heads.keys * heads.key_dim, heads.values * heads.value_dim);
        let linear = |parts: &[(&str, usize)]| {
            let parts = parts.iter().map(|&(part, rows)| (format!("{name}.in_proj_{part}"), rows));
            Linear::new(parts, config.hidden_size, false)
        };
        Ok(Self {
            heads,
            qkvz: linear(&[("q", keys), ("k", keys), ("v", values), ("z", values)]).in_role(Role::Attention),
            rates: linear(&[("b", heads.values), ("a", heads.values)]).in_role(Role::Exact),
            convolution: (format!("{name}.conv1d.weight"), vec![heads.channels(), heads.taps]),
            log_decays: (format!("{name}.A_log"), vec![heads.values]),
            step_biases: (format!("{name}.dt_bias"), vec![heads.values]),
            norm: Norm::rms(format!("{name}.norm"), heads.value_dim, config.norm_eps),
            output: Linear::table(&format!("{name}.out_proj"), config.hidden_size, values, Role::Ordinary),
            slot,
        })
    }

    /// The ways in which files keep its inputs' matrices together. Qwen3-Next has a run of each for every key head.
    pub(super) fn fused(&self) -> [Fused; 5] {
        let DeltaHeads { keys, values, key_dim, value_dim, .. } = self.heads;
        let fused = |whole: &str, runs: &[usize], repeats: usize| {
            let letters = whole.trim_end_matches("_whole").chars();
            let parts = letters.zip(runs).map(|(part, run)| (format!(".in_proj_{part}."), run / repeats));
            Fused { name: format!(".in_proj_{whole}."), parts: parts.collect() }
        };
        let qkvz = [keys * key_dim, keys * key_dim, values * value_dim, values * value_dim];
        [
            fused("qkv", &qkvz, 1),
            fused("qkvz", &qkvz, keys),
            fused("qkvz_whole", &qkvz, 1),
            fused("ba", &[values; 2], keys),
            fused("ba_whole", &[values; 2], 1),
        ]
    }

    pub(super) fn vectors(&self) -> impl Iterator<Item = NameAndShape> {
        [&self.convolution, &self.log_decays, &self.step_biases].into_iter().cloned().chain(self.norm.tensors())
    }
}
