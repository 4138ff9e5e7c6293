//! A model that is ready to be loaded.

use std::path::PathBuf;

use aloft_types::Source;

use crate::place::Place;
use crate::{Architecture, Error, Hub, Tensors};

/// A model whose files are all on disk, and whose weights have the shapes that its config says.
pub struct Checkpoint {
    /// The folder that holds its files.
    pub folder: PathBuf,
    pub architecture: Architecture,
    pub tensors: Tensors,
}

impl Checkpoint {
    /// Downloads whatever the hub cache lacks.
    pub fn open(source: &Source, hub: &Hub) -> Result<Self, Error> {
        let place = Place::of(source, hub)?;
        let (architecture, tensors) = place.load()?;
        architecture.check_against(&tensors)?;
        Ok(Self { folder: place.folder(), architecture, tensors })
    }

    /// A source that a managed engine can open. Engines download a hub's folders themselves, but not its GGUF files.
    pub fn locate_for_engine(source: &Source, hub: &Hub) -> Result<Source, Error> {
        Ok(Place::of(source, hub)?.fetch_gguf()?.map_or_else(|| source.clone(), Source::Gguf))
    }

    /// For a managed engine's model. `None` unless aloft's own engine has the architecture too.
    pub fn describe_unquantized(source: &Source, hub: &Hub) -> Option<Architecture> {
        Place::of(source, hub).ok()?.unquantized_architecture()
    }

    /// Reads a model's config, or a GGUF file's header. It downloads no weights.
    pub fn describe(source: &Source, hub: &Hub) -> Result<Architecture, Error> {
        Place::of(source, hub)?.architecture()
    }
}
