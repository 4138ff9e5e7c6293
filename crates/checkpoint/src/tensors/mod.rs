//! Reading tensors by the names that transformers gives them, whatever file they are in.
//!
//! Files are read in pieces, not mapped, so that the stored weights never count as resident memory.

mod entry;
mod folder;
mod kind;
mod names;
mod pickle;
mod quantized;
mod reader;
mod safetensors;
mod scheme;
mod views;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use aloft_types::arithmetic::Encoding;

pub(crate) use entry::{Entry, Files, WeightsFile, open, truncated};
pub(crate) use folder::{Index, LAYOUTS, read_file, read_folder, weight_files};
pub(crate) use kind::Kind;
pub(crate) use names::is_skipped;
pub use reader::StoredTensor;
pub(crate) use scheme::{Method, Scheme};
pub(crate) use views::{Fused, Storage};

use crate::error::{Error, needs_engine};
use views::View;

/// Two tensors are compared this many rows at a time.
const COMPARED_ROWS: usize = 256;

pub struct Tensors {
    /// The file that says which tensors there are.
    origin: PathBuf,
    /// There are none where only a header has been read.
    files: Files,
    views: HashMap<String, View>,
}

impl Tensors {
    /// `entries` have the names that some version of transformers gives them.
    pub(crate) fn new(
        origin: &Path,
        files: Files,
        entries: Vec<(String, Entry)>,
        storage: &Storage,
    ) -> Result<Self, Error> {
        let views = views::of(entries, storage).map_err(|problem| Error::file(origin, problem))?;
        Ok(Self { origin: origin.into(), files, views })
    }

    pub fn get(&self, name: &str, shape: &[usize]) -> Result<StoredTensor<'_>, Error> {
        let view = self.view(name, shape)?;
        Ok(StoredTensor::new(&self.files, view))
    }

    /// The smallest that holds a matrix as its file has it.
    pub(crate) fn encoding(&self, parts: impl Iterator<Item = (String, Vec<usize>)>) -> Result<Encoding, Error> {
        let views = parts.map(|(name, shape)| self.view(&name, &shape)).collect::<Result<Vec<_>, _>>()?;
        let encodings = views.iter().map(|view| view.encoding());
        let widest = encodings.max_by_key(|encoding| encoding.block_bytes()).unwrap_or(Encoding::F32);
        // Matrices that are multiplied as one may be stored in different ways. Eight bits hold any that are quantized.
        let holds_all = views.iter().all(|view| view.encoding() == widest || view.has_levels_of(widest));
        Ok(if holds_all || widest.block_bytes() > Encoding::Q8.block_bytes() { widest } else { Encoding::Q8 })
    }

    pub(crate) fn shape(&self, name: &str) -> Option<&[usize]> {
        self.views.get(name).map(|view| &view.shape[..])
    }

    /// In its file.
    pub(crate) fn stored_name(&self, name: &str) -> Option<&str> {
        self.views.get(name).map(|view| &*view.entry().name)
    }

    pub(crate) fn paths(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().map(|file| &*file.path)
    }

    pub(crate) fn are_equal(&self, names: [&str; 2], shape: &[usize]) -> Result<bool, Error> {
        let (one, other) = (self.get(names[0], shape)?, self.get(names[1], shape)?);
        for first in (0..shape[0]).step_by(COMPARED_ROWS) {
            let rows = first..shape[0].min(first + COMPARED_ROWS);
            if one.values(rows.clone())? != other.values(rows)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// A tensor that is not `known` would have changed the model's answers, unless it is one that text never goes through.
    pub(crate) fn refuse_unknown(&self, known: &HashSet<&str>, unread: &[String]) -> Result<(), Error> {
        let is_unknown = |name: &&String| {
            !(known.contains(name.as_str())
                || names::is_skipped(name)
                || unread.iter().any(|start| name.starts_with(start)))
        };
        let mut unknown: Vec<_> = self.views.keys().filter(is_unknown).collect();
        unknown.sort();
        for name in unknown {
            let view = &self.views[name];
            // GPTQ's tools give a bias of zeros to a matrix that has none.
            let is_idle = name.ends_with(".bias")
                && view.shape.len() == 1
                && self.get(name, &view.shape)?.values(0..view.shape[0])?.iter().all(|&value| value == 0.0);
            if !is_idle {
                return Err(self.error(view, needs_engine(&format!("it has the tensor `{:.256}`", view.entry().name))));
            }
        }
        Ok(())
    }

    fn view(&self, name: &str, shape: &[usize]) -> Result<&View, Error> {
        let view =
            self.views.get(name).ok_or_else(|| Error::file(&self.origin, format!("it has no tensor `{name}`")))?;
        let problem = match view.unreadable_kind() {
            Some(kind) => format!("`{name}` is stored as {kind}, which aloft does not read"),
            None if view.shape != shape => {
                format!("`{name}` has shape {:?}, but the model's config calls for {shape:?}", view.shape)
            }
            None => return Ok(view),
        };
        Err(self.error(view, problem))
    }

    fn error(&self, view: &View, problem: String) -> Error {
        Error::file(self.files.get(view.entry().file).map_or(&self.origin, |file| &file.path), problem)
    }
}
