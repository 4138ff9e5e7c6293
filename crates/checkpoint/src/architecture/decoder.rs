//! The layers of a family of decoders, laid out from its config.

use aloft_types::arithmetic::{Activation, Clamp, Reach};

use super::config::{Config, KvHeads};
use super::families::{Family, Mixture, QkvNorms};
use super::feed_forward::{Branches, Experts, FeedForward, SigmoidRouting};
use super::stack::{Attention, Layer, LayerInputs, Mixer, Scoring, Stack};
use super::{Linear, LinearAttention, Mlp, Norm, Role, Rope};
use crate::error::needs_engine;

pub const EMBEDDING: &str = "model.embed_tokens";
pub const HEAD: &str = "lm_head";

/// A stack that `generates` keeps every layer's keys and values. Any other needs them for one layer at a time.
pub fn describe(config: &Config, family: &Family, generates: bool) -> Result<Stack, String> {
    if (0..config.num_hidden_layers).all(|index| config.is_linear(index)) {
        return Err(needs_engine("all its layers have linear attention"));
    }
    let residual_scale = config.residual_multiplier.unwrap_or(1.0);
    let mut draft = Draft {
        config,
        family,
        activation: config.activation()?,
        // Granite scales all that joins the sum. Dividing the sum by that leaves only the embedding to scale, and epsilon.
        sum_epsilon: config.norm_eps / residual_scale.powi(2),
        keeps_every_layer: generates || config.num_kv_shared_layers > 0,
        ropes: Vec::new(),
        stored: Vec::new(),
    };
    let usual_scale = if family.scales_embedding { (config.hidden_size as f32).sqrt() } else { 1.0 };
    let logit_scale = config.logits_scaling.filter(|_| generates).map_or(1.0, f32::recip);
    Ok(Stack {
        embedding_scale: config.embedding_multiplier.unwrap_or(usual_scale) / residual_scale,
        input_norm: None,
        is_post_norm: false,
        layer_inputs: draft.layer_inputs()?,
        layers: (0..config.num_hidden_layers).map(|index| draft.layer(index)).collect::<Result<_, _>>()?,
        final_norm: Norm { scale: logit_scale, ..draft.sum_norm("model.norm".into()) },
        ropes: draft.ropes,
    })
}

/// The beginnings of the names of tensors that a checkpoint may have, and transformers does not read.
pub fn unread_tensors(config: &Config) -> Vec<String> {
    let layers = config.num_hidden_layers;
    let predictors = (layers..layers + config.num_nextn_predict_layers).map(|index| format!("model.layers.{index}."));
    let sharing = layers.saturating_sub(config.num_kv_shared_layers)..layers;
    predictors
        .chain(sharing.flat_map(|index| ["k_", "v_"].map(|part| format!("model.layers.{index}.self_attn.{part}"))))
        .collect()
}

pub fn is_bidirectional(config: &Config) -> bool {
    !config.is_causal || config.use_bidirectional_attention == true || config.use_bidirectional_attention == "all"
}

struct Draft<'a> {
    config: &'a Config,
    family: &'a Family,
    activation: Activation,
    sum_epsilon: f32,
    keeps_every_layer: bool,
    ropes: Vec<Rope>,
    /// For each layer so far that stores keys and values: whether it slides, its heads, and its slot.
    stored: Vec<(bool, KvHeads, usize)>,
}

