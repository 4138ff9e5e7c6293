//! Rotary position frequencies, with the scalings that stretch a model's context.

use std::f64::consts::TAU;

use aloft_types::arithmetic::Growth;
use serde::Deserialize;
use serde_json::Value;

use super::config::Config;
use crate::error::needs_engine;

#[derive(Debug, Clone, PartialEq)]
pub struct Rope {
    /// Radians a position, for each pair of a head's dimensions.
    pub frequencies: Vec<f32>,
    /// YaRN lengthens queries and keys as it turns them.
    pub magnitude: f32,
    /// Configs have it among the rope's settings, though attention applies it.
    pub(super) growth: Option<Growth>,
    /// LongRoPE has other frequencies for contexts past this one.
    stretched: Option<(usize, Vec<f32>)>,
}

/// `rope_scaling`, or its newer form `rope_parameters`.
#[derive(Default, Deserialize)]
struct RopeConfig {
    rope_type: Option<String>,
    #[serde(rename = "type")]
    older_type: Option<String>,
    rope_theta: Option<f64>,
    factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    attention_factor: Option<f64>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
    truncate: Option<bool>,
    partial_rotary_factor: Option<f64>,
    short_factor: Option<Vec<f64>>,
    long_factor: Option<Vec<f64>>,
    llama_4_scaling_beta: Option<f32>,
}

impl Rope {
    pub fn from_frequencies(frequencies: Vec<f32>, magnitude: f32) -> Self {
        Self { frequencies, magnitude, growth: None, stretched: None }
    }

    /// One that `is_local` has the settings that some families keep for their sliding layers.
    pub(super) fn of(model: &Config, is_local: bool, head_dim: usize) -> Result<Self, String> {
        let settings = if model.rope_scaling.is_null() { &model.rope_parameters } else { &model.rope_scaling };
        if is_local {
            Self::new(&settings["sliding_attention"], model.rope_local_base_freq.or(model.rope_theta), model, head_dim)
        } else {
            Self::new(settings.get("full_attention").unwrap_or(settings), model.rope_theta, model, head_dim)
        }
    }

    /// Its index among `ropes`, which gain it if they lack it.
    pub(super) fn place_in(self, ropes: &mut Vec<Self>) -> usize {
        ropes.iter().position(|known| *known == self).unwrap_or_else(|| {
            ropes.push(self);
            ropes.len() - 1
        })
    }

