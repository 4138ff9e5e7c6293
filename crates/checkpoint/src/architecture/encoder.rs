//! The families that only encode, and their layers.

use aloft_types::arithmetic::Reach;

use super::config::{Config, activation};
use super::keys::Keys;
use super::readout::{Pooling, Readout, Stage};
use super::stack::{Attention, Layer, Mixer, Scoring, Stack};
use super::{Encoder, FeedForward, Linear, Mlp, Norm, Role, Rope};

/// MPNet's, whatever its config says.
const DISTANCE_BUCKETS: usize = 32;

pub struct EncoderFamily {
    pub model_type: &'static str,
    pub keys: Keys,
    words: &'static str,
    input_norm: &'static str,
    positions: Positions,
    /// Without one, each of a layer's norms follows its block and not precedes it.
    final_norm: Option<&'static str>,
    /// What the names below follow, with a layer's number.
    layers: &'static str,
    qkv: &'static [&'static str],
    attention_output: &'static str,
    norms: [&'static str; 2],
    up: &'static [&'static str],
    is_gated: bool,
    down: &'static str,
    /// The matrices of a head that scores, before and after its activation.
    classifier: [&'static str; 2],
}

#[derive(PartialEq)]
enum Positions {
    Table,
    /// The table's rows up to the padding token's are skipped.
    TableAfterPadding,
    /// Likewise, and each head has a bias for each distance.
    TableAndBiases,
    Rope,
}

pub const FAMILIES: [EncoderFamily; 7] = [
    BERT,
    ROBERTA,
    EncoderFamily { model_type: "xlm-roberta", ..ROBERTA },
    EncoderFamily { model_type: "camembert", ..ROBERTA },
    MPNET,
    NOMIC,
    MODERNBERT,
];

const ENCODER: &str = r#"{"hidden_act": "gelu", "max_position_embeddings": 512, "norm_eps": 1e-12, "pad_token_id": 1,
    "attention_bias": true, "mlp_bias": true, "norm_bias": true, "tie_word_embeddings": null}"#;
const EPSILON: (&str, &str) = ("layer_norm_eps", "norm_eps");

const BERT: EncoderFamily = EncoderFamily {
    model_type: "bert",
    keys: Keys {
        defaults: &[ENCODER, r#"{"type_vocab_size": 2}"#],
        fixed: r#"{"position_embedding_type": "absolute", "is_decoder": false}"#,
        aliases: &[EPSILON],
    },
    words: "embeddings.word_embeddings",
    input_norm: "embeddings.LayerNorm",
    positions: Positions::Table,
    final_norm: None,
    layers: "encoder.layer",
    qkv: &["attention.self.query", "attention.self.key", "attention.self.value"],
    attention_output: "attention.output.dense",
    norms: ["attention.output.LayerNorm", "output.LayerNorm"],
    up: &["intermediate.dense"],
    is_gated: false,
    down: "output.dense",
    classifier: ["pooler.dense", "classifier"],
};

const ROBERTA: EncoderFamily = EncoderFamily {
    model_type: "roberta",
    positions: Positions::TableAfterPadding,
    classifier: ["classifier.dense", "classifier.out_proj"],
    ..BERT
};

const MPNET: EncoderFamily = EncoderFamily {
    model_type: "mpnet",
    keys: Keys { defaults: &[ENCODER], fixed: r#"{"relative_attention_num_buckets": 32}"#, aliases: &[EPSILON] },
    positions: Positions::TableAndBiases,
    qkv: &["attention.attn.q", "attention.attn.k", "attention.attn.v"],
    attention_output: "attention.attn.o",
    norms: ["attention.LayerNorm", "output.LayerNorm"],
    ..ROBERTA
};

/// Its first checkpoints name their keys as GPT-2 does.
const NOMIC: EncoderFamily = EncoderFamily {
    model_type: "nomic_bert",
    keys: Keys {
        defaults: &[
            ENCODER,
            r#"{"hidden_act": "silu", "max_position_embeddings": 2048, "type_vocab_size": 2, "attention_bias": false,
                "mlp_bias": false, "rope_theta": 1000, "rope_scaling": null, "rope_parameters": null}"#,
        ],
        fixed: r#"{"activation_function": "swiglu", "prenorm": false, "causal": false, "parallel_block": false,
            "use_rms_norm": false, "qkv_proj_bias": false, "mlp_fc1_bias": false, "mlp_fc2_bias": false,
            "rotary_emb_fraction": 1, "rotary_emb_interleaved": false, "rotary_emb_scale_base": null,
            "scale_attn_weights": true, "moe_every_n_layers": 0}"#,
        aliases: &[
            EPSILON,
            ("layer_norm_epsilon", "norm_eps"),
            ("n_embd", "hidden_size"),
            ("n_inner", "intermediate_size"),
            ("n_layer", "num_hidden_layers"),
            ("n_head", "num_attention_heads"),
            ("rotary_emb_base", "rope_theta"),
        ],
    },
    input_norm: "emb_ln",
    positions: Positions::Rope,
    layers: "encoder.layers",
    qkv: &["attn.Wqkv"],
    attention_output: "attn.out_proj",
    norms: ["norm1", "norm2"],
    up: &["mlp.fc12", "mlp.fc11"],
    is_gated: true,
    down: "mlp.fc2",
    ..BERT
};

