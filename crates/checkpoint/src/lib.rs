//! A model's files: where they are, what they describe, and how much memory that takes.

mod architecture;
mod hub;
mod manifest;
mod memory;
mod mirror;
mod rope;
mod tensors;

use std::io;
use std::path::{Path, PathBuf};

use aloft_types::Source;
use serde::de::DeserializeOwned;

pub use architecture::{Architecture, Layer, Linear};
pub use hub::Hub;
pub use manifest::Manifest;
pub use memory::{Allotment, Demand, Footprint, Misfit, allot};
pub use mirror::Mirror;
pub use rope::Rope;
pub use tensors::{StoredTensor, Tensors};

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
    pub folder: PathBuf,
    pub architecture: Architecture,
    pub tensors: Tensors,
}

impl Checkpoint {
    /// Downloads whatever the hub cache lacks.
    pub fn open(source: &Source, hub: &Hub) -> Result<Self, Error> {
        let folder = match source {
            Source::Folder(folder) => folder.clone(),
            Source::Hub { repo, revision } => {
                let snapshot = hub.snapshot(repo, revision)?;
                // An architecture that cannot run is refused before its weights are downloaded.
                Architecture::read(&snapshot.require(CONFIG)?)?;
                snapshot.fetch_text()?;
                snapshot.fetch_weights()?;
                snapshot.folder()
            }
        };
        let architecture = Architecture::read(&folder.join(CONFIG))?;
        let tensors = Tensors::open(&folder)?;
        for (name, shape) in architecture.tensors() {
            tensors.get(&name, &shape)?;
        }
        Ok(Self { folder, architecture, tensors })
    }

    /// Reads a model's config alone.
    pub fn describe(source: &Source, hub: &Hub) -> Result<Architecture, Error> {
        Architecture::read(&match source {
            Source::Folder(folder) => folder.join(CONFIG),
            Source::Hub { repo, revision } => hub.snapshot(repo, revision)?.require(CONFIG)?,
        })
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
