//! From a config to its family, its task and its architecture.

use serde_json::{Map, Value};

use super::config::Config;
use super::decoder::{self, EMBEDDING};
use super::encoder::{self, EncoderFamily};
use super::families::{FAMILIES, Family, Mixture, WRAPPERS};
use super::keys::{Keys, Sorted};
use super::{Architecture, Body, Decoder, Encoder, Linear, LinearAttention, Pooling, Readout, Role, Stage};
use crate::error::{needs_engine, unsupported};
use crate::tensors::{Fused, Scheme, Storage};

const SCORING_CLASS: &str = "ForSequenceClassification";
const GENERATING_CLASSES: [&str; 3] = ["ForCausalLM", "ForConditionalGeneration", "LMHeadModel"];

impl Architecture {
    pub fn from_config(config: Value) -> Result<Self, String> {
        Self::read(&config, false)
    }

    /// With `has_modules`, sentence-transformers has saved the model, which then encodes whatever its class.
    pub(crate) fn read(config: &Value, has_modules: bool) -> Result<Self, String> {
        let name = config["model_type"].as_str().ok_or("it names no `model_type`")?;
        let wrapper = WRAPPERS.into_iter().find(|(outer, _)| *outer == name);
        let keys = text_keys(config);
        let inner = wrapper.map_or(name, |(_, usual)| config["text_config"]["model_type"].as_str().unwrap_or(usual));

        let mut architecture = if let Some(family) = FAMILIES.iter().find(|family| family.model_type == inner) {
            let (config, ignored_keys) = read_keys(&family.keys, &keys)?;
            Self { ignored_keys, ..Self::of_decoder(&config, family, has_modules)? }
        } else if let Some(family) = encoder::FAMILIES.iter().find(|family| family.model_type == inner) {
            let (config, ignored_keys) = read_keys(&family.keys, &keys)?;
            Self { ignored_keys, ..Self::of_encoder(&config, family)? }
        } else {
            let decoders = FAMILIES.iter().map(|family| family.model_type).chain(WRAPPERS.map(|(outer, _)| outer));
            return Err(unsupported(inner, decoders.chain(encoder::FAMILIES.iter().map(|family| family.model_type))));
        };
        architecture.family = wrapper.map_or(architecture.family, |(outer, _)| outer);
        architecture.expect_quantization(Scheme::read(keys.get("quantization_config").unwrap_or(&Value::Null))?);
        Ok(architecture)
    }

    fn of_decoder(config: &Config, family: &Family, has_modules: bool) -> Result<Self, String> {
        let is_generating_class =
            config.architectures.is_empty() || GENERATING_CLASSES.iter().any(|end| config.is_class(end));
        let is_bidirectional = decoder::is_bidirectional(config);
        let readout = if scores(config)? {
            let score = Linear::table("score", 1, config.hidden_size, Role::Exact);
            Some(Readout::score(Pooling::Last, vec![Stage::Linear(score)]))
        } else if has_modules || (config.is_class("Model") && !is_generating_class) {
            Some(Readout::embedding(if is_bidirectional { Pooling::Mean } else { Pooling::Last }))
        } else if !is_generating_class {
            return Err(needs_engine(&format!("it was saved as `{:.64}`", config.architectures[0])));
        } else if is_bidirectional {
            let key = if config.is_causal { "use_bidirectional_attention" } else { "is_causal" };
            return Err(format!(
                "its `{key}` lets each token see those after it, so it cannot generate, and it has no modules.json to embed by"
            ));
        } else {
            None
        };
        let stack = decoder::describe(config, family, readout.is_none())?;
        let first = stack.first_attention();
        let rotated = first.rope.map_or(0, |rope| 2 * stack.ropes[rope].frequencies.len());
        let role = if readout.is_none() { Role::Logits } else { Role::Ordinary };
        let mut fused = Vec::from_iter(stack.linear_attentions().take(1).flat_map(LinearAttention::fused));
        if family.gates_attention {
            let parts = [".q_proj.", ".gate_proj."].map(|part| (part.into(), first.kv_heads.dim));
            fused.push(Fused { name: ".q_proj.".into(), parts: parts.into() });
        }
        let mut architecture = Self {
            family: family.model_type,
            vocabulary: config.vocab_size,
            hidden: config.hidden_size,
            query_heads: config.num_attention_heads,
            max_context: config.max_position_embeddings,
            embedding: Linear::table(EMBEDDING, config.vocab_size, config.hidden_size, role),
            body: match readout {
                None => Body::Decoder(Decoder { head: None, logit_cap: config.final_logit_softcapping }),
                Some(readout) => {
                    Body::Encoder(Box::new(Encoder { positions: None, first_position: 0, segments: None, readout }))
                }
            },
            ignored_keys: Vec::new(),
            storage: Storage {
                paired_rows: family.rotates_neighbours.then_some((first.kv_heads.dim, rotated)),
                hidden: config.hidden_size,
                fused,
                interleaves_gates: family.mixture == Mixture::GptOss,
                is_tied: config.tie_word_embeddings,
                unread: Some(decoder::unread_tensors(config)),
                ..Storage::default()
            },
            stack,
        };
        if !config.tie_word_embeddings {
            architecture.untie();
        }
        Ok(architecture)
    }

    fn of_encoder(config: &Config, family: &EncoderFamily) -> Result<Self, String> {
        let encoder = family.encoder(config, scores(config)?)?;
        Ok(Self {
            family: family.model_type,
            vocabulary: config.vocab_size,
            hidden: config.hidden_size,
            query_heads: config.num_attention_heads,
            max_context: config.max_position_embeddings - encoder.first_position,
            embedding: family.words(config),
            stack: family.stack(config)?,
            body: Body::Encoder(Box::new(encoder)),
            ignored_keys: Vec::new(),
            storage: Storage::default(),
        })
    }
}

/// A model that also sees images keeps its text model's config within its own, but for a few keys.
fn text_keys(config: &Value) -> Map<String, Value> {
    let Some(mut keys) = config["text_config"].as_object().cloned() else {
        return config.as_object().cloned().unwrap_or_default();
    };
    for key in ["architectures", "id2label", "quantization_config"] {
        keys.extend(config.get(key).map(|value| (key.into(), value.clone())));
    }
    if config["tie_word_embeddings"] == true {
        keys.insert("tie_word_embeddings".into(), true.into());
    }
    keys
}

fn read_keys(family: &Keys, given: &Map<String, Value>) -> Result<(Config, Vec<String>), String> {
    let Sorted { read, ignored } = family.sort(given)?;
    Ok((Config::new(read)?, ignored))
}

fn scores(config: &Config) -> Result<bool, String> {
    match config.is_class(SCORING_CLASS) {
        true if config.id2label.len() != 1 => {
            Err("it is a classifier with several labels, and a reranker has one".into())
        }
        scores => Ok(scores),
    }
}
