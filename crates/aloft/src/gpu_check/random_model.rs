//! Whole checkpoints of random weights. They take as long to run as trained ones do, and can be served.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use aloft_checkpoint::{Architecture, Checkpoint, Hub, NameAndShape};
use aloft_types::Source;
use anyhow::{Context, Result, ensure};
use half::bf16;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use crate::machine;

pub const POSITIONS: usize = 32_768;
/// Each row is cut from this many random numbers, which is far quicker than making billions.
const POOL: usize = 1 << 20;
/// It is written last, so a folder that has it is whole.
const CONFIG: &str = "config.json";
/// It is written first, and marks a folder whose model the check may replace.
const MARK: &str = "written-by-aloft-gpu-check";
/// The last two of the vocabulary.
const SPECIAL_TOKENS: [&str; 2] = ["<|im_start|>", "<|im_end|>"];
const TEMPLATE: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

#[derive(Clone, Serialize, Deserialize)]
pub struct RandomModel {
    pub shape: Shape,
    pub folder: PathBuf,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Shape {
    Tiny,
    /// Every token goes through all its experts, so that no near tie can send the CPU and the GPU different ways.
    TinyMixture,
    /// With this many layers.
    Llama8b(u8),
}

impl Shape {
    pub fn name(self) -> &'static str {
        match self {
            Self::Tiny => "tiny",
            Self::TinyMixture => "tiny mixture",
            Self::Llama8b(_) => "Llama-3-8B's shape",
        }
    }

    pub fn layers(self) -> usize {
        if let Self::Llama8b(layers) = self { layers.into() } else { 2 }
    }

    fn config(self) -> Value {
        let [vocabulary, hidden, mlp, heads, kv_heads] = match self {
            Self::Tiny | Self::TinyMixture => [1_000, 192, 500, 3, 1],
            Self::Llama8b(_) => [128_256, 4_096, 14_336, 32, 8],
        };
        let mut config = json!({
            "model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": self.layers(),
            "vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": mlp, "num_attention_heads": heads,
            "num_key_value_heads": kv_heads, "head_dim": hidden / heads, "max_position_embeddings": POSITIONS,
            "rope_theta": 5e5, "rms_norm_eps": 1e-5, "tie_word_embeddings": false, "eos_token_id": vocabulary - 1,
        });
        if self == Self::TinyMixture {
            config["model_type"] = "qwen3_moe".into();
            config["architectures"] = json!(["Qwen3MoeForCausalLM"]);
            config["num_experts"] = 4.into();
            config["num_experts_per_tok"] = 4.into();
            config["moe_intermediate_size"] = 96.into();
        }
        config
    }
}

impl RandomModel {
    pub fn new(shape: Shape, folder: PathBuf) -> Self {
        Self { shape, folder }
    }

    /// With only its first `layers`.
    pub fn open(&self, layers: usize) -> Result<Checkpoint> {
        let mut checkpoint = Checkpoint::open(&Source::Folder(self.folder.clone()), &Hub::from_env())?;
        checkpoint.architecture.stack.layers.truncate(layers);
        Ok(checkpoint)
    }

    /// Into a folder that is new or empty, or that an earlier check has written to. If that has this very model, it
    /// stays.
    pub fn write(&self) -> Result<()> {
        let (folder, config) = (&self.folder, self.shape.config());
        if fs::read(folder.join(CONFIG)).ok() == Some(serde_json::to_vec(&config)?) {
            return Ok(());
        }
        claim(folder).with_context(|| format!("cannot use the folder {}", folder.display()))?;
        let architecture = Architecture::from_config(config.clone()).map_err(anyhow::Error::msg)?;
        let tensors = architecture.tensors();
        let write = |name: &str, value: Value| fs::write(folder.join(name), value.to_string());
        write_shards(folder, &tensors)
            .and_then(|files| write("model.safetensors.index.json", json!({ "metadata": {}, "weight_map": files })))
            .and_then(|()| write("tokenizer.json", tokenizer(architecture.vocabulary)))
            .and_then(|()| {
                write("tokenizer_config.json", json!({ "chat_template": TEMPLATE, "eos_token": SPECIAL_TOKENS[1] }))
            })
            .and_then(|()| write(CONFIG, config))
            .with_context(|| {
                format!("cannot write a model in {}; choose a larger disk, or lower --layers", folder.display())
            })
    }
}

/// Marks the folder, and removes the weights of any earlier model, whole or not.
fn claim(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    let names: Vec<_> = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<_>>()?;
    ensure!(
        names.is_empty() || folder.join(MARK).exists(),
        "it has other files in it; give --keep-model an empty folder"
    );
    let is_stale = |name: &&str| *name == CONFIG || (name.starts_with("model-") && name.ends_with(".safetensors"));
    names
        .iter()
        .filter_map(|name| name.to_str())
        .filter(is_stale)
        .try_for_each(|name| fs::remove_file(folder.join(name)))?;
    Ok(fs::write(folder.join(MARK), "")?)
}

