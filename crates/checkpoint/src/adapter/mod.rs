//! A LoRA adapter, as PEFT saves it.

mod base;
mod config;
mod updates;

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex, PoisonError};

use aloft_types::protocol::Files;
use aloft_types::{Precision, Source};

pub use updates::{LowRank, Updates};

use crate::files::read_json;
use crate::manifest::{cached_digest, digest};
use crate::tensors::{self, Entry, read_file};
use crate::{Architecture, Error, Hub};
use config::Config;

const CONFIG: &str = "adapter_config.json";
/// The first that it has is read.
const WEIGHTS: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];

/// The identities of those whose numbers have been read, so that a reload need not read them again.
static CHECKED: LazyLock<Mutex<HashSet<String>>> = LazyLock::new(Mutex::default);

/// One whose files are on disk.
pub struct Adapter {
    folder: PathBuf,
    weights: &'static str,
    config: Config,
}

/// What a gateway needs of one.
#[derive(Debug, Clone, PartialEq)]
pub struct AdapterManifest {
    pub files: Files,
    /// Changes whenever its files do.
    pub identity: String,
    /// In a worker's memory.
    pub bytes: u64,
    /// The highest of its modules'.
    pub rank: usize,
}

/// The model that an adapter is put on.
pub struct Base<'a> {
    /// `None` if the adapter's word on which model it was made for is not to be checked.
    pub source: Option<&'a Source>,
    /// `None` for one that only a managed engine knows.
    pub architecture: Option<&'a Architecture>,
    pub precision: Precision,
    pub is_managed: bool,
}

impl Adapter {
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let config = read_json(&folder.join(CONFIG))?;
        let weights = WEIGHTS.into_iter().find(|name| folder.join(name).exists()).unwrap_or(WEIGHTS[0]);
        Ok(Self { folder: folder.into(), weights, config })
    }

    /// The folder that has these very files. It downloads a hub's.
    pub fn locate(files: &Files, hub: &Hub) -> Result<PathBuf, Error> {
        let (folder, _) = fetch(&files.source, hub)?;
        for file in &files.digests {
            if cached_digest(&folder, &file.name)? != *file {
                let problem = "it has changed since the gateway read it";
                return Err(Error::file(&folder.join(&file.name), problem));
            }
        }
        Ok(folder)
    }

    /// For aloft's own engine.
    pub fn updates(&self, base: &Architecture) -> Result<Updates, Error> {
        let updates = self.known_updates(base)?;
        updates.refuse_unused(&self.path(), base).map(|()| updates)
    }

    fn known_updates(&self, base: &Architecture) -> Result<Updates, Error> {
        let rules = self.config.rules().map_err(|problem| self.bad_config(problem))?;
        Updates::new(&self.path(), self.entries()?, &rules, base)
    }

    fn entries(&self) -> Result<(tensors::Files, Vec<(String, Entry)>), Error> {
        let mut files = Vec::new();
        read_file(self.path(), &Default::default(), &mut files).map(|entries| (files, entries))
    }

    /// vLLM would refuse these only when a request came, or else ignore them.
    fn check_for_engine(&self, entries: &[(String, Entry)]) -> Result<(), Error> {
        self.config.rules().map_err(|problem| self.bad_config(problem))?;
        let is_whole = |name: &&String| !(name.contains(".lora_") || name.contains(".base_layer."));
        let help = "\n  help: put the adapter on a base with no `engine`";
        if let Some(key) = self.config.pattern_key() {
            Err(self.bad_config(format!("it has a `{key}`, which vLLM does not honour{help}")))
        } else if let Some(name) = entries.iter().map(|(name, _)| name).find(is_whole) {
            Err(Error::file(&self.path(), format!("it has the tensor `{name:.256}`, which vLLM does not load{help}")))
        } else {
            Ok(())
        }
    }

    fn check_base(&self, source: &Source) -> Result<(), Error> {
        match self.config.base_model_name_or_path.as_deref().filter(|named| !base::may_be_same(named, source)) {
            Some(named) => Err(self.bad_config(format!(
                "it was made for another base: `{named:.256}`, and not `{source}`\n  help: if those are one model, set `check_base = false`"
            ))),
            None => Ok(()),
        }
    }

    fn path(&self) -> PathBuf {
        self.folder.join(self.weights)
    }

    fn bad_config(&self, problem: String) -> Error {
        Error::file(&self.folder.join(CONFIG), problem)
    }
}