    fn new(settings: &Value, top_level_theta: Option<f64>, model: &Config, whole_head: usize) -> Result<Self, String> {
        let config =
            Option::<RopeConfig>::deserialize(settings).map_err(|error| format!("its rope settings: {error}"))?;
        let config = config.unwrap_or_default();
        let max_context = model.max_position_embeddings;
        let share = config.partial_rotary_factor.or(model.partial_rotary_factor).unwrap_or(1.0);
        let kind = config.rope_type.as_deref().or(config.older_type.as_deref()).unwrap_or("default");
        let rotated = (whole_head as f64 * share.min(1.0) + 1e-9) as usize;
        // A proportional rope spans the whole head, and leaves its slowest pairs still.
        let head_dim = if kind == "proportional" { whole_head } else { rotated };
        if !head_dim.is_multiple_of(2) {
            return Err(format!("{head_dim} dimensions of a head are to be rotated, and that takes an even number"));
        }
        let theta = config.rope_theta.or(top_level_theta).unwrap_or(10_000.0);
        let trained_context = model.original_max_position_embeddings.or(config.original_max_position_embeddings);
        let trained_context = trained_context.unwrap_or(max_context as f64);
        let required = |key: &str, value: Option<f64>| value.ok_or(format!("`{kind}` rope scaling needs `{key}`"));
        let unscaled = |pair: usize| theta.powf(-2.0 * pair as f64 / head_dim as f64);

        // Every scaling slows each pair by `factor`, not at all, or by a blend of the two.
        let blend = |factor: f64, magnitude: f64, slowed_share: &dyn Fn(usize) -> f64| {
            let frequency = |pair| unscaled(pair) * (1.0 + slowed_share(pair).clamp(0.0, 1.0) * (factor.recip() - 1.0));
            Self::from_frequencies((0..head_dim / 2).map(|pair| frequency(pair) as f32).collect(), magnitude as f32)
        };
        let mut rope = match kind {
            // A dynamic rope changes only past `max_position_embeddings`, which no context does.
            "default" | "mrope" | "dynamic" => blend(1.0, 1.0, &|_| 0.0),
            "proportional" => blend(config.factor.unwrap_or(1.0), 1.0, &|_| 1.0),
            "linear" => blend(required("factor", config.factor)?, 1.0, &|_| 1.0),
            "llama3" => {
                let low = required("low_freq_factor", config.low_freq_factor)?;
                let high = required("high_freq_factor", config.high_freq_factor)?;
                let turns = |pair| trained_context * unscaled(pair) / TAU;
                blend(required("factor", config.factor)?, 1.0, &|pair| (high - turns(pair)) / (high - low))
            }
            "yarn" => {
                let factor = config.factor.unwrap_or(max_context as f64 / trained_context);
                let (first, last) = config.yarn_ramp(head_dim as f64, theta, trained_context);
                blend(factor, config.yarn_magnitude(factor), &|pair| (pair as f64 - first) / (last - first).max(1e-3))
            }
            "longrope" | "su" => {
                let slowed = |key: &str, factors: &Option<Vec<f64>>| match factors {
                    Some(factors) if factors.len() == head_dim / 2 => {
                        Ok(factors.iter().enumerate().map(|(pair, factor)| (unscaled(pair) / factor) as f32).collect())
                    }
                    _ => Err(format!("`{kind}` rope scaling needs {} numbers in `{key}`", head_dim / 2)),
                };
                let factor = config.factor.unwrap_or(max_context as f64 / trained_context).max(1.0);
                Self {
                    frequencies: slowed("short_factor", &config.short_factor)?,
                    magnitude: config.attention_factor.unwrap_or((1.0 + factor.ln() / trained_context.ln()).sqrt())
                        as f32,
                    growth: None,
                    stretched: Some((trained_context as usize, slowed("long_factor", &config.long_factor)?)),
                }
            }
            _ => return Err(needs_engine(&format!("it has `{kind:.64}` rope scaling"))),
        };
        let usable = rope.frequencies.iter().chain([&rope.magnitude]).all(|value| value.is_finite() && *value > 0.0);
        rope.frequencies[rotated / 2..].fill(0.0);
        rope.growth =
            config.llama_4_scaling_beta.map(|rate| Growth { rate, interval: trained_context.max(1.0) as usize });
        if usable { Ok(rope) } else { Err("its rope settings give no usable frequencies".into()) }
    }

    pub(super) fn is_stretched(&self, context: usize) -> bool {
        self.stretched.as_ref().is_some_and(|(trained, _)| context > *trained)
    }

    /// transformers changes frequencies once a sequence grows long, which would spoil its cached model. So,
    /// as in vLLM and llama.cpp, the model's `context` chooses them.
    pub(super) fn for_context(&self, context: usize) -> Self {
        let stretched = self.stretched.clone().filter(|_| self.is_stretched(context));
        Self { frequencies: stretched.map_or(self.frequencies.clone(), |(_, long)| long), stretched: None, ..*self }
    }

    /// Each pair's cosine at `position`, then each pair's sine.
    pub fn rotation(&self, position: usize) -> impl Iterator<Item = f32> {
        // The angle is an f32, as in transformers: it is what the model was trained with.
        // Its sine is taken in f64 and then rounded, which hides the differences between C libraries.
        let angles = self.frequencies.iter().map(move |frequency| f64::from(position as f32 * frequency));
        angles.clone().map(f64::cos).chain(angles.map(f64::sin)).map(|value| value as f32 * self.magnitude)
    }
}

impl RopeConfig {
    /// The pairs between which YaRN goes from unscaled to fully slowed.
    fn yarn_ramp(&self, head_dim: f64, theta: f64, trained_context: f64) -> (f64, f64) {
        let pair_that_turns = |turns: f64| head_dim * (trained_context / (turns * TAU)).ln() / (2.0 * theta.ln());
        let first = pair_that_turns(self.beta_fast.unwrap_or(32.0));
        let last = pair_that_turns(self.beta_slow.unwrap_or(1.0));
        let (first, last) = if self.truncate == Some(false) { (first, last) } else { (first.floor(), last.ceil()) };
        (first.max(0.0), last.min(head_dim - 1.0))
    }

    fn yarn_magnitude(&self, factor: f64) -> f64 {
        let magnitude = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        self.attention_factor.unwrap_or(match (self.mscale, self.mscale_all_dim) {
            (Some(weight), Some(all)) if weight != 0.0 && all != 0.0 => magnitude(weight) / magnitude(all),
            _ => magnitude(1.0),
        })
    }
}
