//! One commit of a repository, fetched into the cache a file at a time.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::remote::{self, Remote, RemoteError, RemoteFile};
use super::{Hub, download};
use crate::Error;
use crate::arrival::Download;
use crate::files::{CONFIG, LAST_TEXT_FILE};
use crate::tensors::{Index, LAYOUTS, weight_files};

const FOLDER_HINT: &str = "check the spelling, or start a folder's path with ./";

/// One commit of one repository.
#[derive(Clone)]
pub(crate) struct Snapshot {
    repo: String,
    commit: String,
    root: PathBuf,
    locks: PathBuf,
    remote: Remote,
}

impl Hub {
    /// Resolves `revision` to one commit, by asking for `file`.
    pub(crate) fn snapshot(&self, repo: &str, revision: &str, file: &str) -> Result<Snapshot, Error> {
        let name = format!("models--{}", repo.replace('/', "--"));
        let mut snapshot = Snapshot {
            repo: repo.to_owned(),
            commit: revision.to_owned(),
            root: self.cache.join(&name),
            locks: self.cache.join(".locks").join(name),
            remote: Remote::new(self, repo),
        };
        if remote::is_hex(revision, 40) {
            return Ok(snapshot);
        }
        let reference = snapshot.root.join("refs").join(revision);
        snapshot.commit = match fs::read_to_string(&reference) {
            Ok(commit) if remote::is_hex(commit.trim(), 40) => commit.trim().to_owned(),
            _ => {
                let found = snapshot.remote.describe(revision, file).map_err(|error| snapshot.failed(file, error))?;
                let unknown =
                    format!("the hub has no such model with a {file} at revision `{revision}`; {FOLDER_HINT}");
                let commit = found.ok_or_else(|| snapshot.error(unknown))?.commit;
                write_whole(&reference, &commit).map_err(|error| Error::file(&reference, error))?;
                commit
            }
        };
        Ok(snapshot)
    }
}

impl Snapshot {
    pub fn commit(&self) -> &str {
        &self.commit
    }

    pub fn folder(&self) -> PathBuf {
        self.root.join("snapshots").join(&self.commit)
    }

    /// Fetches a small file that the model may not have.
    pub fn try_fetch(&self, name: &str) -> Result<(), Error> {
        // A gateway keeps no weights, and an earlier version of it asked for fewer files.
        let has_text = self.folder().join(LAST_TEXT_FILE).exists() || self.absence(LAST_TEXT_FILE).exists();
        self.fetch_or_use_cache(name, has_text || weight_files(&self.folder()).exists())
    }

    fn fetch_or_use_cache(&self, name: &str, is_usable: bool) -> Result<(), Error> {
        match self.fetch_optional(name) {
            // Other clients fetch a model without noting which files the hub lacks.
            Err(error) if is_usable => {
                tracing::warn!(repo = self.repo, file = name, %error, "using the cached files, which may not be all");
                Ok(())
            }
            outcome => outcome.map_err(|error| self.failed(name, error)),
        }
    }

    /// The weights that the cache lacks. `folder` is empty, or ends in a slash.
    pub fn missing_weights(&self, folder: &str) -> Result<Vec<Download>, Error> {
        let has_weights = weight_files(&self.folder().join(folder)).exists();
        for (index, whole) in LAYOUTS {
            let (index, whole) = (format!("{folder}{index}"), format!("{folder}{whole}"));
            self.fetch_or_use_cache(&index, has_weights)?;
            if self.folder().join(&index).exists() {
                let index = Index::read(&self.folder().join(index))?;
                let names = index.shards().into_iter().map(|shard| format!("{folder}{shard}"));
                let missing = names.filter(|name| !self.folder().join(name).exists());
                return missing.map(|name| self.download(&name)?.ok_or_else(|| self.lacks(&name))).collect();
            } else if self.folder().join(&whole).exists() {
                return Ok(Vec::new());
            } else if has_weights {
                // They are in a later layout.
                continue;
            } else if let Some(download) = self.download(&whole)? {
                return Ok(vec![download]);
            }
        }
        Err(self.lacks(&format!("{folder}{}", LAYOUTS[0].1)))
    }

    /// `None` when the repository has no such file.
    fn download(&self, name: &str) -> Result<Option<Download>, Error> {
        let found = self.remote.describe(&self.commit, name).map_err(|error| self.failed(name, error))?;
        Ok(found.map(|file| {
            let (snapshot, path, bytes) = (self.clone(), self.folder().join(name), file.size);
            let partial = download::partial_of(&self.root.join("blobs").join(&file.etag));
            let fetch = move |bytes| snapshot.store(&file, bytes).map_err(|error| snapshot.failed(&file.name, error));
            Download { path, partial, bytes, fetch: Box::new(fetch) }
        }))
    }

