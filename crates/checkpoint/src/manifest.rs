//! What a gateway needs of a model: its text files, and a name for its weights that holds on any machine.

use std::fs::File;
use std::path::{Path, PathBuf};

use aloft_types::Source;
use aloft_types::protocol::{FileDigest, Files};

use crate::error::unreadable;
use crate::place::Place;
use crate::{Architecture, Checkpoint, Error, Hub, TextFiles};

pub struct Manifest {
    pub architecture: Architecture,
    pub files: Files,
    /// The folder or the GGUF file that `text` is from.
    pub text_origin: PathBuf,
    pub text: TextFiles,
    /// Changes whenever a file that affects answers does.
    pub identity: String,
}

impl Manifest {
    /// Local weights are hashed. A hub's commit stands in for its own, which are not downloaded.
    pub fn of(source: &Source, hub: &Hub) -> Result<Self, Error> {
        let place = Place::of(source, hub)?;
        let mut hasher = blake3::Hasher::new();
        let (architecture, (text_origin, text)) = (place.architecture()?, place.text_files()?);
        let mut files = Files { source: source.clone(), digests: Vec::new() };
        match &mut files.source {
            Source::Hub { revision, gguf, .. } => {
                if let Some(snapshot) = &place.snapshot {
                    *revision = snapshot.commit().into();
                }
                hasher.update(revision.as_bytes()).update(gguf.as_deref().unwrap_or_default().as_bytes());
            }
            Source::Folder(path) | Source::Gguf(path) => {
                Checkpoint::open(source, hub)?;
                *path = std::path::absolute(&path).map_err(|error| Error::file(path, error))?;
                files.digests =
                    place.needed_files()?.iter().map(|name| digest(&place.folder(), name)).collect::<Result<_, _>>()?;
            }
        }
        for contents in text.values() {
            _ = hasher.update(blake3::hash(contents.as_bytes()).as_bytes());
        }
        for file in &files.digests {
            _ = hasher.update(file.digest.as_bytes());
        }
        Ok(Self { architecture, files, text_origin, text, identity: hasher.finalize().to_string() })
    }
}

pub(crate) fn digest(folder: &Path, name: &str) -> Result<FileDigest, Error> {
    let (path, mut hasher) = (folder.join(name), blake3::Hasher::new());
    File::open(&path)
        .and_then(|file| hasher.update_reader(file).map(drop))
        .map_err(|error| unreadable(&path, &error))?;
    Ok(FileDigest { name: name.into(), bytes: hasher.count(), digest: hasher.finalize().to_string() })
}
