//! A worker's copy of a model that only its gateway has.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use aloft_types::Source;
use aloft_types::protocol::{FileDigest, Files};
use bytesize::ByteSize;
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

use crate::Error;
use crate::hub::{caches, download};
use crate::manifest::digest;

/// For one piece of a file. The gateway decides how large a piece is.
const PIECE_LIMIT: Duration = Duration::from_secs(60);
/// Before asking again for a piece that brought nothing.
const RETRY_PAUSES: [Duration; 3] = [Duration::from_millis(250), Duration::from_secs(1), Duration::from_secs(3)];

pub struct Mirror {
    agent: Agent,
    /// `{url}/{digest}/{offset}` is a piece of a file, at whichever of these is the active gateway's.
    urls: Vec<String>,
    token: String,
    cache: PathBuf,
}

impl Mirror {
    /// `cache` defaults to `aloft/models` in the user's cache folder.
    pub fn new(urls: Vec<String>, token: String, cache: Option<PathBuf>) -> Self {
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .proxy(None)
            .max_redirects(0)
            .timeout_global(Some(PIECE_LIMIT));
        Self {
            agent: config.build().into(),
            urls,
            token,
            cache: cache.unwrap_or_else(|| caches().join("aloft/models")),
        }
    }

    /// Where to open `files`: at their own path if it has the same bytes here, or else in a copy.
    pub fn locate(&self, files: &Files) -> Result<Source, Error> {
        let Some(original) = files.folder() else { return Ok(files.source.clone()) };
        if files.digests.iter().all(|file| digest(original, &file.name).is_ok_and(|found| found == *file)) {
            return Ok(files.source.clone());
        }
        let mut hasher = blake3::Hasher::new();
        files.digests.iter().for_each(|file| _ = hasher.update(format!("{file:?}").as_bytes()));
        let folder = self.cache.join(&hasher.finalize().to_hex()[..32]);
        fs::create_dir_all(&folder).map_err(|error| Error::file(&folder, error))?;
        let _lock = download::lock(&folder.with_extension("lock")).map_err(|error| Error::file(&folder, error))?;
        for file in &files.digests {
            let path = folder.join(&file.name);
            if !Path::new(&file.name).components().all(|part| matches!(part, Component::Normal(_))) {
                return Err(Error::file(&path, "this is not the name of a file"));
            }
            if !digest(&folder, &file.name).is_ok_and(|found| found == *file) {
                self.fetch(file, &folder)?;
            }
        }
        Ok(match &files.source {
            Source::Gguf(file) => Source::Gguf(folder.join(file.file_name().unwrap_or_default())),
            _ => Source::Folder(folder),
        })
    }

    /// Resumes a broken download, and gives the file its name only once it is checked.
    fn fetch(&self, file: &FileDigest, folder: &Path) -> Result<(), Error> {
        tracing::info!(file = file.name, size = %ByteSize(file.bytes), "fetching from the gateway");
        let path = &folder.join(&file.name);
        let unfinished = format!("{}.incomplete", file.name);
        let partial = folder.join(&unfinished);
        let failed = |error| Error::file(path, format!("cannot fetch it from the gateway: {error}"));
        self.fill(file, &partial).map_err(failed)?;
        if digest(folder, &unfinished)?.digest != file.digest {
            fs::remove_file(&partial).map_err(failed)?;
            let problem =
                "what the gateway sent does not match its digest; if the file has changed there, run `aloft reload`";
            return Err(Error::file(path, problem));
        }
        fs::rename(partial, path).map_err(failed)
    }

    fn fill(&self, file: &FileDigest, partial: &Path) -> io::Result<()> {
        partial.parent().map(fs::create_dir_all).transpose()?;
        let mut target = File::options().create(true).append(true).open(partial)?;
        let retries =
            || RETRY_PAUSES.iter().flat_map(|pause| self.urls.iter().map(|_| *pause / self.urls.len() as u32));
        let (mut length, mut pauses, mut turn) = (target.metadata()?.len(), retries(), 0);
        while length < file.bytes {
            let request = self.agent.get(format!("{}/{}/{length}", self.urls[turn], file.digest));
            let response = request.header("authorization", format!("Bearer {}", self.token)).call();
            let outcome = response.map_err(io::Error::other).and_then(|response| {
                io::copy(&mut response.into_body().into_reader().take(file.bytes - length), &mut target)
            });
            if std::mem::replace(&mut length, target.metadata()?.len()) < length {
                pauses = retries();
            } else if let Some(pause) = pauses.next() {
                std::thread::sleep(pause);
                turn = (turn + 1) % self.urls.len();
            } else {
                return Err(outcome.err().unwrap_or(io::ErrorKind::UnexpectedEof.into()));
            }
        }
        Ok(())
    }
}