const MODERNBERT: EncoderFamily = EncoderFamily {
    model_type: "modernbert",
    keys: Keys {
        defaults: &[
            ENCODER,
            r#"{"max_position_embeddings": 8192, "norm_eps": 1e-5, "attention_bias": false, "mlp_bias": false,
                "norm_bias": false, "rope_theta": 1.6e5, "rope_local_base_freq": 1e4, "rope_parameters": null,
                "layer_types": null, "sliding_window": 128, "sliding_window_pattern": 3, "position_embedding_type": null,
                "classifier_pooling": "cls", "classifier_bias": false, "classifier_activation": "gelu",
                "layer_norm_eps": null}"#,
        ],
        fixed: r#"{"rope_scaling": null, "is_causal": false}"#,
        aliases: &[
            ("hidden_activation", "hidden_act"),
            ("local_attention", "sliding_window"),
            ("global_attn_every_n_layers", "sliding_window_pattern"),
            ("global_rope_theta", "rope_theta"),
            ("local_rope_theta", "rope_local_base_freq"),
        ],
    },
    words: "model.embeddings.tok_embeddings",
    input_norm: "model.embeddings.norm",
    positions: Positions::Rope,
    final_norm: Some("model.final_norm"),
    layers: "model.layers",
    qkv: &["attn.Wqkv"],
    attention_output: "attn.Wo",
    norms: ["attn_norm", "mlp_norm"],
    up: &["mlp.Wi"],
    is_gated: true,
    down: "mlp.Wo",
    classifier: ["head.dense", "classifier"],
};

impl EncoderFamily {
    pub fn words(&self, config: &Config) -> Linear {
        Linear::table(self.words, config.vocab_size, config.hidden_size, Role::Ordinary)
    }

    pub fn stack(&self, config: &Config) -> Result<Stack, String> {
        let heads = config.kv_heads();
        if heads.count != config.num_attention_heads || heads.count * heads.dim != config.hidden_size {
            return Err("its heads and its `hidden_size` do not fit together".into());
        }
        let mut ropes = Vec::new();
        let last_norm = self.in_layer(config.num_hidden_layers - 1, self.norms[1]);
        Ok(Stack {
            embedding_scale: 1.0,
            input_norm: Some(norm(config, self.input_norm.into())),
            is_post_norm: self.final_norm.is_none(),
            layer_inputs: None,
            layers: (0..config.num_hidden_layers)
                .map(|index| self.layer(config, index, &mut ropes))
                .collect::<Result<_, _>>()?,
            final_norm: norm(config, self.final_norm.map_or(last_norm, str::to_owned)),
            ropes,
        })
    }

    pub fn encoder(&self, config: &Config, scores: bool) -> Result<Encoder, String> {
        let table =
            |name, rows| Linear::table(&format!("embeddings.{name}_embeddings"), rows, config.hidden_size, Role::Exact);
        let first_position = match self.positions {
            Positions::Table | Positions::Rope => 0,
            Positions::TableAfterPadding | Positions::TableAndBiases => config.pad_token_id.saturating_add(1),
        };
        if config.max_position_embeddings <= first_position {
            return Err("its `pad_token_id` leaves it no positions".into());
        }
        Ok(Encoder {
            positions: (self.positions != Positions::Rope).then(|| table("position", config.max_position_embeddings)),
            first_position,
            segments: (config.type_vocab_size > 0).then(|| table("token_type", config.type_vocab_size)),
            // The mean is what sentence-transformers takes of a model that does not say.
            readout: if scores { self.classifier(config)? } else { Readout::embedding(Pooling::Mean) },
        })
    }

