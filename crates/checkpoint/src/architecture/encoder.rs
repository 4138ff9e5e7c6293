//! A BERT-family encoder's blocks, and what it makes of their output.

use serde_json::Value;

use super::config::Config;
use super::{Linear, Mlp, Norm, Role};

pub const FAMILIES: [&str; 4] = ["bert", "roberta", "xlm-roberta", "camembert"];
pub const DEFAULTS: &str =
    r#"{"hidden_act": "gelu", "max_position_embeddings": 512, "layer_norm_eps": 1e-12, "pad_token_id": 1}"#;
/// The files in which sentence-transformers says how to pool.
pub const MODULES: &str = "modules.json";
pub const POOLING: &str = "1_Pooling/config.json";
pub const SENTENCE_CONFIG: &str = "sentence_bert_config.json";

#[derive(Debug, Clone, PartialEq)]
pub struct Encoder {
    pub positions: Linear,
    /// The row of `positions` for a text's first token.
    pub first_position: usize,
    pub segments: Linear,
    pub input_norm: Norm,
    pub layers: Vec<EncoderLayer>,
    pub output: Output,
}

#[derive(Debug, Clone, PartialEq)]
pub struct EncoderLayer {
    pub qkv: Linear,
    pub attention_output: Linear,
    pub attention_norm: Norm,
    pub mlp: Mlp,
    pub mlp_norm: Norm,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Output {
    Embedding {
        pooling: Pooling,
        normalize: bool,
    },
    /// The first token, through `up`, `tanh` and `down`, to one number.
    Score(Mlp),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pooling {
    First,
    Last,
    Mean,
    Max,
}

impl EncoderLayer {
    pub(super) fn linears(&self) -> [&Linear; 4] {
        [&self.qkv, &self.attention_output, &self.mlp.up, &self.mlp.down]
    }
}

impl Encoder {
    pub(super) fn linears(&self) -> Vec<&Linear> {
        let mut linears = vec![&self.positions, &self.segments];
        linears.extend(self.layers.iter().flat_map(EncoderLayer::linears));
        if let Output::Score(mlp) = &self.output {
            linears.extend(mlp.linears());
        }
        linears
    }

    pub(super) fn norms(&self) -> Vec<&Norm> {
        self.layers
            .iter()
            .flat_map(|layer| [&layer.attention_norm, &layer.mlp_norm])
            .chain([&self.input_norm])
            .collect()
    }
}

impl Output {
    pub(crate) fn from_modules(modules: &Value, pooling: &Value) -> Result<Self, String> {
        let kind = |module: &Value| module["type"].as_str().unwrap_or_default().rsplit('.').next().map(str::to_owned);
        let kinds: Vec<String> = modules.as_array().into_iter().flatten().filter_map(kind).collect();
        if let Some(other) = kinds.iter().find(|kind| !["Transformer", "Pooling", "Normalize"].contains(&kind.as_str()))
        {
            return Err(format!(
                "its `{other}` module is not supported; aloft runs Transformer, Pooling and Normalize"
            ));
        }
        // Older files have a flag for each mode, and newer ones name theirs.
        let flags = pooling.as_object().into_iter().flatten().filter(|(_, is_on)| **is_on == true);
        let mut modes: Vec<&str> = flags.filter_map(|(key, _)| key.strip_prefix("pooling_mode_")).collect();
        let named =
            pooling["pooling_mode"].as_array().map_or(std::slice::from_ref(&pooling["pooling_mode"]), Vec::as_slice);
        modes.extend(named.iter().filter_map(Value::as_str));
        let pooling = match modes[..] {
            ["cls" | "cls_token"] => Pooling::First,
            ["lasttoken"] => Pooling::Last,
            ["mean" | "mean_tokens"] => Pooling::Mean,
            ["max" | "max_tokens"] => Pooling::Max,
            _ => return Err(format!("{POOLING} must choose one of cls, mean, max and lasttoken, and has {modes:?}")),
        };
        Ok(Self::Embedding { pooling, normalize: kinds.iter().any(|kind| kind == "Normalize") })
    }
}

/// The embedding, and the encoder that follows it.
pub fn describe(config: &Config, family: &str) -> Result<(Linear, Encoder), String> {
    let keys = &config.encoder;
    let hidden = config.hidden_size;
    let is_bert = family == "bert";
    let linear = |name: String, rows, inputs| Linear::new([(name, rows)], inputs, true);
    let norm = |name: String| Norm { name, width: hidden, epsilon: keys.layer_norm_eps, bias: true, offset: 0.0 };
    let table = |name, rows, role| Linear::table(&format!("embeddings.{name}_embeddings"), rows, hidden, role);
    let activation = Some(config.activation()?);
    let wide = config.intermediate_size;
    let layer = |index: usize| {
        let name = |suffix: &str| format!("encoder.layer.{index}.{suffix}");
        let qkv = ["query", "key", "value"].map(|part| (name(&format!("attention.self.{part}")), hidden));
        EncoderLayer {
            qkv: Linear::new(qkv, hidden, true).in_role(Role::Attention),
            attention_output: linear(name("attention.output.dense"), hidden, hidden),
            attention_norm: norm(name("attention.output.LayerNorm")),
            mlp: Mlp {
                up: Linear { activation, ..linear(name("intermediate.dense"), wide, hidden) },
                down: linear(name("output.dense"), hidden, wide).in_role(Role::MlpOutput),
            },
            mlp_norm: norm(name("output.LayerNorm")),
        }
    };

    let output = if !keys.architectures.iter().any(|name| name.ends_with("ForSequenceClassification")) {
        // What sentence-transformers makes of a model that does not say.
        Output::Embedding { pooling: Pooling::Mean, normalize: false }
    } else if keys.id2label.len() == 1 {
        let exact = |name: &str, rows| linear(name.into(), rows, hidden).in_role(Role::Exact);
        let [up, down] =
            if is_bert { ["pooler.dense", "classifier"] } else { ["classifier.dense", "classifier.out_proj"] };
        Output::Score(Mlp { up: exact(up, hidden), down: exact(down, 1) })
    } else {
        return Err("it is a classifier with several labels, and a reranker has one".into());
    };
    let first_position = if is_bert { 0 } else { keys.pad_token_id.saturating_add(1) };
    if config.max_position_embeddings <= first_position || config.head_dim() * config.kv_heads() != hidden {
        return Err("its `pad_token_id`, positions and heads do not fit together".into());
    }
    let encoder = Encoder {
        positions: table("position", config.max_position_embeddings, Role::Exact),
        first_position,
        segments: table("token_type", keys.type_vocab_size, Role::Exact),
        input_norm: norm("embeddings.LayerNorm".into()),
        layers: (0..config.num_hidden_layers).map(layer).collect(),
        output,
    };
    Ok((table("word", config.vocab_size, Role::Ordinary), encoder))
}
