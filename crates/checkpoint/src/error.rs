//! Why a checkpoint cannot be read.

use std::io;
use std::path::{Path, PathBuf};

const ENGINE_HINT: &str =
    "\n  help: set `engine = \"vllm\"` for this model, or `engine = \"llama-server\"` for a GGUF file";

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error("{}: {problem}", path.display())]
    File { path: PathBuf, problem: String },
    #[error("{repo}: {problem}")]
    Hub { repo: String, problem: String },
}

impl Error {
    pub(crate) fn file(path: &Path, problem: impl ToString) -> Self {
        Self::File { path: path.to_owned(), problem: problem.to_string() }
    }
}

pub fn unreadable(path: &Path, error: &io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::NotFound
            if path.ends_with("config.json") && path.with_file_name("adapter_config.json").exists() =>
        {
            Error::file(
                path,
                "this file is missing, and the folder has a LoRA adapter\n  help: name it as `adapter`, with a `base`",
            )
        }
        io::ErrorKind::NotFound => Error::file(path, "this file is missing"),
        _ => Error::file(path, error),
    }
}

/// `problem` is a sentence about the model.
pub fn needs_engine(problem: &str) -> String {
    format!("{problem}, which aloft's own engine does not support{ENGINE_HINT}")
}

pub fn unsupported<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> String {
    let known = known.collect::<Vec<_>>().join(", ");
    format!("the `{name}` architecture is not supported; aloft runs {known}{ENGINE_HINT}")
}
