//! A model folder small enough to write in every test: random weights and a byte-level tokenizer.

use std::fs;
use std::path::Path;

use aloft_checkpoint::{Architecture, Checkpoint, Hub};
use aloft_types::{Source, TokenId};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

/// Ids below 256 are bytes. These pieces follow, and text never encodes to them.
pub const PIECES: [&str; 3] = ["go H", "AL", "T!"];
pub const BOS: TokenId = 259;
pub const TURN: TokenId = 260;
pub const END: TokenId = 261;
pub const VOCABULARY: usize = 262;

const TEMPLATE: &str = "{% for message in messages %}\
    {% if message.content == 'raise' %}{{ raise_exception('roles must alternate') }}{% endif %}\
    <|im_start|>{{ message.role }}:{{ message.content }}\
    {% for call in message.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}<|im_end|>\
    {% endfor %}<|im_start|>";

pub fn bytes(text: &str) -> Vec<TokenId> {
    text.bytes().map(TokenId::from).collect()
}

pub fn piece(text: &str) -> TokenId {
    256 + PIECES.iter().position(|&piece| piece == text).unwrap() as TokenId
}

/// A `config.json`, with `changes` over it.
pub fn config(changes: &Value) -> Value {
    let base = json!({
        "model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48,
        "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1,
        "max_position_embeddings": 512, "eos_token_id": END,
    });
    merged(base, changes)
}

pub fn merged(mut base: Value, changes: &Value) -> Value {
    base.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    base
}

/// A whole model.
pub fn folder(config_changes: &Value, seed: u64) -> TempDir {
    let folder = TempDir::new().unwrap();
    let config = config(config_changes);
    write_json(folder.path(), "config.json", &config);
    write_json(folder.path(), "tokenizer.json", &tokenizer());
    let text_config = json!({ "chat_template": TEMPLATE, "bos_token": "<s>", "eos_token": "<|im_end|>" });
    write_json(folder.path(), "tokenizer_config.json", &text_config);
    let tensors = Architecture::from_config(config).unwrap().tensors();
    write_weights(&folder.path().join("model.safetensors"), &tensors, seed);
    folder
}

/// A LoRA adapter for the usual [`folder`], with `changes` over its config.
pub fn adapter(changes: &Value, seed: u64) -> TempDir {
    let folder = TempDir::new().unwrap();
    let config = json!({ "peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "down_proj"] });
    write_json(folder.path(), "adapter_config.json", &merged(config, changes));
    let mut tensors = Vec::new();
    for (module, inputs) in [("0.self_attn.q_proj", 32), ("1.mlp.down_proj", 48)] {
        let name = |part: &str| format!("base_model.model.model.layers.{module}.lora_{part}.weight");
        tensors.extend([(name("A"), vec![4, inputs]), (name("B"), vec![32, 4])]);
    }
    write_weights(&folder.path().join("adapter_model.safetensors"), &tensors, seed);
    folder
}

pub fn open(folder: &Path) -> Result<Checkpoint, aloft_checkpoint::Error> {
    Checkpoint::open(&Source::Folder(folder.to_owned()), &Hub::from_env())
}

pub fn write_json(folder: &Path, name: &str, value: &Value) {
    fs::write(folder.join(name), value.to_string()).unwrap();
}

/// Values are scaled so that activations stay near 1.
pub fn write_weights(path: &Path, tensors: &[(String, Vec<usize>)], seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut values = |(name, shape): &(String, Vec<usize>)| -> Vec<u8> {
        let centre = if name.to_lowercase().contains("norm") { 1.0 } else { 0.0 };
        let spread = shape.get(1).map_or(0.5, |&inputs| 3.5 / (inputs as f32).sqrt());
        (0..shape.iter().product()).flat_map(|_| (centre + (random.f32() - 0.5) * spread).to_le_bytes()).collect()
    };
    let data: Vec<_> = tensors.iter().map(&mut values).collect();
    let views = tensors
        .iter()
        .zip(&data)
        .map(|((name, shape), data)| (name, TensorView::new(Dtype::F32, shape.clone(), data).unwrap()));
    fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
}

pub fn tokenizer() -> Value {
    let mut stand_ins = '\u{100}'..;
    let printable = |byte: &u8| byte.is_ascii_graphic() || (*byte > 160 && *byte != 173);
    let letters: Vec<char> =
        (0..=255).map(|byte| if printable(&byte) { byte.into() } else { stand_ins.next().unwrap() }).collect();
    let pieces = PIECES.map(|piece| piece.bytes().map(|byte| letters[usize::from(byte)]).collect::<String>());
    let vocab: Map<_, _> = letters.iter().map(char::to_string).chain(pieces).zip((0..).map(Value::from)).collect();
    let byte_level = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false });
    json!({
        "added_tokens": [special(BOS, "<s>"), special(TURN, "<|im_start|>"), special(END, "<|im_end|>")],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": { "type": "BPE", "vocab": vocab, "merges": [] },
    })
}

pub fn special(id: TokenId, content: &str) -> Value {
    json!({ "id": id, "content": content, "special": true, "normalized": false, "single_word": false, "lstrip": false, "rstrip": false })
}
