//! Models on disk, since that is where the checkpoint crate reads them.

use std::path::PathBuf;
use std::sync::LazyLock;
use std::{env, fs, process};

use aloft_checkpoint::{Checkpoint, Footprint, Hub, Outline};
use aloft_types::{BatchLimits, KvPrecision, Precision, Source};

/// These follow every header, so that no mutation is wasted on the weights. They are small numbers in each encoding.
static WEIGHTS: [u8; 64 << 10] = [0x3c; _];

static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = env::temp_dir().join(format!("aloft-fuzz-{}", process::id()));
    fs::create_dir_all(&folder).unwrap();
    folder
});

pub fn hub() -> Hub {
    Hub { endpoint: String::new(), token: None, cache: FOLDER.clone(), offline: true }
}

pub fn gguf(header: &[u8]) -> Source {
    Source::Gguf(write("model.gguf", &[header, &WEIGHTS].concat()))
}

pub fn safetensors(config: &str, header: &str) -> Source {
    write("config.json", config.as_bytes());
    write("model.safetensors", &[&(header.len() as u64).to_le_bytes(), header.as_bytes(), &WEIGHTS].concat());
    Source::Folder(FOLDER.clone())
}

/// As the gateway sizes a model, and as a worker loads it.
pub fn read(source: &Source) {
    let hub = hub();
    _ = Outline::of(source, &hub);
    let Ok(architecture) = Checkpoint::describe(source, &hub) else { return };
    Footprint::of(&architecture, Precision::Q4, KvPrecision::Auto, BatchLimits { tokens: 256, sequences: 64 });
    architecture.work();
    let Ok(Checkpoint { architecture, tensors, .. }) = Checkpoint::open(source, &hub) else { return };
    for (name, shape) in architecture.tensors() {
        let tensor = tensors.get(&name, &shape).unwrap();
        let last_row = tensor.values(shape[0] - 1..shape[0]).expect("a file that opens has all its tensors");
        assert_eq!(last_row.len(), shape[1..].iter().product::<usize>());
    }
}

/// A new file each time, since ext4 flushes one that is overwritten.
fn write(name: &str, bytes: &[u8]) -> PathBuf {
    let path = FOLDER.join(name);
    _ = fs::remove_file(&path);
    fs::write(&path, bytes).unwrap();
    path
}
