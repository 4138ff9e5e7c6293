//! The layers of a transformer, whether it generates or encodes.

use aloft_types::arithmetic::{Growth, Reach};

use super::config::KvHeads;
use super::{FeedForward, Linear, LinearAttention, Mlp, NameAndShape, Norm, Rope};

#[derive(Debug, Clone, PartialEq)]
pub struct Stack {
    pub embedding_scale: f32,
    /// Of the embedding. Its result is the first running sum.
    pub input_norm: Option<Norm>,
    /// So is the result of every other norm of the sum, as in BERT.
    pub is_post_norm: bool,
    pub ropes: Vec<Rope>,
    pub layer_inputs: Option<LayerInputs>,
    pub layers: Vec<Layer>,
    pub final_norm: Norm,
}

/// What each token gives to each layer apart, in the small Gemma 4 models.
#[derive(Debug, Clone, PartialEq)]
pub struct LayerInputs {
    /// Each has the layers' columns side by side. The second is of the token's ordinary embedding.
    pub table: Linear,
    pub projection: Linear,
    /// For each layer's part of that projection.
    pub norm: Norm,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Layer {
    pub attention_norm: Option<Norm>,
    pub mixer: Mixer,
    pub mlp_norm: Option<Norm>,
    pub feed_forward: FeedForward,
    /// For what attention and the MLP give, before it joins the sum.
    pub output_norms: Option<[Norm; 2]>,
    /// An MLP that the layer's own part of [`LayerInputs`] gates, and the norm of what that gives.
    pub own_input: Option<(Mlp, Norm)>,
    /// One number, which multiplies the sum.
    pub scale: Option<NameAndShape>,
}

/// What brings earlier positions into a layer.
#[derive(Debug, Clone, PartialEq)]
pub enum Mixer {
    Attention(Box<Attention>),
    Linear(Box<LinearAttention>),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Attention {
    /// Only the queries, unless the layer `stores`.
    pub qkv: Linear,
    pub kv_heads: KvHeads,
    /// Layers with the same heads and the same slot keep their keys and values in one place.
    pub slot: usize,
    /// Otherwise an earlier layer has filled that slot.
    pub stores: bool,
    /// For the queries, the keys and the values. Each takes one head at a time, or all together.
    pub norms: [Option<Norm>; 3],
    /// Which of the stack's ropes. `None` for a layer that is told no positions.
    pub rope: Option<usize>,
    pub reach: Reach,
    pub scoring: Scoring,
    /// The sigmoid of what it gives multiplies what the heads give.
    pub gate: Option<Linear>,
    pub output: Linear,
}

/// See [`aloft_types::arithmetic::Scoring`].
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Scoring {
    pub scale: f32,
    pub growth: Option<Growth>,
    pub cap: Option<f32>,
    pub sinks: Option<NameAndShape>,
    /// A row for each of T5's buckets of distances, and a column for each head.
    pub bucket_biases: Option<NameAndShape>,
}

impl Stack {
    pub fn attentions(&self) -> impl Iterator<Item = &Attention> {
        self.layers.iter().filter_map(|layer| match &layer.mixer {
            Mixer::Attention(attention) => Some(&**attention),
            Mixer::Linear(_) => None,
        })
    }

    pub fn first_attention(&self) -> &Attention {
        self.attentions().next().expect("a config in which no layer attends is refused")
    }

    pub fn linear_attentions(&self) -> impl Iterator<Item = &LinearAttention> {
        self.layers.iter().filter_map(|layer| match &layer.mixer {
            Mixer::Attention(_) => None,
            Mixer::Linear(linear) => Some(&**linear),
        })
    }

    pub(crate) fn linears(&self) -> Vec<&Linear> {
        let mut linears: Vec<_> = self.layer_inputs.iter().flat_map(|own| [&own.table, &own.projection]).collect();
        for layer in &self.layers {
            linears.extend(layer.mixer.linears());
            linears.extend(layer.feed_forward.linears());
            linears.extend(layer.own_input.iter().flat_map(|(mlp, _)| mlp.linears()));
        }
        linears
    }