impl Draft<'_> {
    fn layer(&mut self, index: usize) -> Result<Layer, String> {
        let Self { config, family, .. } = *self;
        let name = |suffix: &str| format!("model.layers.{index}.{suffix}");
        let mixer = if config.is_linear(index) {
            let slot = (0..index).filter(|&earlier| config.is_linear(earlier)).count();
            Mixer::Linear(LinearAttention::describe(config, &name("linear_attn"), slot)?.into())
        } else {
            Mixer::Attention(self.attention(index, &name("self_attn"))?.into())
        };
        let norm = |suffix: &str| self.sum_norm(name(suffix));
        let [attention_norm, mlp_norm] = family.norms.inputs.map_or([None, None], |names| names.map(norm).map(Some));
        let wide = config.intermediate_size * if config.use_double_wide_mlp && !config.stores(index) { 2 } else { 1 };
        let mlp = self.mlp(&name("mlp"), wide);
        let feed_forward = if !(family.has_experts)(config, index) {
            FeedForward::Dense(mlp)
        } else if family.mixture == Mixture::Gemma {
            FeedForward::Branches(Box::new(Branches {
                mlp,
                experts: self.experts(&name("mlp"))?,
                router_norm: Norm { scale: (config.hidden_size as f32).sqrt().recip(), ..norm("mlp.gate_norm") },
                experts_norm: norm("pre_feedforward_layernorm_2"),
                output_norms: ["post_feedforward_layernorm_1", "post_feedforward_layernorm_2"].map(norm),
            }))
        } else {
            let shared_width = config.shared_expert_intermediate_size + config.n_shared_experts * config.expert_width();
            let shared = (shared_width > 0).then(|| self.mlp(&name("mlp.shared_experts"), shared_width));
            let shared_gate = (config.shared_expert_intermediate_size > 0)
                .then(|| Linear::table(&name("mlp.shared_expert_gate"), 1, config.hidden_size, Role::Exact));
            FeedForward::Sparse { experts: Box::new(self.experts(&name("mlp"))?), shared, shared_gate }
        };
        let (hidden, own_width) = (config.hidden_size, config.hidden_size_per_layer_input);
        let own_input = (own_width > 0).then(|| {
            let gate = Linear::table(&name("per_layer_input_gate"), own_width, hidden, Role::Ordinary);
            let down = Linear::table(&name("per_layer_projection"), hidden, own_width, Role::MlpOutput);
            let mlp = Mlp { up: Linear { activation: Some(self.activation), ..gate }, clamp: None, down };
            (mlp, norm("post_per_layer_input_norm"))
        });
        Ok(Layer {
            attention_norm,
            mixer,
            mlp_norm,
            feed_forward,
            output_norms: family.norms.outputs.map(|names| names.map(norm)),
            own_input,
            scale: family.scales_layers.then(|| (name("layer_scalar"), vec![1])),
        })
    }

    fn attention(&mut self, index: usize, name: &str) -> Result<Attention, String> {
        let Self { config, family, .. } = *self;
        let slides = config.slides(index)?.unwrap_or((family.slides)(config, index));
        let kv_heads = config.kv_heads_of(index, slides)?;
        let stores = config.stores(index);
        let slot = self.slot(slides, kv_heads, stores)?;
        let rope = Rope::of(config, slides && family.has_local_rope, kv_heads.dim)?;

        let (queries, kv) = (config.num_attention_heads * kv_heads.dim, kv_heads.count * kv_heads.dim);
        let parts: &[_] = match stores {
            false => &[("q", queries)],
            true if family.fused_qkv => &[("qkv", queries + 2 * kv)],
            true if config.attention_k_eq_v && !slides => &[("q", queries), ("k", kv), ("k", kv)],
            true => &[("q", queries), ("k", kv), ("v", kv)],
        };
        let parts = parts.iter().map(|&(part, rows)| (format!("{name}.{part}_proj"), rows));
        let norm = |part: &str, width| Some(self.norm(format!("{name}.{part}_norm"), width));
        let norms = match (family.qkv_norms)(config) {
            QkvNorms::None => [None, None, None],
            QkvNorms::AllHeadsTogether => [norm("q", queries), norm("k", kv), None],
            _ if !stores => [norm("q", kv_heads.dim), None, None],
            QkvNorms::EachHead => [norm("q", kv_heads.dim), norm("k", kv_heads.dim), None],
            QkvNorms::EachHeadAndValues => {
                let unweighted = norm("v", kv_heads.dim).map(|norm| Norm { name: None, ..norm });
                [norm("q", kv_heads.dim), norm("k", kv_heads.dim), unweighted]
            }
        };
        let usual_scale = config.query_pre_attn_scalar.unwrap_or(kv_heads.dim as f32).sqrt().recip();
        let [qkv_bias, output_bias] = (family.biases)(config);
        Ok(Attention {
            qkv: Linear::new(parts, config.hidden_size, qkv_bias).in_role(Role::Attention),
            kv_heads,
            slot,
            stores,
            norms,
            reach: self.reach(slides),
            scoring: Scoring {
                scale: config.attention_multiplier.unwrap_or(usual_scale),
                growth: rope.growth,
                cap: config.attn_logit_softcapping,
                sinks: family.has_sinks.then(|| (format!("{name}.sinks"), vec![config.num_attention_heads])),
                bucket_biases: None,
            },
            gate: family.gates_attention.then(|| {
                Linear::new([(format!("{name}.gate_proj"), queries)], config.hidden_size, qkv_bias)
                    .in_role(Role::Attention)
            }),
            output: Linear::new([(format!("{name}.o_proj"), config.hidden_size)], queries, output_bias),
            rope: (family.rotates)(config, index).then(|| rope.place_in(&mut self.ropes)),
        })
    }

    /// A layer that stores nothing shares the slot of the last one like it that does.
    fn slot(&mut self, slides: bool, heads: KvHeads, stores: bool) -> Result<usize, String> {
        if !stores {
            let shared = self.stored.iter().rfind(|earlier| (earlier.0, earlier.1) == (slides, heads));
            let problem = "`num_kv_shared_layers` leaves a layer with none to take its keys and values from";
            return shared.map(|&(.., slot)| slot).ok_or_else(|| problem.into());
        }
        let slot = self.stored.iter().filter(|earlier| self.keeps_every_layer && earlier.1 == heads).count();
        self.stored.push((slides, heads, slot));
        Ok(slot)
    }

    fn reach(&self, slides: bool) -> Reach {
        let window = self.config.window().filter(|_| slides);
        match (window, is_bidirectional(self.config)) {
            (None, false) => Reach::Causal,
            (Some(window), false) => Reach::Window(window),
            (None, true) => Reach::Everywhere,
            (Some(window), true) if self.config.is_causal || self.family.has_local_rope => Reach::Around(window / 2),
            (Some(window), true) => Reach::Around(window),
        }
    }

    fn layer_inputs(&self) -> Result<Option<LayerInputs>, String> {
        let config = self.config;
        let (width, rows) = (config.hidden_size_per_layer_input, config.vocab_size_per_layer_input);
        if width == 0 {
            return Ok(None);
        } else if rows < config.vocab_size {
            return Err(format!("`vocab_size_per_layer_input` is {rows}, which is less than `vocab_size`"));
        }
        let all = config.num_hidden_layers * width;
        Ok(Some(LayerInputs {
            table: Linear::table("model.embed_tokens_per_layer", rows, all, Role::Ordinary),
            projection: Linear::table("model.per_layer_model_projection", all, config.hidden_size, Role::Ordinary),
            norm: self.norm("model.per_layer_projection_norm".into(), width),
        }))
    }

    fn norm(&self, name: String, width: usize) -> Norm {
        Norm { offset: self.family.norm_offset, ..Norm::rms(name, width, self.config.norm_eps) }
    }

    fn sum_norm(&self, name: String) -> Norm {
        Norm { epsilon: self.sum_epsilon, ..self.norm(name, self.config.hidden_size) }
    }

    fn mlp(&self, name: &str, wide: usize) -> Mlp {
        let Config { hidden_size, mlp_bias, swiglu_alpha, swiglu_limit, .. } = *self.config;
        let up = Linear::new(["gate", "up"].map(|part| (format!("{name}.{part}_proj"), wide)), hidden_size, mlp_bias);
        let clamp = swiglu_alpha.zip(swiglu_limit).map(|(alpha, limit)| Clamp { alpha, limit });
        Mlp {
            up: if clamp.is_some() { up } else { Linear { activation: Some(self.activation), gated: true, ..up } },
            clamp,
            down: Linear::new([(format!("{name}.down_proj"), hidden_size)], wide, mlp_bias).in_role(Role::MlpOutput),
        }
    }

    fn experts(&self, name: &str) -> Result<Experts, String> {
        let Self { config, family, .. } = *self;
        let (count, active) = (config.num_experts, config.num_experts_per_tok);
        let (groups, kept_groups) = config.n_group.map_or((1, 1), |groups| (groups, config.topk_group));
        if !count.is_multiple_of(groups) || !(1..=groups).contains(&kept_groups) {
            return Err(format!(
                "`n_group` and `topk_group` cannot keep {kept_groups} of {groups} groups of {count} experts"
            ));
        } else if !(1..=count / groups * kept_groups).contains(&active) {
            return Err(format!(
                "`num_experts_per_tok` is {active}, and there are {} experts",
                count / groups * kept_groups
            ));
        }
        let router = Linear::table(&format!("{name}.gate"), count, config.hidden_size, Role::Exact);
        Ok(Experts {
            router: Linear { bias: family.mixture == Mixture::GptOss, ..router },
            mlps: (0..count)
                .map(|expert| self.mlp(&format!("{name}.experts.{expert}"), config.expert_width()))
                .collect(),
            active,
            renormalize: config.norm_topk_prob,
            sigmoid: (family.mixture == Mixture::Sigmoid).then(|| SigmoidRouting {
                biases: (format!("{name}.gate.e_score_correction_bias"), vec![count]),
                groups,
                kept_groups,
                scale: config.routed_scaling_factor.unwrap_or(1.0),
            }),
            scales: (family.mixture == Mixture::Gemma).then(|| (format!("{name}.per_expert_scale"), vec![count])),
        })
    }
}