impl AdapterManifest {
    /// The same adapter, from a copy of its files under `copies`. Workers load it long after this, when training may have
    /// written over its own folder. The hub's files never change.
    pub fn copied_to(self, copies: &Path) -> Result<Self, Error> {
        let Source::Folder(original) = &self.files.source else { return Ok(self) };
        let folder = copies.join(&self.identity);
        for file in self.files.digests.iter().filter(|file| !folder.join(&file.name).exists()) {
            let (path, draft) = (folder.join(&file.name), format!("{}.part", file.name));
            let copied =
                fs::create_dir_all(&folder).and_then(|()| fs::copy(original.join(&file.name), folder.join(&draft)));
            copied.map_err(|error| Error::file(&path, error))?;
            if digest(&folder, &draft)?.digest != file.digest {
                return Err(Error::file(&original.join(&file.name), "it changed while it was being read; try again"));
            }
            fs::rename(folder.join(draft), &path).map_err(|error| Error::file(&path, error))?;
        }
        let folder = std::path::absolute(&folder).map_err(|error| Error::file(&folder, error))?;
        Ok(Self { files: Files { source: Source::Folder(folder), ..self.files }, ..self })
    }

    /// It is an error if the adapter cannot be served on that base as PEFT would run it.
    pub fn of(source: &Source, base: &Base<'_>, hub: &Hub) -> Result<Self, Error> {
        let (folder, source) = fetch(source, hub)?;
        let adapter = Adapter::open(&folder)?;
        base.source.map(|source| adapter.check_base(source)).transpose()?;
        let (_, entries) = adapter.entries()?;
        let updates = match base.architecture {
            Some(architecture) if !base.is_managed => Some(adapter.updates(architecture)?),
            architecture => {
                adapter.check_for_engine(&entries)?;
                architecture.map(|architecture| adapter.known_updates(architecture)).transpose()?
            }
        };

        let digests = vec![cached_digest(&folder, CONFIG)?, cached_digest(&folder, adapter.weights)?];
        let identity =
            blake3::hash(format!("{} {}", digests[0].digest, digests[1].digest).as_bytes()).to_hex()[..32].to_owned();
        let checked = || CHECKED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(updates) = updates.as_ref().filter(|_| !checked().contains(&identity)) {
            updates.check_numbers(&adapter.path())?;
            checked().insert(identity.clone());
        }
        let downs = entries.iter().filter(|(name, _)| matches!(updates::part_of(name), Some((_, "lora_A"))));
        let stored_bytes = || entries.iter().map(|(_, entry)| entry.bytes as u64).sum();
        Ok(Self {
            rank: downs.map(|(_, entry)| entry.shape[0]).max().unwrap_or(1),
            bytes: updates
                .filter(|_| !base.is_managed)
                .map_or_else(stored_bytes, |updates| updates.bytes(base.precision)),
            files: Files { source, digests },
            identity,
        })
    }
}

/// The folder that has its files, and a source that names them on any machine.
fn fetch(source: &Source, hub: &Hub) -> Result<(PathBuf, Source), Error> {
    match source {
        Source::Folder(folder) | Source::Gguf(folder) => {
            let folder = std::path::absolute(folder).map_err(|error| Error::file(folder, error))?;
            Ok((folder.clone(), Source::Folder(folder)))
        }
        Source::Hub { repo, revision, .. } => {
            let snapshot = hub.snapshot(repo, revision, CONFIG)?;
            snapshot.require(CONFIG)?;
            snapshot.require(WEIGHTS[0]).or_else(|error| snapshot.require(WEIGHTS[1]).map_err(|_| error))?;
            Ok((snapshot.folder(), Source::Hub { repo: repo.clone(), revision: snapshot.commit().into(), gguf: None }))
        }
    }
}