    pub fn require(&self, name: &str) -> Result<PathBuf, Error> {
        let path = self.fetch(name).map_err(|error| self.failed(name, error))?;
        path.ok_or_else(|| self.lacks(name))
    }

    /// A file as it comes from the hub, and its size. Nothing is stored.
    pub fn peek(&self, name: &str) -> Result<(impl Read + use<>, u64), Error> {
        let failed = |error| self.failed(name, error);
        let file = self.remote.describe(&self.commit, name).map_err(failed)?.ok_or_else(|| self.lacks(name))?;
        Ok((self.remote.read(&file, 0).map_err(failed)?.1, file.size))
    }

    /// `None` for a file that the model does not have. Nothing is fetched.
    pub fn size(&self, name: &str) -> Result<Option<u64>, Error> {
        if let Ok(cached) = fs::metadata(self.folder().join(name)) {
            return Ok(Some(cached.len()));
        }
        let file = self.remote.describe(&self.commit, name).map_err(|error| self.failed(name, error))?;
        Ok(file.map(|file| file.size))
    }

    fn lacks(&self, name: &str) -> Error {
        self.error(format!("the hub has no {name} for this model at commit {}", self.commit))
    }

    fn absence(&self, name: &str) -> PathBuf {
        self.root.join(".no_exist").join(&self.commit).join(name)
    }

    /// Notes a file that the repository lacks, so that the next start need not ask.
    fn fetch_optional(&self, name: &str) -> Result<(), RemoteError> {
        let absence = self.absence(name);
        if absence.exists() || self.fetch(name)?.is_some() {
            return Ok(());
        }
        // A mistyped endpoint has no file at all, and must not be believed for ever.
        self.remote
            .describe(&self.commit, CONFIG)?
            .ok_or(RemoteError::Unexpected("the hub does not have this commit".into()))?;
        // The cache may be read-only.
        let _ = write_whole(&absence, "");
        Ok(())
    }

    /// `None` when the repository has no such file.
    fn fetch(&self, name: &str) -> Result<Option<PathBuf>, RemoteError> {
        let path = self.folder().join(name);
        if path.exists() {
            return Ok(Some(path));
        }
        let Some(file) = self.remote.describe(&self.commit, name)? else { return Ok(None) };
        self.store(&file, file.size)?;
        Ok(Some(path))
    }

    /// Fetches at least the first `bytes`. The file joins the snapshot once it is whole.
    fn store(&self, file: &RemoteFile, bytes: u64) -> Result<(), RemoteError> {
        let (blobs, path) = (self.root.join("blobs"), &self.folder().join(&file.name));
        for folder in [&*blobs, &self.locks].into_iter().chain(path.parent()) {
            fs::create_dir_all(folder)?;
        }
        // Another process that is downloading it holds the lock to the end, and what it has so far can be read.
        if download::has_start(&download::partial_of(&blobs.join(&file.etag)), bytes, file.size) {
            return Ok(());
        }
        let _lock = download::lock(&self.locks.join(format!("{}.lock", file.etag)))?;
        let blob = blobs.join(&file.etag);
        if !blob.exists() {
            download::download(&self.remote, file, &blob, bytes)?;
        }
        if blob.exists() && !path.exists() {
            // A link whose blob was deleted may be in the way.
            let _ = fs::remove_file(path);
            let up = "../".repeat(file.name.split('/').count() + 1);
            std::os::unix::fs::symlink(format!("{up}blobs/{}", file.etag), path)?;
        }
        Ok(())
    }

    fn failed(&self, name: &str, error: RemoteError) -> Error {
        self.error(match error {
            RemoteError::Refused(_) => format!("cannot fetch {name}: {error}; {FOLDER_HINT}"),
            RemoteError::Disk(_) => format!("cannot store {name} in {}: {error}", self.root.display()),
            _ => format!("cannot fetch {name}: {error}"),
        })
    }

    fn error(&self, problem: String) -> Error {
        Error::Hub { repo: self.repo.clone(), problem }
    }
}

/// Another process never sees the file half written.
fn write_whole(path: &Path, text: &str) -> io::Result<()> {
    path.parent().map(fs::create_dir_all).transpose()?;
    let draft = path.with_added_extension(format!("{}-{:?}", std::process::id(), std::thread::current().id()));
    fs::write(&draft, text)?;
    fs::rename(draft, path)
}
