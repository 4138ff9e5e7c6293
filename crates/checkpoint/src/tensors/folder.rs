//! The weights in a model's folder, whole or in shards.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::entry::{Entry, Files, WeightsFile, open};
use super::{pickle, safetensors};
use crate::files::read_json;
use crate::{Arrivals, Error};

/// Each format's index, and its one file where it has no index. The first that a model has is read.
pub const LAYOUTS: [(&str, &str); 2] =
    [("model.safetensors.index.json", "model.safetensors"), ("pytorch_model.bin.index.json", "pytorch_model.bin")];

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

/// The index, or the one file of weights. Where there is neither, it is the usual file.
pub fn weight_files(folder: &Path) -> PathBuf {
    let mut paths = LAYOUTS.into_iter().flat_map(|(index, whole)| [index, whole]).map(|name| folder.join(name));
    paths.find(|path| path.exists()).unwrap_or_else(|| folder.join(LAYOUTS[0].1))
}

/// Adds a folder's files to `files`, and returns their tensors. Where there is an index, only what it names is read.
pub fn read_folder(folder: &Path, arrivals: &Arrivals, files: &mut Files) -> Result<Vec<(String, Entry)>, Error> {
    let origin = weight_files(folder);
    if origin.extension().is_none_or(|extension| extension != "json") {
        return read_file(origin, arrivals, files);
    }
    let (index, mut entries) = (Index::read(&origin)?, Vec::new());
    for shard in index.shards() {
        let is_named = |(name, _): &(String, Entry)| index.weight_map.get(name).is_some_and(|own| own == shard);
        entries.extend(read_file(folder.join(shard), arrivals, files)?.into_iter().filter(is_named));
    }
    Ok(entries)
}

pub fn read_file(path: PathBuf, arrivals: &Arrivals, files: &mut Files) -> Result<Vec<(String, Entry)>, Error> {
    let (file, size, progress) = match arrivals.open(&path) {
        Some((file, size, progress)) => (file, size, Some(progress)),
        None => open(&path).map(|(file, size)| (file, size, None))?,
    };
    let opened = WeightsFile { path, file, progress };
    let entries = match opened.path.extension() {
        Some(extension) if extension == "bin" => pickle::entries(&opened.path, &opened.file, files.len()),
        _ => safetensors::entries(&opened, size, files.len()),
    };
    let entries = entries.map_err(|problem| Error::file(&opened.path, problem))?;
    files.push(opened);
    Ok(entries.into_iter().map(|entry| (entry.name.to_string(), entry)).collect())
}
