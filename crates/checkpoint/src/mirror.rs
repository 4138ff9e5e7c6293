//! A worker's copy of a model that only its gateway has.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Component, Path};
use std::time::Duration;

use aloft_types::Source;
use aloft_types::protocol::{FileDigest, Files};
use bytesize::ByteSize;
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

use crate::arrival::Download;
use crate::hub::download;
use crate::manifest::{cached_digest, digest};
use crate::{Arrivals, Checkpoint, Error, Hub, ModelCache};

/// For one piece of a file. The gateway decides how large a piece is.
const PIECE_LIMIT: Duration = Duration::from_secs(60);
/// Before asking again for a piece that brought nothing.
const RETRY_PAUSES: [Duration; 3] = [Duration::from_millis(250), Duration::from_secs(1), Duration::from_secs(3)];

#[derive(Clone)]
pub struct Mirror {
    agent: Agent,
    /// `{url}/{digest}/{offset}` is a piece of a file, at whichever of these is the active gateway's.
    urls: Vec<String>,
    token: String,
    cache: ModelCache,
}

impl Checkpoint {
    /// Returns while its weights are still being downloaded, from the hub or through `mirror`. Reading one waits for it.
    pub fn open_while_arriving(files: &Files, mirror: Option<&Mirror>, hub: &Hub) -> Result<(Self, Arrivals), Error> {
        match mirror {
            Some(mirror) => mirror.begin(files).and_then(|(source, arrivals)| Self::open_with(&source, arrivals, hub)),
            None => Self::open_with(&files.source, Arrivals::default(), hub),
        }
    }
}

impl Mirror {
    pub fn new(urls: Vec<String>, token: String, cache: ModelCache) -> Self {
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .proxy(None)
            .max_redirects(0)
            .timeout_global(Some(PIECE_LIMIT));
        Self { agent: config.build().into(), urls, token, cache }
    }

    /// Where to open `files`: at their own path if it has the same bytes here, or else in a copy.
    pub fn locate(&self, files: &Files) -> Result<Source, Error> {
        let (source, arrivals) = self.begin(files)?;
        arrivals.finish().map(|_| source)
    }

    /// As [`Self::locate`], but the weights may still be arriving.
    pub(crate) fn begin(&self, files: &Files) -> Result<(Source, Arrivals), Error> {
        let is_in =
            |folder: &Path, file: &FileDigest| cached_digest(folder, &file.name).is_ok_and(|found| found == *file);
        if files.folder().is_none_or(|original| files.digests.iter().all(|file| is_in(original, file))) {
            return Ok((files.source.clone(), Arrivals::default()));
        }
        let key: String = files.digests.iter().map(|file| format!("{file:?}")).collect();
        // A model that is needed is fetched even where it takes the cache past its limit.
        let (folder, _) = self.cache.entry(&key, files.digests.iter().map(|file| file.bytes).sum())?;
        let mut downloads = Vec::new();
        for file in files.digests.iter().cloned() {
            let path = folder.join(&file.name);
            if !Path::new(&file.name).components().all(|part| matches!(part, Component::Normal(_))) {
                return Err(Error::file(&path, "this is not the name of a file"));
            } else if !is_in(&folder, &file) {
                let (mirror, folder, bytes) = (self.clone(), folder.clone(), file.bytes);
                let fetch = Box::new(move |bytes| mirror.fetch(&file, &folder, bytes));
                downloads.push(Download { partial: download::partial_of(&path), path, bytes, fetch });
            }
        }
        let source = match &files.source {
            Source::Gguf(file) => Source::Gguf(folder.join(file.file_name().unwrap_or_default())),
            _ => Source::Folder(folder),
        };
        Ok((source, Arrivals::start(downloads)?))
    }

    /// Fetches at least the first `bytes`, resuming a broken download. The file has its name only once it is checked.
    fn fetch(&self, file: &FileDigest, folder: &Path, bytes: u64) -> Result<(), Error> {
        let path = &folder.join(&file.name);
        let partial = download::partial_of(path);
        if download::has_start(&partial, bytes, file.bytes) {
            return Ok(());
        }
        let failed = |error| Error::file(path, format!("cannot fetch it from the gateway: {error}"));
        partial.parent().map(fs::create_dir_all).transpose().map_err(failed)?;
        // Hidden, so that a managed engine does not take it for one of the model's.
        let lock = folder.join(format!(".{}.lock", blake3::hash(file.name.as_bytes())));
        let _lock = download::lock(&lock).map_err(|error| Error::file(path, error))?;
        if cached_digest(folder, &file.name).is_ok_and(|found| found == *file) {
            return Ok(());
        } else if bytes < file.bytes {
            return self.fill(file, &partial, bytes).map_err(failed);
        }
        tracing::info!(file = file.name, size = %ByteSize(file.bytes), "fetching from the gateway");
        self.fill(file, &partial, bytes).map_err(failed)?;
        if digest(folder, &format!("{}.incomplete", file.name))?.digest != file.digest {
            fs::remove_file(&partial).map_err(failed)?;
            let problem =
                "what the gateway sent does not match its digest; if the file has changed there, run `aloft reload`";
            return Err(Error::file(path, problem));
        }
        fs::rename(partial, path).map_err(failed)
    }

    fn fill(&self, file: &FileDigest, partial: &Path, bytes: u64) -> io::Result<()> {
        let mut target = File::options().create(true).append(true).open(partial)?;
        let retries =
            || RETRY_PAUSES.iter().flat_map(|pause| self.urls.iter().map(|_| *pause / self.urls.len() as u32));
        let (mut length, mut pauses, mut turn) = (target.metadata()?.len(), retries(), 0);
        while length < bytes {
            let request = self.agent.get(format!("{}/{}/{length}", self.urls[turn], file.digest));
            let response = request.header("authorization", format!("Bearer {}", self.token)).call();
            let outcome = response.map_err(io::Error::other).and_then(|response| {
                io::copy(&mut response.into_body().into_reader().take(bytes - length), &mut target)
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
