//! One way to read a model, whether it is a folder or a GGUF file, and here or on the hub.

use std::path::{Path, PathBuf};

use aloft_types::Source;
use serde_json::Value;
use walkdir::{DirEntry, WalkDir};

use crate::error::unreadable;
use crate::files::{CONFIG, OPTIONAL_TEXT_FILES, TOKENIZER, read_json};
use crate::gguf::{Gguf, Header, Part};
use crate::hub::Snapshot;
use crate::sentence::{self, MODULES, Saved};
use crate::tensors::{self, Files, Index, LAYOUTS, Tensors, read_folder, weight_files};
use crate::{Architecture, Arrivals, Error, Hub, TextFiles};

/// Of a folder that a managed engine is to read.
const MAX_FILES: usize = 4_096;
const MAX_DEPTH: usize = 4;
/// The same weights for other frameworks, and files that are about a model and no part of it.
const UNREAD_EXTENSIONS: [&str; 10] = ["onnx", "onnx_data", "h5", "msgpack", "ot", "pth", "gguf", "md", "log", "toml"];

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

    /// Weights that are here already say how each matrix is stored, and whether the output matrix is tied.
    pub fn architecture(&self) -> Result<Architecture, Error> {
        if let Some(name) = &self.gguf {
            return self.header(name)?.architecture();
        }
        let (mut architecture, saved) = self.configured()?;
        // Whatever is wrong with them is reported when they are loaded.
        _ = self.tensors(&mut architecture, &saved, &Arrivals::default());
        Ok(architecture)
    }

    fn configured(&self) -> Result<(Architecture, Saved), Error> {
        let path = self.require(CONFIG)?;
        let (config, modules) = (read_json(&path)?, self.optional(MODULES)?);
        let mut architecture =
            Architecture::read(&config, modules.is_some()).map_err(|problem| Error::file(&path, problem))?;
        let saved = modules.map(|modules| sentence::apply(&mut architecture, &modules, &|name| self.optional(name)));
        Ok((architecture, saved.transpose()?.unwrap_or_default()))
    }

    /// It reads only their headers.
    fn open_tensors(&self, architecture: &Architecture, saved: &Saved, arrivals: &Arrivals) -> Result<Tensors, Error> {
        let mut files = Files::new();
        let mut entries = read_folder(&self.folder, arrivals, &mut files)?;
        for module in &saved.weight_folders {
            let own = read_folder(&self.folder.join(module), arrivals, &mut files)?;
            entries.extend(own.into_iter().map(|(name, entry)| (format!("{module}.{name}"), entry)));
        }
        Tensors::new(&weight_files(&self.folder), files, entries, &architecture.storage)
    }

    /// Also notes what they add to the config, which may take a reading of the whole output matrix.
    fn tensors(&self, architecture: &mut Architecture, saved: &Saved, arrivals: &Arrivals) -> Result<Tensors, Error> {
        let tensors = self.open_tensors(architecture, saved, arrivals)?;
        architecture.note_own_head(&tensors)?;
        if architecture.storage.scheme.is_some() {
            architecture.note_encodings(&tensors)?;
        }
        Ok(tensors)
    }

    /// With the file or folder that errors in them are to name.
    pub fn text_files(&self) -> Result<(PathBuf, TextFiles), Error> {
        if let Some(name) = &self.gguf {
            return Ok((self.folder.join(name), self.header(name)?.text_files()?));
        }
        let mut paths = vec![(CONFIG, self.require(CONFIG)?), (TOKENIZER, self.require(TOKENIZER)?)];
        let of_encoder = self.optional(MODULES)?.into_iter().flat_map(|_| sentence::TEXT_FILES);
        for name in of_encoder.chain(OPTIONAL_TEXT_FILES) {
            paths.extend(self.optional(name)?.map(|path| (name, path)));
        }
        let read = |(name, path): (_, PathBuf)| {
            Ok((name, std::fs::read_to_string(&path).map_err(|error| unreadable(&path, &error))?))
        };
        Ok((self.folder(), paths.into_iter().map(read).collect::<Result<_, Error>>()?))
    }

    /// A model that cannot run is refused before its weights are downloaded. Those from the hub join `arrivals`.
    pub fn load(&self, arrivals: &mut Arrivals) -> Result<(Architecture, Tensors), Error> {
        if let Some(name) = &self.gguf {
            if !self.folder.join(name).exists() {
                self.architecture()?;
            }
            self.fetch_gguf()?;
            return self.header(name)?.load();
        }
        let (mut architecture, saved) = self.configured()?;
        if let Some(snapshot) = &self.snapshot {
            // The weights come last, so where they are whole, everything else is.
            self.text_files()?;
            let mut downloads = Vec::new();
            for folder in saved.weight_folders.iter().map(|module| format!("{module}/")).chain([String::new()]) {
                downloads.extend(snapshot.missing_weights(&folder)?);
            }
            *arrivals = Arrivals::start(downloads)?;
        }
        let tensors = self.tensors(&mut architecture, &saved, arrivals)?;
        Ok((architecture, tensors))
    }

    /// Those that a worker needs, within the folder.
    pub fn needed_files(&self) -> Result<Vec<String>, Error> {
        if let Some(name) = &self.gguf {
            return Ok(gguf_parts(name));
        }
        let (architecture, saved) = self.configured()?;
        let tensors = self.open_tensors(&architecture, &saved, &Arrivals::default())?;
        let described =
            [CONFIG, LAYOUTS[0].0, LAYOUTS[1].0, MODULES].into_iter().filter(|name| self.folder.join(name).exists());
        let shards =
            tensors.paths().filter_map(|path| Some(path.strip_prefix(&self.folder).ok()?.to_str()?.to_owned()));
        Ok(described.map(String::from).chain(saved.files).chain(shards).collect())
    }

    /// Every file that a managed engine might read, within the folder.
    pub fn all_files(&self) -> Result<Vec<String>, Error> {
        if let Some(name) = &self.gguf {
            return Ok(gguf_parts(name));
        }
        let entries = WalkDir::new(&self.folder).follow_links(true).max_depth(MAX_DEPTH).sort_by_file_name();
        let is_shown = |entry: &DirEntry| entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".");
        let mut names = Vec::new();
        for entry in entries.into_iter().filter_entry(is_shown) {
            let entry = entry.map_err(|error| Error::file(&self.folder, error))?;
            if let Ok(name) = entry.path().strip_prefix(&self.folder)
                && entry.file_type().is_file()
                && !name
                    .extension()
                    .is_some_and(|extension| UNREAD_EXTENSIONS.iter().any(|unread| extension == *unread))
            {
                names.push(name.to_string_lossy().into_owned());
            }
            if names.len() > MAX_FILES {
                return Err(Error::file(
                    &self.folder,
                    format!("it has over {MAX_FILES} files, so it is not one model"),
                ));
            }
        }
        Ok(names)
    }

    /// Downloads every part of a GGUF file, and returns the first. `None` for a folder.
    pub fn fetch_gguf(&self) -> Result<Option<PathBuf>, Error> {
        let Some(name) = &self.gguf else { return Ok(None) };
        for part in gguf_parts(name) {
            self.require(&part)?;
        }
        Ok(Some(self.folder.join(name)))
    }

    /// With the size of all the file's parts. `None` for a folder.
    pub fn gguf_header(&self) -> Result<Option<(Header, u64)>, Error> {
        let Some(name) = &self.gguf else { return Ok(None) };
        let header = self.part(name)?.header;
        let mut bytes = 0;
        for part in gguf_parts(name) {
            bytes += self.size(&part)?.ok_or_else(|| Error::file(&self.folder.join(&part), "this part is missing"))?;
        }
        Ok(Some((header, bytes)))
    }

    /// Zero for a layout that aloft does not know, which an engine may yet read.
    pub fn weights_bytes(&self) -> Result<u64, Error> {
        for (index, whole) in LAYOUTS {
            if let Some(index) = self.optional(index)? {
                let index = Index::read(&index)?;
                return index.shards().into_iter().map(|shard| Ok(self.size(shard)?.unwrap_or(0))).sum();
            } else if let Some(bytes) = self.size(whole)? {
                return Ok(bytes);
            }
        }
        Ok(0)
    }

    /// The model's architecture, if aloft's own engine has it, however its weights are quantized.
    pub fn unquantized_architecture(&self) -> Option<Architecture> {
        match &self.gguf {
            Some(name) => self.header(name).ok()?.unquantized_architecture(),
            None => {
                let mut config: Value = read_json(&self.require(CONFIG).ok()?).ok()?;
                config.as_object_mut()?.shift_remove("quantization_config");
                Architecture::from_config(config).ok()
            }
        }
    }

    fn size(&self, name: &str) -> Result<Option<u64>, Error> {
        match &self.snapshot {
            Some(snapshot) => snapshot.size(name),
            None => Ok(std::fs::metadata(self.folder.join(name)).ok().map(|file| file.len())),
        }
    }

    fn header(&self, name: &str) -> Result<Gguf, Error> {
        Gguf::new(gguf_parts(name).iter().map(|part| self.part(part)).collect::<Result<_, _>>()?)
    }

    /// Of a file that is not here yet, only the header is fetched.
    fn part(&self, name: &str) -> Result<Part, Error> {
        let path = self.folder.join(name);
        let (path, header, size) = match self.snapshot.as_ref().filter(|_| !path.exists()) {
            Some(snapshot) => snapshot.peek(name).map(|(start, size)| (name.into(), Header::read(start), size))?,
            None => tensors::open(&path).map(|(file, size)| (path, Header::read(file), size))?,
        };
        Ok(Part { header: header.map_err(|problem| Error::file(&path, problem))?, path, size })
    }

    pub fn require(&self, name: &str) -> Result<PathBuf, Error> {
        self.snapshot.as_ref().map_or(Ok(self.folder.join(name)), |snapshot| snapshot.require(name))
    }

    pub fn optional(&self, name: &str) -> Result<Option<PathBuf>, Error> {
        self.snapshot.iter().try_for_each(|snapshot| snapshot.try_fetch(name))?;
        Ok(Some(self.folder.join(name)).filter(|path| path.exists()))
    }
}

/// A split GGUF file is named by its first part, as `NAME-00001-of-00003.gguf`.
fn gguf_parts(name: &str) -> Vec<String> {
    let split = name.strip_suffix(".gguf").and_then(|stem| stem.rsplit_once("-00001-of-"));
    match split.and_then(|(stem, count)| Some((stem, count.parse::<u8>().ok()?))) {
        Some((stem, count @ 1..)) => (1..=count).map(|part| format!("{stem}-{part:05}-of-{count:05}.gguf")).collect(),
        _ => vec![name.to_owned()],
    }
}
