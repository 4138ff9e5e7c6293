//! What a gateway needs of a model: its text files, and a name for its weights that holds on any machine.

use std::fs::File;
use std::path::{Path, PathBuf};

use aloft_types::Source;
use aloft_types::protocol::{FileDigest, Files};

use crate::tensors::INDEX;
use crate::{Architecture, CONFIG, Checkpoint, Error, Hub, OPTIONAL_TEXT_FILES, TOKENIZER, unreadable};

pub struct Manifest {
    /// It has the config and the text files. Of a hub model it may not have the weights.
    pub folder: PathBuf,
    pub architecture: Architecture,
    pub files: Files,
    /// Changes whenever a file that affects answers does.
    pub identity: String,
}

impl Manifest {
    /// A folder's weights are hashed. A hub's commit stands in for its own, which are not downloaded.
    pub fn of(source: &Source, hub: &Hub) -> Result<Self, Error> {
        let mut hasher = blake3::Hasher::new();
        let (folder, files) = match source {
            Source::Hub { repo, revision } => {
                let snapshot = hub.snapshot(repo, revision)?;
                Architecture::read(&snapshot.require(CONFIG)?)?;
                snapshot.fetch_text()?;
                hasher.update(snapshot.commit().as_bytes());
                let source = Source::Hub { repo: repo.clone(), revision: snapshot.commit().into() };
                (snapshot.folder(), Files { source, digests: Vec::new() })
            }
            Source::Folder(folder) => {
                let weights: Vec<PathBuf> = Checkpoint::open(source, hub)?.tensors.paths().collect();
                let paths = [CONFIG, INDEX].map(|name| folder.join(name)).into_iter().filter(|path| path.exists());
                let digests = paths.chain(weights).map(|path| digest(&path)).collect::<Result<_, _>>()?;
                let absolute = std::path::absolute(folder).map_err(|error| Error::file(folder, error))?;
                (folder.clone(), Files { source: Source::Folder(absolute), digests })
            }
        };
        let text_files = [CONFIG, TOKENIZER].iter().chain(&OPTIONAL_TEXT_FILES).map(|name| folder.join(name));
        let text_digests =
            text_files.filter(|path| path.exists()).map(|path| digest(&path)).collect::<Result<Vec<_>, _>>()?;
        text_digests.iter().chain(&files.digests).for_each(|file| _ = hasher.update(file.digest.as_bytes()));
        let architecture = Architecture::read(&folder.join(CONFIG))?;
        Ok(Self { folder, architecture, files, identity: hasher.finalize().to_string() })
    }
}

pub(crate) fn digest(path: &Path) -> Result<FileDigest, Error> {
    let mut hasher = blake3::Hasher::new();
    File::open(path).and_then(|file| hasher.update_reader(file).map(drop)).map_err(|error| unreadable(path, &error))?;
    let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    Ok(FileDigest { name, bytes: hasher.count(), digest: hasher.finalize().to_string() })
}