/// A token for each byte, and then made-up words, so that whatever the model says is text.
fn tokenizer(vocabulary: usize) -> Value {
    let mut bytes = Vec::from_iter(ByteLevel::alphabet());
    bytes.sort_unstable();
    let ordinary = vocabulary - SPECIAL_TOKENS.len();
    // The alphabet writes a space as Ġ.
    let pieces = bytes.iter().map(char::to_string).chain((0..).map(|number: u32| format!("Ġw{number}")));
    let ids: Map<_, _> = pieces.zip((0..ordinary).map(Value::from)).collect();
    let special = |(content, id): (&str, usize)| json!({ "id": id, "content": content, "special": true, "normalized": false, "single_word": false, "lstrip": false, "rstrip": false });
    let byte_level = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false });
    json!({
        "added_tokens": Vec::from_iter(SPECIAL_TOKENS.into_iter().zip(ordinary..).map(special)),
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": { "type": "BPE", "vocab": ids, "merges": [] },
    })
}

/// A file for each core, since writes to one file take turns. It returns the file of each tensor.
fn write_shards<'a>(folder: &Path, tensors: &'a [NameAndShape]) -> io::Result<BTreeMap<&'a str, String>> {
    let count = machine::cores().min(tensors.len());
    let mut shards = vec![(0, Vec::new()); count];
    let mut largest_first = Vec::from_iter(tensors.iter().enumerate());
    largest_first.sort_by_key(|(_, (_, shape))| std::cmp::Reverse(bytes_of(shape)));
    for numbered @ (_, (_, shape)) in largest_first {
        shards.sort_by_key(|&(bytes, _)| bytes);
        shards[0].0 += bytes_of(shape);
        shards[0].1.push(numbered);
    }

    let name = |index: usize| format!("model-{:05}-of-{count:05}.safetensors", index + 1);
    std::thread::scope(|scope| {
        let mut writers = Vec::new();
        for (index, (_, tensors)) in shards.iter().enumerate() {
            writers.push(scope.spawn(move || write_weights(&folder.join(name(index)), tensors)));
        }
        writers
            .into_iter()
            .try_for_each(|writer| writer.join().unwrap_or_else(|_| Err(io::Error::other("a writer crashed"))))
    })?;
    let mut files = BTreeMap::new();
    for (index, (_, tensors)) in shards.iter().enumerate() {
        files.extend(tensors.iter().map(|&(_, (tensor, _))| (&**tensor, name(index))));
    }
    Ok(files)
}

/// A row at a time, in bf16. The safetensors crate would want each tensor whole. A tensor's number is its seed, so the
/// weights do not depend on the number of files.
fn write_weights(path: &Path, tensors: &[(usize, &NameAndShape)]) -> io::Result<()> {
    let mut header = json!({ "__metadata__": { "format": "pt" } });
    let mut end = 0;
    for (_, (name, shape)) in tensors {
        header[name] = json!({ "dtype": "BF16", "shape": shape, "data_offsets": [end, end + bytes_of(shape)] });
        end += bytes_of(shape);
    }
    let mut header = Value::to_string(&header).into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    let mut file = BufWriter::with_capacity(1 << 20, File::create(path)?);
    file.write_all(&[&(header.len() as u64).to_le_bytes()[..], &header].concat())?;

    let mut pools = HashMap::new();
    for (seed, (_, shape)) in tensors {
        let &[rows, inputs] = &shape[..] else {
            file.write_all(&bf16::ONE.to_le_bytes().repeat(shape[0]))?;
            continue;
        };
        let (pool, mut random) =
            (pools.entry(inputs).or_insert_with(|| pool(inputs)), fastrand::Rng::with_seed(*seed as u64));
        (0..rows).try_for_each(|_| file.write_all(pool[random.usize(..POOL)..][..inputs].as_flattened()))?;
    }
    file.flush()
}

/// For rows of this many inputs, scaled so that a product's outputs are about as large as its inputs.
fn pool(inputs: usize) -> Vec<[u8; 2]> {
    let mut random = fastrand::Rng::with_seed(inputs as u64);
    let spread = 3.5 / (inputs as f32).sqrt();
    (0..POOL + inputs).map(|_| bf16::from_f32((random.f32() - 0.5) * spread).to_le_bytes()).collect()
}

fn bytes_of(shape: &[usize]) -> usize {
    size_of::<bf16>() * shape.iter().product::<usize>()
}
