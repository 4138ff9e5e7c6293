//! What a gateway needs of a model: its text files, and a name for its weights that holds on any machine.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::Duration;

use aloft_types::Source;
use aloft_types::protocol::{FileDigest, Files};

use crate::error::unreadable;
use crate::place::Place;
use crate::{Checkpoint, Error, Hub, Outline, TextFiles};

pub struct Manifest {
    pub files: Files,
    /// The folder or the GGUF file that `text` is from.
    pub text_origin: PathBuf,
    /// Empty for a model whose text only its managed engine can read.
    pub text: TextFiles,
    /// Changes whenever a file that affects answers does.
    pub identity: String,
}

impl Manifest {
    /// For aloft's own engine. Local weights are checked against their config.
    pub fn of(source: &Source, hub: &Hub) -> Result<Self, Error> {
        let place = Place::of(source, hub)?;
        place.architecture()?;
        let text = place.text_files()?;
        Self::new(source, &place, text, || Checkpoint::open(source, hub).and_then(|_| place.needed_files()))
    }

    /// For a managed engine, which is given every file.
    pub fn for_engine(source: &Source, outline: &Outline, hub: &Hub) -> Result<Self, Error> {
        let place = Place::of(source, hub)?;
        let text = outline.known_vocabulary.and_then(|_| place.text_files().ok());
        Self::new(source, &place, text.unwrap_or_default(), || place.all_files())
    }

    /// `local_files` are hashed. A hub's commit stands in for its own files, which are not downloaded.
    fn new(
        source: &Source,
        place: &Place,
        (text_origin, text): (PathBuf, TextFiles),
        local_files: impl FnOnce() -> Result<Vec<String>, Error>,
    ) -> Result<Self, Error> {
        let mut hasher = blake3::Hasher::new();
        let mut files = Files { source: source.clone(), digests: Vec::new() };
        match &mut files.source {
            Source::Hub { revision, gguf, .. } => {
                if let Some(snapshot) = &place.snapshot {
                    *revision = snapshot.commit().into();
                }
                hasher.update(revision.as_bytes()).update(gguf.as_deref().unwrap_or_default().as_bytes());
            }
            Source::Folder(path) | Source::Gguf(path) => {
                let names = local_files()?;
                *path = std::path::absolute(&path).map_err(|error| Error::file(path, error))?;
                files.digests = names.iter().map(|name| digest(&place.folder(), name)).collect::<Result<_, _>>()?;
            }
        }
        for contents in text.values() {
            _ = hasher.update(blake3::hash(contents.as_bytes()).as_bytes());
        }
        for file in &files.digests {
            _ = hasher.update(file.digest.as_bytes());
        }
        Ok(Self { files, text_origin, text, identity: hasher.finalize().to_string() })
    }
}

pub(crate) fn digest(folder: &Path, name: &str) -> Result<FileDigest, Error> {
    let (path, mut hasher) = (folder.join(name), blake3::Hasher::new());
    File::open(&path)
        .and_then(|file| hasher.update_reader(file).map(drop))
        .map_err(|error| unreadable(&path, &error))?;
    Ok(FileDigest { name: name.into(), bytes: hasher.count(), digest: hasher.finalize().to_string() })
}

/// As [`digest`], but a file that has not been touched since this process last read it is not read again.
pub(crate) fn cached_digest(folder: &Path, name: &str) -> Result<FileDigest, Error> {
    /// A file's inode, its size, and when it last changed.
    type Stamp = (u64, u64, i64, i64);
    static KNOWN: LazyLock<Mutex<HashMap<PathBuf, (Stamp, FileDigest)>>> = LazyLock::new(Mutex::default);
    /// A file that is written twice within this may keep its time.
    const CLOCK_GRAIN: Duration = Duration::from_secs(2);

    let (path, known) = (folder.join(name), || KNOWN.lock().unwrap_or_else(PoisonError::into_inner));
    let file = path.metadata().map_err(|error| unreadable(&path, &error))?;
    let stamp = (file.ino(), file.len(), file.ctime(), file.ctime_nsec());
    if let Some((_, digest)) = known().get(&path).filter(|(then, _)| *then == stamp) {
        return Ok(digest.clone());
    }
    let is_settled = file.modified().is_ok_and(|time| time.elapsed().is_ok_and(|age| age > CLOCK_GRAIN));
    let digest = digest(folder, name)?;
    known().extend(is_settled.then(|| (path, (stamp, digest.clone()))));
    Ok(digest)
}
