//! safetensors files, whole or sharded.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::Deserialize;

use super::{Entry, Kind, Tensors, truncated};
use crate::Error;
use crate::files::read_json;

pub const WEIGHTS: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

#[derive(Deserialize)]
pub struct Index {
    weight_map: HashMap<String, String>,
}

impl Index {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let index: Self = read_json(path)?;
        match index.weight_map.values().find(|&name| Path::new(name).file_name() != Some(name.as_ref())) {
            Some(name) => Err(Error::file(path, format!("the shard {name:?} is not a file beside the index"))),
            None => Ok(index),
        }
    }

    pub fn shards(&self) -> BTreeSet<&str> {
        self.weight_map.values().map(String::as_str).collect()
    }
}

/// Where there is an index, only what it names is read.
pub fn open(folder: &Path) -> Result<Tensors, Error> {
    let index = folder.join(INDEX).exists().then(|| Index::read(&folder.join(INDEX))).transpose()?;
    let origin = folder.join(if index.is_some() { INDEX } else { WEIGHTS });
    let mut tensors = Tensors { origin, files: Vec::new(), entries: HashMap::new() };
    for shard in index.as_ref().map_or(BTreeSet::from([WEIGHTS]), Index::shards) {
        let path = folder.join(shard);
        let (file, size) = super::open(&path)?;
        let (header, data_start) = read_header(&file, size).map_err(|problem| Error::file(&path, problem))?;
        let is_named = |name: &String| {
            index.as_ref().is_none_or(|index| index.weight_map.get(name).is_some_and(|own| own == shard))
        };
        for (name, info) in header.tensors().into_iter().filter(|(name, _)| is_named(name)) {
            let kind = match info.dtype {
                Dtype::F32 => Ok(Kind::F32),
                Dtype::F16 => Ok(Kind::F16),
                Dtype::BF16 => Ok(Kind::Bf16),
                other => Err(format!("{other:?}")),
            };
            let file = tensors.files.len();
            let offset = data_start + info.data_offsets.0 as u64;
            tensors
                .entries
                .insert(plain_name(&name), Entry { file, offset, shape: info.shape.clone(), kind, quirk: None });
        }
        tensors.files.push((path, file));
    }
    Ok(tensors)
}

/// A model that was saved within a larger one has a prefix, and old ones have other names for a norm's parts.
fn plain_name(name: &str) -> String {
    let name =
        ["bert.", "roberta.", "language_model."].iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name);
    name.replace("model.language_model.", "model.")
        .replace("Norm.gamma", "Norm.weight")
        .replace("Norm.beta", "Norm.bias")
}

fn read_header(file: &File, size: u64) -> Result<(Metadata, u64), String> {
    let mut length = [0; 8];
    file.read_exact_at(&mut length, 0).map_err(|_| truncated(size, 8))?;
    let length = u64::from_le_bytes(length);
    if length > MAX_HEADER_BYTES {
        return Err("it is not a safetensors file".into());
    }
    let data_start = 8 + length;
    let mut header = vec![0; length as usize];
    file.read_exact_at(&mut header, 8).map_err(|_| truncated(size, data_start))?;
    let header: Metadata =
        serde_json::from_slice(&header).map_err(|error| format!("its header is damaged: {error}"))?;
    let needed = data_start.saturating_add(header.data_len() as u64);
    if size < needed { Err(truncated(size, needed)) } else { Ok((header, data_start)) }
}
