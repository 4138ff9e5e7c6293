//! A GGUF file, read as the model folder that it was made from: a config, tensors and text files.

mod config;
mod header;
mod metadata;
mod names;
mod text;

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::tensors::{self, Entry, Files, Storage, Tensors, WeightsFile, truncated};
use crate::{Architecture, Error, Mixer, TextFiles};
use config::Translation;
pub use header::Header;

/// One file of a model, which may be split over several.
pub struct Part {
    pub path: PathBuf,
    pub header: Header,
    pub size: u64,
}

pub struct Gguf {
    /// Of its parts.
    paths: Vec<PathBuf>,
    metadata: Value,
    translation: Translation,
    /// By the names that transformers gives them.
    entries: Vec<(String, Entry)>,
}

impl Gguf {
    /// The first part has the metadata.
    pub fn new(parts: Vec<Part>) -> Result<Self, Error> {
        let (paths, sizes): (Vec<_>, Vec<_>) = parts.iter().map(|part| (part.path.clone(), part.size)).unzip();
        let mut headers: Vec<Header> = parts.into_iter().map(|part| part.header).collect();
        let fail = |problem: String| Error::file(&paths[0], problem);
        if let Some(count) = headers[0].metadata["split.count"].as_u64().filter(|&count| count > headers.len() as u64) {
            return Err(fail(format!(
                "it is one part of a split GGUF; name the first, which ends in -00001-of-{count:05}.gguf"
            )));
        }
        let translation = config::of(&headers).map_err(fail)?;
        let entries =
            names::entries(&headers, translation.config["model_type"].as_str().unwrap_or_default()).map_err(fail)?;
        let end = |entry: &Entry| entry.offset.saturating_add(entry.bytes as u64);
        let beyond = entries.iter().map(|(_, entry)| entry).filter(|entry| end(entry) > sizes[entry.file]);
        if let Some(last) = beyond.max_by_key(|entry| end(entry)) {
            return Err(Error::file(&paths[last.file], truncated(sizes[last.file], end(last))));
        }
        Ok(Self { metadata: headers.swap_remove(0).metadata, paths, translation, entries })
    }

    /// Its rope is not yet scaled, since the factors for that are among the tensors.
    pub fn architecture(&self) -> Result<Architecture, Error> {
        Ok(self.describe(&self.translation.config, Files::new())?.0)
    }

    pub fn unquantized_architecture(&self) -> Option<Architecture> {
        Architecture::from_config(self.translation.config.clone()).ok()
    }

    pub fn text_files(&self) -> Result<TextFiles, Error> {
        text::files(&self.metadata).map_err(|problem| Error::file(self.path(), problem))
    }

    pub fn load(self) -> Result<(Architecture, Tensors), Error> {
        let open =
            |path: &PathBuf| Ok(WeightsFile { path: path.clone(), file: tensors::open(path)?.0, progress: None });
        let files = self.paths.iter().map(open).collect::<Result<_, Error>>()?;
        let mut config = self.translation.config.clone();
        let (_, tensors) = self.describe(&config, files)?;
        for (name, keys) in config::ROPE_FACTORS {
            if let Some(shape) = tensors.shape(name) {
                let factors = Value::from(tensors.get(name, &shape[..1])?.values(0..shape[0])?);
                for &key in keys {
                    config["rope_scaling"][key] = factors.clone();
                }
            }
        }
        Ok((self.describe(&config, Files::new())?.0, tensors))
    }

    fn describe(&self, config: &Value, files: Files) -> Result<(Architecture, Tensors), Error> {
        let Translation { pairs_rows, tiles_value_heads, adds_one_to_norms, ignored_keys, .. } = &self.translation;
        let mut architecture =
            Architecture::read(config, false).map_err(|problem| Error::file(self.path(), problem))?;
        let head = architecture.stack.first_attention().kv_heads.dim;
        for layer in &mut architecture.stack.layers {
            if let Mixer::Linear(linear) = &mut layer.mixer {
                linear.heads.is_tiled = *tiles_value_heads;
            }
        }
        let storage = Storage {
            paired_rows: architecture.storage.paired_rows.or(pairs_rows.then_some((head, head / 2 * 2))),
            hidden: architecture.hidden,
            fused: architecture.storage.fused.clone(),
            adds_one_to_norms: *adds_one_to_norms,
            has_plain_decays: true,
            ..Storage::default()
        };
        let tensors = Tensors::new(self.path(), files, self.entries.clone(), &storage)?;
        architecture.note_encodings(&tensors)?;
        architecture.ignored_keys = ignored_keys.clone();
        Ok((architecture, tensors))
    }

    fn path(&self) -> &Path {
        &self.paths[0]
    }
}
