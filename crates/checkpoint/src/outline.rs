//! The little that aloft must know of a model that a managed engine runs, whatever its architecture.

use aloft_types::{Source, Task};
use serde_json::Value;

use crate::files::{CONFIG, read_json};
use crate::gguf::Header;
use crate::place::Place;
use crate::sentence::MODULES;
use crate::{Error, Hub};

/// For a config that does not say. The engine then reports the real figures.
const GUESSED_CONTEXT: usize = 1 << 17;
const GUESSED_KV_NUMBERS: u64 = 1 << 16;
/// llama.cpp's number for the pooling of a reranker.
const RANK_POOLING: u64 = 4;
/// What the names of transformers' classes end in, where the class generates.
const GENERATING_CLASSES: [&str; 4] = ["ForCausalLM", "ForConditionalGeneration", "LMHeadModel", "ChatModel"];

#[derive(Debug, Clone, PartialEq)]
pub struct Outline {
    /// Its `model_type`.
    pub family: String,
    pub task: Task,
    pub max_context: usize,
    /// As they are stored.
    pub weights_bytes: u64,
    /// Of each weight that is stored as a float. `None` for a quantized checkpoint.
    pub weight_bits: Option<u64>,
    /// The keys and values of one token, over all layers. It is too high for sliding windows and linear attention.
    pub kv_numbers: u64,
    /// Set where aloft's own engine has a text-only decoder of this family, so that its text is known to be handled.
    pub known_vocabulary: Option<usize>,
}

impl Outline {
    /// Reads a config or a GGUF header, and the sizes of the weights. It downloads no weights.
    pub fn of(source: &Source, hub: &Hub) -> Result<Self, Error> {
        let place = Place::of(source, hub)?;
        let (mut outline, is_text_only) = match place.gguf_header()? {
            Some((header, bytes)) => (Self::of_gguf(&header, bytes), true),
            None => {
                let config: Value = read_json(&place.require(CONFIG)?)?;
                let outline = Self::of_config(&config, place.weights_bytes()?, place.optional(MODULES)?.is_some());
                (outline, config["vision_config"].is_null())
            }
        };
        if is_text_only && outline.task == Task::Generate {
            outline.known_vocabulary = place.unquantized_architecture().map(|known| known.vocabulary);
        }
        Ok(outline)
    }

    fn of_config(config: &Value, weights_bytes: u64, has_pooling_modules: bool) -> Self {
        let text = ["text_config", "llm_config"].map(|key| &config[key]).into_iter().find(|inner| inner.is_object());
        let text = text.unwrap_or(config);
        let count = |keys: &[&str]| keys.iter().find_map(|key| dimension(&text[key]));
        let heads = count(&["num_attention_heads", "n_head", "n_heads"]);
        let head_dim = count(&["head_dim"]).or_else(|| Some(count(&["hidden_size", "n_embd", "d_model"])? / heads?));
        let per_layer = match count(&["kv_lora_rank"]) {
            Some(rank) => Some(rank + count(&["qk_rope_head_dim"]).unwrap_or(0)),
            None => count(&["num_key_value_heads"]).or(heads).zip(head_dim).map(|(heads, width)| 2 * heads * width),
        };

        let class = config["architectures"][0].as_str().unwrap_or(GENERATING_CLASSES[0]);
        let generates = GENERATING_CLASSES.iter().any(|end| class.ends_with(end)) || !config["vision_config"].is_null();
        let task = match class.ends_with("ForSequenceClassification") {
            true => Task::Rerank,
            false if generates && !has_pooling_modules => Task::Generate,
            false => Task::Embed,
        };
        let is_f32 = ["dtype", "torch_dtype"].iter().any(|key| config[key] == "float32");
        Self {
            family: config["model_type"].as_str().unwrap_or("unknown").into(),
            task,
            max_context: context(count(&["max_position_embeddings", "n_positions", "seq_length"])),
            weights_bytes,
            weight_bits: config["quantization_config"].is_null().then_some(if is_f32 { 32 } else { 16 }),
            kv_numbers: kv_numbers(count(&["num_hidden_layers", "n_layer", "num_layers"]), per_layer),
            known_vocabulary: None,
        }
    }

    fn of_gguf(Header { metadata, .. }: &Header, weights_bytes: u64) -> Self {
        let family = metadata["general.architecture"].as_str().unwrap_or("unknown");
        let count = |key: &str| dimension(&metadata[format!("{family}.{key}")]);
        let heads = count("attention.head_count");
        let head_dim = count("attention.key_length").or_else(|| Some(count("embedding_length")? / heads?));
        let per_layer =
            count("attention.head_count_kv").or(heads).zip(head_dim).map(|(heads, width)| 2 * heads * width);
        Self {
            family: family.into(),
            task: match count("pooling_type") {
                None => Task::Generate,
                Some(RANK_POOLING) => Task::Rerank,
                Some(_) => Task::Embed,
            },
            max_context: context(count("context_length")),
            weights_bytes,
            weight_bits: None,
            kv_numbers: kv_numbers(count("block_count"), per_layer),
            known_vocabulary: None,
        }
    }
}

/// A number that is not zero, and is far from making a product overflow.
fn dimension(value: &Value) -> Option<u64> {
    value.as_u64().filter(|number| (1..=1 << 26).contains(number))
}

fn context(stated: Option<u64>) -> usize {
    stated.map_or(GUESSED_CONTEXT, |tokens| tokens as usize)
}

fn kv_numbers(layers: Option<u64>, per_layer: Option<u64>) -> u64 {
    layers.zip(per_layer).map_or(GUESSED_KV_NUMBERS, |(layers, each)| layers.saturating_mul(each).clamp(1, 1 << 26))
}
