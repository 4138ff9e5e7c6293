//! A decoder's blocks, laid out from its config and its family.

use aloft_types::arithmetic::{Activation, Reach};

use super::config::Config;
use super::families::Family;
use super::{Linear, Mlp, Norm, Role, Rope};

#[derive(Debug, Clone, PartialEq)]
pub struct Decoder {
    pub embedding_scale: f32,
    pub ropes: Vec<Rope>,
    pub layers: Vec<DecoderLayer>,
    pub final_norm: Norm,
    /// `None` when the embedding serves as the output matrix too.
    pub head: Option<Linear>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct DecoderLayer {
    pub attention_norm: Norm,
    pub qkv: Linear,
    /// For each head of the queries, and of the keys.
    pub head_norms: Option<[Norm; 2]>,
    /// Which of the model's ropes. `None` for a layer that is told no positions.
    pub rope: Option<usize>,
    pub reach: Reach,
    pub attention_output: Linear,
    pub mlp_norm: Norm,
    pub feed_forward: FeedForward,
    /// For what attention and the MLP give, before it joins the sum.
    pub output_norms: Option<[Norm; 2]>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum FeedForward {
    Dense(Mlp),
    Sparse(Experts),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Experts {
    pub router: Linear,
    pub mlps: Vec<Mlp>,
    /// How many of them each token goes through.
    pub active: usize,
    /// The chosen ones' weights are scaled to add up to 1.
    pub renormalize: bool,
}

impl Decoder {
    pub(super) fn linears(&self) -> Vec<&Linear> {
        let mut linears = Vec::from_iter(&self.head);
        for layer in &self.layers {
            linears.extend([&layer.qkv, &layer.attention_output]);
            linears.extend(layer.mlps().iter().flat_map(Mlp::linears));
            if let FeedForward::Sparse(experts) = &layer.feed_forward {
                linears.push(&experts.router);
            }
        }
        linears
    }

    /// Those that a GGUF file may have quantized.
    pub(crate) fn linears_mut(&mut self) -> Vec<&mut Linear> {
        let mut linears = Vec::from_iter(&mut self.head);
        for layer in &mut self.layers {
            let mlps = match &mut layer.feed_forward {
                FeedForward::Dense(mlp) => std::slice::from_mut(mlp),
                FeedForward::Sparse(experts) => &mut experts.mlps,
            };
            linears.extend([&mut layer.qkv, &mut layer.attention_output]);
            linears.extend(mlps.iter_mut().flat_map(|mlp| [&mut mlp.up, &mut mlp.down]));
        }
        linears
    }

    pub(super) fn norms(&self) -> Vec<&Norm> {
        let mut norms = vec![&self.final_norm];
        for layer in &self.layers {
            norms.extend([&layer.attention_norm, &layer.mlp_norm]);
            norms.extend(layer.head_norms.iter().chain(&layer.output_norms).flatten());
        }
        norms
    }
}

impl DecoderLayer {
    pub fn mlps(&self) -> &[Mlp] {
        match &self.feed_forward {
            FeedForward::Dense(mlp) => std::slice::from_ref(mlp),
            FeedForward::Sparse(experts) => &experts.mlps,
        }
    }

    /// The numbers that one token has at the widest point of its MLP, or of all its experts together.
    pub(crate) fn mlp_width(&self) -> usize {
        match &self.feed_forward {
            FeedForward::Dense(mlp) => mlp.up.rows(),
            FeedForward::Sparse(Experts { mlps, active, .. }) => active * mlps[0].up.rows().max(mlps[0].down.rows()),
        }
    }

    /// Multiply-adds for one token.
    pub(super) fn work(&self) -> u64 {
        let active = if let FeedForward::Sparse(experts) = &self.feed_forward { experts.active } else { 1 };
        let mlps = self.mlps()[..active].iter().flat_map(Mlp::linears);
        mlps.chain([&self.qkv, &self.attention_output]).map(Linear::size).sum()
    }
}

/// The embedding, and the decoder that follows it.
pub fn describe(config: &Config, family: &Family) -> Result<(Linear, Decoder), String> {
    let (keys, hidden) = (&config.decoder, config.hidden_size);
    let table = |name, role| Linear::table(name, config.vocab_size, hidden, role);
    let draft = Draft { config, family, activation: config.activation()?, ropes: Rope::all(config)? };
    let decoder = Decoder {
        embedding_scale: if family.sandwich_norms { (hidden as f32).sqrt() } else { 1.0 },
        layers: (0..config.num_hidden_layers).map(|index| draft.layer(index)).collect::<Result<_, _>>()?,
        final_norm: draft.norm("model.norm".into(), hidden),
        head: (!keys.tie_word_embeddings).then(|| table("lm_head", Role::Logits)),
        ropes: draft.ropes,
    };
    let embedding = table("model.embed_tokens", if keys.tie_word_embeddings { Role::Logits } else { Role::Ordinary });
    Ok((embedding, decoder))
}

struct Draft<'a> {
    config: &'a Config,
    family: &'a Family,
    activation: Activation,
    ropes: Vec<Rope>,
}

impl Draft<'_> {
    fn layer(&self, index: usize) -> Result<DecoderLayer, String> {
        let Self { config, family, .. } = self;
        let keys = &config.decoder;
        let hidden = config.hidden_size;
        let head_dim = config.head_dim();
        let name = |suffix: &str| format!("model.layers.{index}.{suffix}");
        let norm = |suffix: &str| self.norm(name(suffix), hidden);
        let queries = config.num_attention_heads * head_dim;
        let kv = config.kv_heads() * head_dim;
        let qkv: &[_] =
            if family.fused { &[("qkv", queries + 2 * kv)] } else { &[("q", queries), ("k", kv), ("v", kv)] };
        let qkv = qkv.iter().map(|&(part, rows)| (name(&format!("self_attn.{part}_proj")), rows));

        let slides =
            keys.layer_types.get(index).map_or((family.slides)(keys, index), |kind| kind == "sliding_attention");
        let window = keys.sliding_window.filter(|_| slides && keys.use_sliding_window);
        Ok(DecoderLayer {
            attention_norm: norm("input_layernorm"),
            qkv: Linear::new(qkv, hidden, keys.attention_bias || family.qkv_bias).in_role(Role::Attention),
            head_norms: family
                .head_norms
                .then(|| ["self_attn.q_norm", "self_attn.k_norm"].map(|suffix| self.norm(name(suffix), head_dim))),
            rope: (family.rotates)(keys, index).then_some(if slides { self.ropes.len() - 1 } else { 0 }),
            reach: window.map_or(Reach::Causal, Reach::Window),
            attention_output: Linear::new(
                [(name("self_attn.o_proj"), hidden)],
                queries,
                keys.attention_bias && !family.qkv_bias,
            ),
            mlp_norm: norm(if family.sandwich_norms {
                "pre_feedforward_layernorm"
            } else {
                "post_attention_layernorm"
            }),
            feed_forward: if (family.has_experts)(keys, index) {
                FeedForward::Sparse(self.experts(&name("mlp"))?)
            } else {
                FeedForward::Dense(self.mlp(&name("mlp"), config.intermediate_size))
            },
            output_norms: family
                .sandwich_norms
                .then(|| ["post_attention_layernorm", "post_feedforward_layernorm"].map(norm)),
        })
    }

    fn norm(&self, name: String, width: usize) -> Norm {
        Norm {
            name,
            width,
            epsilon: self.config.decoder.rms_norm_eps,
            bias: false,
            offset: self.family.sandwich_norms.into(),
        }
    }

    fn mlp(&self, name: &str, wide: usize) -> Mlp {
        let hidden = self.config.hidden_size;
        let bias = self.config.decoder.mlp_bias;
        let up: &[_] = if self.family.fused { &[("gate_up", 2 * wide)] } else { &[("gate", wide), ("up", wide)] };
        let up = Linear::new(up.iter().map(|&(part, rows)| (format!("{name}.{part}_proj"), rows)), hidden, bias);
        Mlp {
            up: Linear { activation: Some(self.activation), gated: true, ..up },
            down: Linear::new([(format!("{name}.down_proj"), hidden)], wide, bias).in_role(Role::MlpOutput),
        }
    }

    fn experts(&self, name: &str) -> Result<Experts, String> {
        let keys = &self.config.decoder;
        let count = keys.num_local_experts.unwrap_or(keys.num_experts);
        let active = keys.num_experts_per_tok;
        if !(1..=count).contains(&active) {
            return Err(format!("`num_experts_per_tok` is {active}, and there are {count} experts"));
        }
        Ok(Experts {
            router: Linear::table(&format!("{name}.gate"), count, self.config.hidden_size, Role::Exact),
            mlps: (0..count)
                .map(|expert| self.mlp(&format!("{name}.experts.{expert}"), keys.moe_intermediate_size))
                .collect(),
            active,
            renormalize: keys.norm_topk_prob,
        })
    }
}
