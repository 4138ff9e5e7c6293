//! How the pieces that decoders and encoders share are loaded.

use aloft_checkpoint::{self as described, Checkpoint, Encodings, Linear, NameAndShape, Paging};
use aloft_types::Precision;
use aloft_types::arithmetic::Clamp;
use candle_core::{Result, Tensor};

use crate::backend::{Backend, Loader, Norm};
use crate::stored::read_all;

pub struct Mlp<B: Backend> {
    up: B::Matrix,
    clamp: Option<Clamp>,
    pub down: B::Matrix,
}

impl<B: Backend> Mlp<B> {
    /// What `down` is to multiply.
    pub fn widen(&self, backend: &B, input: &Tensor) -> Result<Tensor> {
        let wide = backend.matmul(input, &self.up)?;
        self.clamp.map_or(Ok(wide.clone()), |clamp| backend.clamped_gate(&wide, clamp))
    }

    pub fn run(&self, backend: &B, input: &Tensor) -> Result<Tensor> {
        backend.matmul(&self.widen(backend, input)?, &self.down)
    }
}

impl<'a, B: Backend> Loader<'a, B> {
    pub fn new(backend: B, checkpoint: &'a Checkpoint, precision: Precision, context: usize) -> Self {
        let architecture = &checkpoint.architecture;
        Self {
            backend,
            checkpoint,
            encodings: Encodings::new(architecture, precision),
            paging: Paging::of(architecture),
            context,
        }
    }

    pub fn matrix(&mut self, linear: &Linear) -> Result<B::Matrix> {
        self.backend.load(linear, self.encodings.of(linear), &self.checkpoint.tensors)
    }

    pub fn mlp(&mut self, mlp: &described::Mlp) -> Result<Mlp<B>> {
        Ok(Mlp { up: self.matrix(&mlp.up)?, clamp: mlp.clamp, down: self.matrix(&mlp.down)? })
    }

    /// Empty where the model has no such tensor.
    pub fn values(&self, tensor: Option<&NameAndShape>) -> Result<Vec<f32>> {
        read_all(&self.checkpoint.tensors, tensor.cloned())
    }

    pub fn norm(&self, norm: &described::Norm) -> Result<Norm<B>> {
        let (mut weights, mut biases) = (self.values(norm.weight().as_ref())?, self.values(norm.bias().as_ref())?);
        weights.resize(norm.width, 1.0 - norm.offset);
        biases.resize(norm.width, 0.0);
        Ok(Norm {
            weight: self
                .backend
                .vector(weights.into_iter().map(|weight| (weight + norm.offset) * norm.scale).collect())?,
            bias: norm.is_centred.then(|| self.backend.vector(biases)).transpose()?,
            epsilon: norm.epsilon,
        })
    }

    pub fn optional_norm(&self, norm: Option<&described::Norm>) -> Result<Option<Norm<B>>> {
        norm.map(|norm| self.norm(norm)).transpose()
    }

    pub fn norm_pair(&self, [first, second]: [&described::Norm; 2]) -> Result<[Norm<B>; 2]> {
        Ok([self.norm(first)?, self.norm(second)?])
    }
}
