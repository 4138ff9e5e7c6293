//! From each text's rows to its embedding or its score.

use aloft_checkpoint::{self as described, Pooling};
use candle_core::{DType, Error, Result, Tensor};

use crate::backend::{Backend, Loader, Norm};

pub struct Readout<B: Backend> {
    pooling: Pooling,
    stages: Vec<Stage<B>>,
}

/// See [`described::Stage`].
enum Stage<B: Backend> {
    Linear(B::Matrix),
    Tanh,
    Norm(Norm<B>),
    Normalize,
    Truncate(usize),
    Dot(Vec<f32>),
}

impl<B: Backend> Readout<B> {
    pub fn load(loader: &mut Loader<'_, B>, readout: &described::Readout) -> Result<Self> {
        let stages = readout.stages.iter().map(|stage| Stage::load(loader, stage)).collect::<Result<_>>()?;
        Ok(Self { pooling: readout.pooling, stages })
    }

    /// A vector for each text.
    pub fn run(&self, backend: &B, hidden: &Tensor, lengths: impl Iterator<Item = usize>) -> Result<Vec<Vec<f32>>> {
        let (mut vectors, mut first) = (Vec::new(), 0);
        for length in lengths {
            let (start, count) = match self.pooling {
                Pooling::First => (first, 1),
                Pooling::Last => (first + length - 1, 1),
                Pooling::Mean | Pooling::Max | Pooling::Sum => (first, length),
            };
            let rows = hidden.narrow(0, start, count)?.to_dtype(DType::F32)?.to_vec2()?;
            vectors.push(pool(rows, self.pooling));
            first += length;
        }
        self.stages.iter().try_fold(vectors, |vectors, stage| stage.run(backend, vectors))
    }
}

impl<B: Backend> Stage<B> {
    fn load(loader: &mut Loader<'_, B>, stage: &described::Stage) -> Result<Self> {
        Ok(match stage {
            described::Stage::Linear(linear) => Self::Linear(loader.matrix(linear)?),
            described::Stage::Tanh => Self::Tanh,
            described::Stage::Norm(norm) => Self::Norm(loader.norm(norm)?),
            described::Stage::Normalize => Self::Normalize,
            described::Stage::Truncate(kept) => Self::Truncate(*kept),
            described::Stage::Logit { head: (name, shape), token, less } => {
                let head = loader.checkpoint.tensors.get(name, shape).map_err(Error::wrap)?;
                let row = |token: usize| head.values(token..token + 1).map_err(Error::wrap);
                let other = less.map_or(Ok(vec![0.0; shape[1]]), row)?;
                Self::Dot(row(*token)?.into_iter().zip(other).map(|(own, other)| own - other).collect())
            }
        })
    }

    fn run(&self, backend: &B, mut vectors: Vec<Vec<f32>>) -> Result<Vec<Vec<f32>>> {
        let on_device = |vectors: Vec<Vec<f32>>| Tensor::new(vectors, backend.device());
        let on_host = |rows: Tensor| rows.to_dtype(DType::F32)?.to_vec2();
        match self {
            Self::Linear(matrix) => return on_host(backend.matmul(&on_device(vectors)?, matrix)?),
            Self::Norm(norm) => return on_host(backend.norm(&on_device(vectors)?, norm)?),
            Self::Tanh => vectors.iter_mut().flatten().for_each(|value| *value = value.tanh()),
            Self::Normalize => {
                vectors.iter_mut().for_each(|vector| divide(dot(vector, vector).sqrt().max(f32::MIN_POSITIVE), vector))
            }
            Self::Truncate(kept) => vectors.iter_mut().for_each(|vector| vector.truncate(*kept)),
            Self::Dot(weights) => vectors.iter_mut().for_each(|vector| *vector = vec![dot(vector, weights)]),
        }
        Ok(vectors)
    }
}

fn pool(rows: Vec<Vec<f32>>, pooling: Pooling) -> Vec<f32> {
    let count = rows.len() as f32;
    let combine = |mut pooled: Vec<f32>, row: Vec<f32>| {
        for (pooled, value) in pooled.iter_mut().zip(row) {
            *pooled = if pooling == Pooling::Max { pooled.max(value) } else { *pooled + value };
        }
        pooled
    };
    let mut pooled = rows.into_iter().reduce(combine).unwrap_or_default();
    if pooling == Pooling::Mean {
        divide(count, &mut pooled);
    }
    pooled
}

fn dot(one: &[f32], other: &[f32]) -> f32 {
    one.iter().zip(other).map(|(one, other)| one * other).sum()
}

fn divide(divisor: f32, vector: &mut [f32]) {
    vector.iter_mut().for_each(|value| *value /= divisor);
}
