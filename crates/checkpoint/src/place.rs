//! One way to read a model, whether it is a folder or a GGUF file, and here or on the hub.

use std::path::{Path, PathBuf};

use aloft_types::Source;
use serde_json::Value;

use crate::architecture::{MODULES, POOLING, SENTENCE_CONFIG};
use crate::error::unreadable;
use crate::files::{CONFIG, OPTIONAL_TEXT_FILES, TOKENIZER, read_json};
use crate::gguf::Gguf;
use crate::hub::Snapshot;
use crate::tensors::{Tensors, safetensors};
use crate::{Architecture, Body, Error, Hub, Output, Task, TextFiles};

pub struct Place {
    folder: PathBuf,
    /// Where files that the folder lacks come from.
    pub snapshot: Option<Snapshot>,
    /// Within the folder.
    gguf: Option<String>,
}

impl Place {
    pub fn of(source: &Source, hub: &Hub) -> Result<Self, Error> {
        Ok(match source {
            Source::Folder(folder) => Self { folder: folder.clone(), snapshot: None, gguf: None },
            Source::Gguf(path) => Self {
                folder: path.parent().map(Path::to_owned).unwrap_or_default(),
                snapshot: None,
                gguf: Some(path.file_name().unwrap_or_default().to_string_lossy().into()),
            },
            Source::Hub { repo, revision, gguf } => {
                let snapshot = hub.snapshot(repo, revision, gguf.as_deref().unwrap_or(CONFIG))?;
                Self { folder: snapshot.folder(), snapshot: Some(snapshot), gguf: gguf.clone() }
            }
        })
    }

    pub fn folder(&self) -> PathBuf {
        self.folder.clone()
    }

    pub fn architecture(&self) -> Result<Architecture, Error> {
        if let Some(name) = &self.gguf {
            return self.header(name)?.architecture();
        }
        let config = self.require(CONFIG)?;
        let mut architecture =
            Architecture::from_config(read_json(&config)?).map_err(|problem| Error::file(&config, problem))?;
        if architecture.task() == Task::Embed
            && let Body::Encoder(encoder) = &mut architecture.body
            && let Some(modules) = self.optional(MODULES)?
        {
            let (listed, pooling): (Value, Value) = (read_json(&modules)?, read_json(&self.require(POOLING)?)?);
            encoder.output =
                Output::from_modules(&listed, &pooling).map_err(|problem| Error::file(&modules, problem))?;
            // It has positions for longer texts than it was trained on, and embeds those badly.
            let settings: Option<Value> = self.optional(SENTENCE_CONFIG)?.map(|path| read_json(&path)).transpose()?;
            if let Some(trained @ 2..) = settings.and_then(|settings| settings["max_seq_length"].as_u64()) {
                architecture.max_context = architecture.max_context.min(trained as usize);
            }
        }
        Ok(architecture)
    }

    /// With the file or folder that errors in them are to name.
    pub fn text_files(&self) -> Result<(PathBuf, TextFiles), Error> {
        if let Some(name) = &self.gguf {
            return Ok((self.folder.join(name), self.header(name)?.text_files()?));
        }
        let mut paths = vec![(CONFIG, self.require(CONFIG)?), (TOKENIZER, self.require(TOKENIZER)?)];
        for name in OPTIONAL_TEXT_FILES {
            paths.extend(self.optional(name)?.map(|path| (name, path)));
        }
        let read = |(name, path): (_, PathBuf)| {
            Ok((name, std::fs::read_to_string(&path).map_err(|error| unreadable(&path, &error))?))
        };
        Ok((self.folder(), paths.into_iter().map(read).collect::<Result<_, Error>>()?))
    }

    /// A model that cannot run is refused before its weights are downloaded.
    pub fn load(&self) -> Result<(Architecture, Tensors), Error> {
        if let Some(name) = &self.gguf {
            if !self.folder.join(name).exists() {
                self.architecture()?;
            }
            return Gguf::open(&self.require(name)?)?.load();
        }
        let architecture = self.architecture()?;
        if let Some(snapshot) = &self.snapshot {
            // The weights come last, so where they are whole, everything else is.
            self.text_files()?;
            snapshot.fetch_weights()?;
        }
        Ok((architecture, safetensors::open(&self.folder)?))
    }

    /// Those that a worker needs, within the folder.
    pub fn needed_files(&self) -> Result<Vec<String>, Error> {
        if let Some(name) = &self.gguf {
            return Ok(vec![name.clone()]);
        }
        let described = [CONFIG, safetensors::INDEX, MODULES, POOLING, SENTENCE_CONFIG]
            .into_iter()
            .filter(|name| self.folder.join(name).exists());
        let shards =
            self.load()?.1.files.into_iter().filter_map(|(path, _)| Some(path.file_name()?.to_str()?.to_owned()));
        Ok(described.map(String::from).chain(shards).collect())
    }

    /// Of a file that is not here yet, only the header is fetched.
    fn header(&self, name: &str) -> Result<Gguf, Error> {
        let path = self.folder.join(name);
        match self.snapshot.as_ref().filter(|_| !path.exists()) {
            Some(snapshot) => snapshot.peek(name).and_then(|(start, size)| Gguf::read(Path::new(name), start, size)),
            None => Gguf::open(&path),
        }
    }

    fn require(&self, name: &str) -> Result<PathBuf, Error> {
        self.snapshot.as_ref().map_or(Ok(self.folder.join(name)), |snapshot| snapshot.require(name))
    }

    fn optional(&self, name: &str) -> Result<Option<PathBuf>, Error> {
        self.snapshot.iter().try_for_each(|snapshot| snapshot.try_fetch(name))?;
        Ok(Some(self.folder.join(name)).filter(|path| path.exists()))
    }
}
