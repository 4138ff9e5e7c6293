//! A model's files: where they are, what they describe, and how much memory that takes.

mod architecture;
mod estimate;
mod gguf;
mod hub;
mod manifest;
mod memory;
mod mirror;
mod place;
mod tensors;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use aloft_types::Source;
use serde::de::DeserializeOwned;

pub use architecture::{
    Architecture, Body, Decoder, DecoderLayer, Encoder, EncoderLayer, Encodings, Experts, FeedForward, Linear, Mlp,
    NameAndShape, Norm, Output, Pooling, Role, Rope, Task,
};
pub use estimate::{Estimate, GPUS, Load, usable_gpu_bytes};
pub use hub::Hub;
pub use manifest::Manifest;
pub use memory::{Allotment, Demand, DoesNotFit, Footprint, check_fit};
pub use mirror::Mirror;
pub use tensors::{StoredTensor, Tensors};

use place::Place;

/// The contents of the files that shape a model's text, by name.
pub type TextFiles = BTreeMap<&'static str, String>;

const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
/// Files beside the config and the tokenizer that shape a model's text, where it has them.
const OPTIONAL_TEXT_FILES: [&str; 4] =
    ["generation_config.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {problem}", path.display())]
    File { path: PathBuf, problem: String },
    #[error("{repo}: {problem}")]
    Hub { repo: String, problem: String },
}

impl Error {
    fn file(path: &Path, problem: impl ToString) -> Self {
        Self::File { path: path.to_owned(), problem: problem.to_string() }
    }
}

/// A model whose files are all on disk, and whose weights have the shapes that its config says.
pub struct Checkpoint {
    /// The folder that holds its files.
    pub folder: PathBuf,
    pub architecture: Architecture,
    pub tensors: Tensors,
}

impl Checkpoint {
    /// Downloads whatever the hub cache lacks.
    pub fn open(source: &Source, hub: &Hub) -> Result<Self, Error> {
        let place = Place::of(source, hub)?;
        let (architecture, tensors) = place.load()?;
        for (name, shape) in architecture.tensors() {
            tensors.get(&name, &shape)?;
        }
        Ok(Self { folder: place.folder(), architecture, tensors })
    }

    /// Reads a model's config, or a GGUF file's header, and nothing more.
    pub fn describe(source: &Source, hub: &Hub) -> Result<Architecture, Error> {
        Place::of(source, hub)?.architecture()
    }
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    let text = std::fs::read_to_string(path).map_err(|error| unreadable(path, &error))?;
    let mut json = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}'));
    serde_path_to_error::deserialize(&mut json).map_err(|error| Error::file(path, error))
}

fn unreadable(path: &Path, error: &io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::NotFound => Error::file(path, "this file is missing"),
        _ => Error::file(path, error),
    }
}