    pub(super) fn linears_mut(&mut self) -> Vec<&mut Linear> {
        let mut linears: Vec<_> =
            self.layer_inputs.iter_mut().flat_map(|own| [&mut own.table, &mut own.projection]).collect();
        for layer in &mut self.layers {
            match &mut layer.mixer {
                Mixer::Attention(own) => {
                    linears.extend([&mut own.qkv, &mut own.output].into_iter().chain(&mut own.gate))
                }
                Mixer::Linear(own) => linears.extend([&mut own.qkvz, &mut own.output]),
            }
            let mlps = layer.feed_forward.mlps_mut().into_iter().chain(layer.own_input.as_mut().map(|(mlp, _)| mlp));
            linears.extend(mlps.flat_map(|mlp| [&mut mlp.up, &mut mlp.down]));
        }
        linears
    }

    /// Every tensor that is not part of a [`Linear`].
    pub(super) fn vectors(&self) -> Vec<NameAndShape> {
        let mut norms: Vec<_> = self.input_norm.iter().chain([&self.final_norm]).collect();
        norms.extend(self.layer_inputs.as_ref().map(|inputs| &inputs.norm));
        let mut others = Vec::new();
        for layer in &self.layers {
            norms.extend([&layer.attention_norm, &layer.mlp_norm].into_iter().flatten());
            norms.extend(layer.output_norms.iter().flatten().chain(layer.own_input.as_ref().map(|(_, norm)| norm)));
            others.extend(layer.scale.iter().cloned().chain(layer.feed_forward.vectors()));
        }
        for Attention { norms: qkv_norms, scoring, .. } in self.attentions() {
            norms.extend(qkv_norms.iter().flatten());
            others.extend([&scoring.sinks, &scoring.bucket_biases].into_iter().flatten().cloned());
        }
        others.extend(self.linear_attentions().flat_map(LinearAttention::vectors));
        norms.into_iter().flat_map(Norm::tensors).chain(others).collect()
    }
}

impl Layer {
    /// Multiply-adds for one token.
    pub(super) fn work(&self) -> u64 {
        let own_input = self.own_input.iter().map(|(mlp, _)| mlp.size()).sum::<u64>();
        self.mixer.work() + self.feed_forward.work() + own_input
    }
}

impl Mixer {
    /// The largest of the matrices that read the layer's input.
    pub fn input(&self) -> &Linear {
        self.linears()[0]
    }

    /// The numbers that one token has at its widest point.
    pub(crate) fn width(&self) -> usize {
        match self {
            Self::Attention(own) => {
                own.output.inputs * (1 + usize::from(own.gate.is_some())) + 2 * own.kv_heads.count * own.kv_heads.dim
            }
            Self::Linear(own) => own.qkvz.rows() + own.output.inputs,
        }
    }

    fn linears(&self) -> Vec<&Linear> {
        match self {
            Self::Attention(own) => [&own.qkv, &own.output].into_iter().chain(&own.gate).collect(),
            Self::Linear(own) => vec![&own.qkvz, &own.output, &own.rates],
        }
    }

    fn work(&self) -> u64 {
        let products: u64 = self.linears().into_iter().map(Linear::size).sum();
        let Self::Linear(own) = self else { return products };
        // Each number of a state is decayed, read twice and written.
        products + 4 * (own.output.inputs * own.heads.key_dim) as u64
    }
}

impl Attention {
    /// Whether the queries and the keys are normalized a head at a time, and the values not at all.
    pub fn has_head_norms(&self) -> bool {
        matches!(&self.norms, [Some(queries), Some(keys), None] if [queries.width, keys.width] == [self.kv_heads.dim; 2])
    }

    /// Whether a GPU's kernel computes it, for sequences of up to `context`.
    pub fn has_gpu_kernel(&self, context: usize) -> bool {
        let Scoring { growth, cap, sinks, bucket_biases, .. } = &self.scoring;
        let grows = growth.is_some_and(|growth| context > growth.interval);
        !(grows
            || cap.is_some()
            || sinks.is_some()
            || bucket_biases.is_some()
            || matches!(self.reach, Reach::Around(_)))
    }
}
