//! A GGUF file, read as the model folder that it was made from: a config, tensors and text files.

mod config;
mod header;
mod names;
mod text;

use std::collections::HashMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use aloft_types::arithmetic::Encoding;
use serde_json::Value;

use crate::tensors::{self, Entry, Kind, Tensors, truncated};
use crate::{Architecture, Body, Error, TextFiles};
pub use header::Header;

pub struct Gguf {
    path: PathBuf,
    metadata: Value,
    config: Value,
    /// By the names that transformers gives them.
    entries: HashMap<String, Entry>,
}

impl Gguf {
    /// Reads only the header. `size` is the whole file's.
    pub fn read(path: &Path, file: impl Read, size: u64) -> Result<Self, Error> {
        let fail = |problem: String| Error::file(path, problem);
        let header = Header::read(file).map_err(fail)?;
        if header.metadata["split.count"].as_u64() > Some(1) {
            return Err(fail("it is one part of a split GGUF; join the parts with `llama-gguf-split --merge`".into()));
        }
        let config = config::of(&header).map_err(fail)?;
        let entries = names::entries(&header, &config).map_err(fail)?;
        let end = |entry: &Entry| {
            Some(entry.offset.saturating_add(entry.kind.as_ref().ok()?.bytes(entry.shape.iter().product()) as u64))
        };
        match entries.values().filter_map(end).max() {
            Some(needed) if needed > size => Err(fail(truncated(size, needed))),
            _ => Ok(Self { path: path.to_owned(), metadata: header.metadata, config, entries }),
        }
    }

    pub fn open(path: &Path) -> Result<Self, Error> {
        let (file, size) = tensors::open(path)?;
        Self::read(path, file, size)
    }

    /// Its rope is not yet scaled, since the factors for that are among the tensors.
    pub fn architecture(&self) -> Result<Architecture, Error> {
        self.describe(self.config.clone())
    }

    pub fn unquantized_architecture(&self) -> Option<Architecture> {
        Architecture::from_config(self.config.clone()).ok()
    }

    pub fn text_files(&self) -> Result<TextFiles, Error> {
        text::files(&self.metadata).map_err(|problem| Error::file(&self.path, problem))
    }

    pub fn load(self) -> Result<(Architecture, Tensors), Error> {
        let files = vec![(self.path.clone(), tensors::open(&self.path)?.0)];
        let tensors = Tensors { origin: self.path.clone(), files, entries: self.entries.clone() };
        let mut config = self.config.clone();
        for (name, keys) in config::ROPE_FACTORS {
            if let Some(Entry { shape, .. }) = self.entries.get(name) {
                let factors = Value::from(tensors.get(name, &shape[..1])?.values(0..shape[0])?);
                for &key in keys.iter() {
                    config["rope_scaling"][key] = factors.clone();
                }
            }
        }
        Ok((self.describe(config)?, tensors))
    }

    fn describe(&self, config: Value) -> Result<Architecture, Error> {
        let mut architecture = Architecture::from_config(config).map_err(|problem| Error::file(&self.path, problem))?;
        let Body::Decoder(decoder) = &mut architecture.body else { return Ok(architecture) };
        for linear in decoder.linears_mut().into_iter().chain([&mut architecture.embedding]) {
            let kind = |(name, _): (String, _)| match self.entries.get(&name).map(|entry| &entry.kind) {
                Some(Ok(kind)) => Ok(*kind),
                Some(Err(kind)) => Err(format!("`{name}` is stored as {kind}, which aloft does not read")),
                None => Err(format!("it has no tensor for `{name}`")),
            };
            let kinds: Result<Vec<Kind>, _> = linear.weights().map(kind).collect();
            linear.stored = shared_encoding(&kinds.map_err(|problem| Error::file(&self.path, problem))?);
        }
        Ok(architecture)
    }
}

/// Matrices that are multiplied as one may be stored in different ways. Eight bits hold any that are quantized.
fn shared_encoding(kinds: &[Kind]) -> Encoding {
    let widest =
        kinds.iter().map(|kind| kind.encoding()).max_by_key(|encoding| encoding.block_bytes()).unwrap_or(Encoding::F32);
    let holds_all = kinds.iter().all(|kind| kind.encoding() == widest || kind.has_levels_of(widest));
    if holds_all || widest.block_bytes() > Encoding::Q8.block_bytes() { widest } else { Encoding::Q8 }
}
