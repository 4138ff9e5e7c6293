//! A forward pass for decoders and one for encoders, over two backends: our kernels, and plain candle operations as their reference.

mod backend;
mod decoder;
mod encoder;
mod experts;
mod parts;
mod plain;
mod tuned;

use std::sync::Arc;

use aloft_checkpoint::{Allotment, Body, Checkpoint, Encodings};
use aloft_kernels::{Cpu, Tier};
use aloft_types::model::Model;
use aloft_types::{Kernels, Named, Precision};
use candle_core::Device;

use backend::Backend;
use decoder::Decoder;
use encoder::Encoder;
use parts::Loader;
use plain::{Plain, Unbatched};
use tuned::Tuned;

/// Goes into `system_fingerprint`. Raise it with any change that alters a bit of any answer.
pub const ARITHMETIC_VERSION: u32 = 2;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("this CPU cannot run the `{}` kernels; it can run {available}", wanted.name())]
    MissingInstructions { wanted: Kernels, available: String },
    #[error("the `reference` kernels run only at `precision = \"f32\"`")]
    ReferenceNeedsF32,
    #[error("cannot start the compute threads: {0}")]
    Threads(#[from] std::io::Error),
    #[error(transparent)]
    Load(#[from] candle_core::Error),
}

/// What does the arithmetic for all the models of one worker.
pub struct Compute(Option<Arc<Cpu>>);

impl Compute {
    pub fn new(wanted: Kernels, threads: usize) -> Result<Self, Error> {
        if wanted == Kernels::Reference {
            return Ok(Self(None));
        }
        let tiers = Tier::available();
        let Some(&tier) = tiers.iter().find(|tier| wanted == Kernels::Auto || wanted == tier.kernels()) else {
            let names: Vec<_> = tiers.iter().map(|tier| tier.kernels().name()).collect();
            return Err(Error::MissingInstructions { wanted, available: names.join(", ") });
        };
        Ok(Self(Some(Arc::new(Cpu::new(tier, threads)?))))
    }

    /// Never [`Kernels::Auto`].
    pub fn kernels(&self) -> Kernels {
        self.0.as_ref().map_or(Kernels::Reference, |cpu| cpu.tier().kernels())
    }

    pub fn supports(&self, precision: Precision) -> Result<(), Error> {
        if self.0.is_none() && precision != Precision::F32 { Err(Error::ReferenceNeedsF32) } else { Ok(()) }
    }

    pub fn load(
        &self,
        checkpoint: &Checkpoint,
        precision: Precision,
        memory: &Allotment,
    ) -> Result<Box<dyn Model>, Error> {
        self.supports(precision)?;
        let Some(cpu) = &self.0 else { return Ok(Box::new(Unbatched(load_plain(checkpoint, Device::Cpu, memory)?))) };
        let backend = Tuned::new(Arc::clone(cpu), &checkpoint.architecture, memory)?;
        assemble(
            Loader { backend, checkpoint, encodings: Encodings::new(&checkpoint.architecture, precision) },
            memory.context,
        )
    }
}

/// The model in f32 on plain candle operations, which run on any device.
pub fn load_plain(checkpoint: &Checkpoint, device: Device, memory: &Allotment) -> Result<Box<dyn Model>, Error> {
    let backend = Plain::new(device, &checkpoint.architecture, memory.kv_pages)?;
    assemble(
        Loader { backend, checkpoint, encodings: Encodings::new(&checkpoint.architecture, Precision::F32) },
        memory.context,
    )
}

fn assemble<B: Backend + 'static>(loader: Loader<'_, B>, context: usize) -> Result<Box<dyn Model>, Error> {
    Ok(match &loader.checkpoint.architecture.body {
        Body::Decoder(decoder) => Box::new(Decoder::load(loader, decoder, context)?),
        Body::Encoder(encoder) => Box::new(Encoder::load(loader, encoder)?),
    })
}
