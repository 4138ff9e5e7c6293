//! A model that is ready to be loaded.

use std::path::PathBuf;

use aloft_types::Source;

use crate::place::Place;
use crate::{Architecture, Arrivals, Error, Hub, Tensors};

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
        let (checkpoint, arrivals) = Self::open_with(source, Arrivals::default(), hub)?;
        arrivals.finish().map(|_| checkpoint)
    }

    pub(crate) fn open_with(source: &Source, mut arrivals: Arrivals, hub: &Hub) -> Result<(Self, Arrivals), Error> {
        let place = Place::of(source, hub)?;
        let opened = place.load(&mut arrivals).and_then(|(architecture, tensors)| {
            architecture.check_against(&tensors)?;
            Ok(Self { folder: place.folder(), architecture, tensors })
        });
        match opened {
            Ok(checkpoint) => Ok((checkpoint, arrivals)),
            // A damaged download would be the real cause, and is discarded only when it ends.
            Err(error) => arrivals.finish().and(Err(error)),
        }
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