    fn classifier(&self, config: &Config) -> Result<Readout, String> {
        let hidden = config.hidden_size;
        let exact = |name: &str, rows| Linear::new([(name.into(), rows)], hidden, true).in_role(Role::Exact);
        let (up, down) = (exact(self.classifier[0], hidden), Stage::Linear(exact(self.classifier[1], 1)));
        if self.final_norm.is_none() {
            return Ok(Readout::score(Pooling::First, vec![Stage::Linear(up), Stage::Tanh, down]));
        }
        let up =
            Linear { bias: config.classifier_bias, activation: Some(activation(&config.classifier_activation)?), ..up };
        let pooling = if config.classifier_pooling == "mean" { Pooling::Mean } else { Pooling::First };
        Ok(Readout::score(pooling, vec![Stage::Linear(up), Stage::Norm(norm(config, "head.norm".into())), down]))
    }

    fn layer(&self, config: &Config, index: usize, ropes: &mut Vec<Rope>) -> Result<Layer, String> {
        let Config { hidden_size: hidden, intermediate_size: wide, attention_bias, mlp_bias, .. } = *config;
        let linear = |names: &[&str], rows: usize, inputs, bias| {
            Linear::new(names.iter().map(|name| (self.in_layer(index, name), rows / names.len())), inputs, bias)
        };
        // A norm that follows one block is the one that precedes the next. The input's norm precedes the first.
        let (attention_norm, mlp_norm) = match self.final_norm {
            Some(_) => ((index > 0).then(|| self.in_layer(index, self.norms[0])), self.norms[1]),
            None => (index.checked_sub(1).map(|before| self.in_layer(before, self.norms[1])), self.norms[0]),
        };
        let slides = config.slides(index)?.unwrap_or(!index.is_multiple_of(config.sliding_window_pattern));
        let window = config.sliding_window.filter(|_| slides);
        let kv_heads = config.kv_heads();
        let rope = (self.positions == Positions::Rope)
            .then(|| Rope::of(config, window.is_some(), kv_heads.dim))
            .transpose()?;
        let biases = ("encoder.relative_attention_bias.weight".into(), vec![DISTANCE_BUCKETS, kv_heads.count]);
        let up = linear(self.up, if self.is_gated { 2 * wide } else { wide }, hidden, mlp_bias);
        Ok(Layer {
            attention_norm: attention_norm.map(|name| norm(config, name)),
            mixer: Mixer::Attention(Box::new(Attention {
                qkv: linear(self.qkv, 3 * hidden, hidden, attention_bias).in_role(Role::Attention),
                kv_heads,
                slot: 0,
                stores: true,
                norms: [None, None, None],
                rope: rope.map(|rope| rope.place_in(ropes)),
                reach: window.map_or(Reach::Everywhere, |window| Reach::Around(window / 2)),
                scoring: Scoring {
                    scale: (kv_heads.dim as f32).sqrt().recip(),
                    bucket_biases: (self.positions == Positions::TableAndBiases).then_some(biases),
                    ..Scoring::default()
                },
                gate: None,
                output: linear(&[self.attention_output], hidden, hidden, attention_bias),
            })),
            mlp_norm: Some(norm(config, self.in_layer(index, mlp_norm))),
            feed_forward: FeedForward::Dense(Mlp {
                up: Linear { activation: Some(config.activation()?), gated: self.is_gated, ..up },
                clamp: None,
                down: linear(&[self.down], hidden, wide, mlp_bias).in_role(Role::MlpOutput),
            }),
            output_norms: None,
            own_input: None,
            scale: None,
        })
    }

    fn in_layer(&self, index: usize, name: &str) -> String {
        format!("{}.{index}.{name}", self.layers)
    }
}

fn norm(config: &Config, name: String) -> Norm {
    Norm { is_centred: true, bias: config.norm_bias, ..Norm::rms(name, config.hidden_size, config.norm_eps) }
}
