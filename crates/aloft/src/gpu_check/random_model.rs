//! Checkpoints of random weights, which take as long to run as trained ones do.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use aloft_checkpoint::{Architecture, Body, Checkpoint, Hub, NameAndShape};
use aloft_types::Source;
use anyhow::{Context, Result};
use half::bf16;
use serde_json::{Value, json};

/// Each row is cut from this many random numbers, which is far quicker than making billions.
const POOL: usize = 1 << 20;

pub struct RandomModel {
    pub name: &'static str,
    pub layers: usize,
    folder: PathBuf,
}

impl RandomModel {
    pub fn tiny(scratch: &Path) -> Result<Self> {
        Self::write(scratch.join("tiny"), "tiny", 2, [1_000, 192, 500, 3, 1])
    }

    pub fn llama_8b(scratch: &Path, layers: usize) -> Result<Self> {
        Self::write(scratch.join("large"), "Llama-3-8B's shape", layers, [128_256, 4_096, 14_336, 32, 8])
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// With only its first `layers`.
    pub fn open(&self, layers: usize) -> Result<Checkpoint> {
        let mut checkpoint = Checkpoint::open(&Source::Folder(self.folder().into()), &Hub::from_env())?;
        if let Body::Decoder(decoder) = &mut checkpoint.architecture.body {
            decoder.layers.truncate(layers);
        }
        Ok(checkpoint)
    }

    fn write(
        folder: PathBuf,
        name: &'static str,
        layers: usize,
        [vocabulary, hidden, mlp, heads, kv_heads]: [usize; 5],
    ) -> Result<Self> {
        let config = json!({
            "model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": layers,
            "vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": mlp, "num_attention_heads": heads,
            "num_key_value_heads": kv_heads, "max_position_embeddings": 8_192, "rope_theta": 5e5, "rms_norm_eps": 1e-5,
            "tie_word_embeddings": false,
        });
        let tensors = Architecture::from_config(config.clone()).map_err(anyhow::Error::msg)?.tensors();
        std::fs::create_dir(&folder)
            .and_then(|()| std::fs::write(folder.join("config.json"), config.to_string()))
            .and_then(|()| write_weights(&folder.join("model.safetensors"), &tensors))
            .with_context(|| format!("cannot write a model in {}; set TMPDIR, or lower --layers", folder.display()))?;
        Ok(Self { name, layers, folder })
    }
}

/// A row at a time, in bf16. The safetensors crate would want each tensor whole.
fn write_weights(path: &Path, tensors: &[NameAndShape]) -> std::io::Result<()> {
    let (mut header, mut end) = (json!({ "__metadata__": { "format": "pt" } }), 0);
    for (name, shape) in tensors {
        let start = end;
        end += size_of::<bf16>() * shape.iter().product::<usize>();
        header[name] = json!({ "dtype": "BF16", "shape": shape, "data_offsets": [start, end] });
    }
    let mut header = Value::to_string(&header).into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    let mut file = BufWriter::with_capacity(8 << 20, File::create(path)?);
    file.write_all(&[&(header.len() as u64).to_le_bytes()[..], &header].concat())?;

    let (mut random, mut pools) = (fastrand::Rng::with_seed(8), HashMap::<_, Vec<_>>::new());
    for (_, shape) in tensors {
        let &[rows, inputs] = &shape[..] else {
            file.write_all(&bf16::ONE.to_le_bytes().repeat(shape[0]))?;
            continue;
        };
        // So that a product's outputs are about as large as its inputs.
        let spread = 3.5 / (inputs as f32).sqrt();
        let number = |_| bf16::from_f32((random.f32() - 0.5) * spread).to_le_bytes();
        let pool = pools.entry(inputs).or_insert_with(|| (0..POOL + inputs).map(number).collect());
        (0..rows).try_for_each(|_| file.write_all(pool[random.usize(..POOL)..][..inputs].as_flattened()))?;
    }
    file.flush()
}
