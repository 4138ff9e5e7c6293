//! How the pieces that decoders and encoders share are loaded.

use aloft_checkpoint::{self as described, Checkpoint, Encodings, Linear};
use aloft_types::Precision;
use candle_core::Result;

use crate::backend::{Backend, Loader, Norm};
use crate::stored::read_all;

pub struct Mlp<B: Backend> {
    pub up: B::Matrix,
    pub down: B::Matrix,
}

impl<'a, B: Backend> Loader<'a, B> {
    pub fn new(backend: B, checkpoint: &'a Checkpoint, precision: Precision) -> Self {
        Self { backend, checkpoint, encodings: Encodings::new(&checkpoint.architecture, precision) }
    }

    pub fn matrix(&mut self, linear: &Linear) -> Result<B::Matrix> {
        self.backend.load(linear, self.encodings.of(linear), &self.checkpoint.tensors)
    }

    pub fn mlp(&mut self, mlp: &described::Mlp) -> Result<Mlp<B>> {
        Ok(Mlp { up: self.matrix(&mlp.up)?, down: self.matrix(&mlp.down)? })
    }

    pub fn norm(&self, norm: &described::Norm) -> Result<Norm<B>> {
        let read = |tensor| read_all(&self.checkpoint.tensors, [tensor]);
        Ok(Norm {
            weight: self
                .backend
                .vector(read(norm.weight())?.into_iter().map(|weight| weight + norm.offset).collect())?,
            bias: norm.bias().map(|bias| self.backend.vector(read(bias)?)).transpose()?,
            epsilon: norm.epsilon,
        })
    }

    pub fn norm_pair(&self, pair: Option<&[described::Norm; 2]>) -> Result<Option<[Norm<B>; 2]>> {
        pair.map(|[first, second]| Ok([self.norm(first)?, self.norm(second)?])).transpose()
    }
}
