//! The forward pass of BERT-family encoders. Texts lie end to end in a step, with no padding.

use aloft_checkpoint::{self as described, Architecture, Pooling};
use aloft_types::arithmetic::{Attending, Reach};
use aloft_types::model::{Chunk, Model, ModelError, Pass, SECOND_SEGMENT, Work};
use candle_core::{Result, Tensor};

use crate::backend::Backend;
use crate::parts::{Loader, Mlp, Norm};

pub struct Encoder<B: Backend> {
    backend: B,
    architecture: Architecture,
    words: B::Matrix,
    positions: B::Matrix,
    first_position: usize,
    segments: B::Matrix,
    has_segments: bool,
    input_norm: Norm<B>,
    layers: Vec<Layer<B>>,
    output: Output<B>,
}

struct Layer<B: Backend> {
    qkv: B::Matrix,
    attention_output: B::Matrix,
    attention_norm: Norm<B>,
    mlp: Mlp<B>,
    mlp_norm: Norm<B>,
}

enum Output<B: Backend> {
    Embedding { pooling: Pooling, normalize: bool },
    Score(Mlp<B>),
}

impl<B: Backend> Encoder<B> {
    pub fn load(mut loader: Loader<'_, B>, encoder: &described::Encoder) -> Result<Self> {
        let architecture = &loader.checkpoint.architecture;
        let layer = |layer: &described::EncoderLayer| {
            Ok(Layer {
                qkv: loader.matrix(&layer.qkv)?,
                attention_output: loader.matrix(&layer.attention_output)?,
                attention_norm: loader.norm(&layer.attention_norm)?,
                mlp: loader.mlp(&layer.mlp)?,
                mlp_norm: loader.norm(&layer.mlp_norm)?,
            })
        };
        Ok(Self {
            layers: encoder.layers.iter().map(layer).collect::<Result<_>>()?,
            words: loader.matrix(&architecture.embedding)?,
            positions: loader.matrix(&encoder.positions)?,
            first_position: encoder.first_position,
            segments: loader.matrix(&encoder.segments)?,
            has_segments: encoder.segments.rows() > 1,
            input_norm: loader.norm(&encoder.input_norm)?,
            output: match &encoder.output {
                &described::Output::Embedding { pooling, normalize } => Output::Embedding { pooling, normalize },
                described::Output::Score(mlp) => Output::Score(loader.mlp(mlp)?),
            },
            architecture: architecture.clone(),
            backend: loader.backend,
        })
    }

    fn pass(
        &mut self,
        chunks: &[Chunk<'_>],
        emit: &mut dyn FnMut(&[f32]),
        interrupt: &mut dyn FnMut() -> bool,
    ) -> Result<Pass> {
        let (mut hidden, step) = (self.embed(chunks)?, self.backend.prepare(chunks)?);
        let how =
            Attending { layer: 0, reach: Reach::Everywhere, scale: self.architecture.attention_scale, rotations: &[] };
        let backend = &mut self.backend;
        for layer in &self.layers {
            if interrupt() {
                return Ok(Pass::Interrupted);
            }
            let attended = backend.attend(&backend.matmul(&hidden, &layer.qkv)?, how, &step)?;
            hidden = layer
                .attention_norm
                .apply(backend, &backend.add_matmul(hidden, &attended, &layer.attention_output)?)?;
            let widened = backend.matmul(&hidden, &layer.mlp.up)?;
            hidden = layer.mlp_norm.apply(backend, &backend.add_matmul(hidden, &widened, &layer.mlp.down)?)?;
        }
        let mut first = 0;
        for chunk in chunks {
            emit(&self.reduce(&hidden.narrow(0, first, chunk.tokens.len())?)?);
            first += chunk.tokens.len();
        }
        Ok(Pass::Complete)
    }

    fn embed(&self, chunks: &[Chunk<'_>]) -> Result<Tensor> {
        let tokens = || chunks.iter().flat_map(|chunk| chunk.tokens);
        let look_up = |table, rows: &mut dyn Iterator<Item = u32>| self.backend.embed(&rows.collect::<Vec<_>>(), table);
        let words = look_up(&self.words, &mut tokens().map(|token| token & !SECOND_SEGMENT))?;
        let segments = look_up(
            &self.segments,
            &mut tokens().map(|token| u32::from(self.has_segments && token & SECOND_SEGMENT != 0)),
        )?;
        let positions = look_up(
            &self.positions,
            &mut chunks.iter().flat_map(Chunk::positions).map(|at| (self.first_position + at) as u32),
        )?;
        self.input_norm.apply(&self.backend, &((words + segments)? + positions)?)
    }

    /// From the rows of one text.
    fn reduce(&self, rows: &Tensor) -> Result<Vec<f32>> {
        match &self.output {
            Output::Score(Mlp { up, down }) => {
                let pooled = self.backend.matmul(&rows.narrow(0, 0, 1)?, up)?.tanh()?;
                self.backend.matmul(&pooled, down)?.flatten_all()?.to_vec1()
            }
            &Output::Embedding { pooling, normalize } => Ok(pool(rows.to_vec2()?, pooling, normalize)),
        }
    }
}

fn pool(mut rows: Vec<Vec<f32>>, pooling: Pooling, normalize: bool) -> Vec<f32> {
    let (count, mut pooled) =
        (rows.len() as f32, rows.remove(if pooling == Pooling::Last { rows.len() - 1 } else { 0 }));
    for row in &rows {
        match pooling {
            Pooling::First | Pooling::Last => break,
            Pooling::Mean => pooled.iter_mut().zip(row).for_each(|(sum, value)| *sum += value),
            Pooling::Max => pooled.iter_mut().zip(row).for_each(|(most, value)| *most = most.max(*value)),
        }
    }
    let length = || pooled.iter().map(|value| value * value).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
    let divisor = if normalize {
        length()
    } else if pooling == Pooling::Mean {
        count
    } else {
        1.0
    };
    pooled.into_iter().map(|value| value / divisor).collect()
}

impl<B: Backend> Model for Encoder<B> {
    fn forward(
        &mut self,
        chunks: &[Chunk<'_>],
        emit: &mut dyn FnMut(&[f32]),
        interrupt: &mut dyn FnMut() -> bool,
    ) -> std::result::Result<Pass, ModelError> {
        Ok(self.pass(chunks, emit, interrupt)?)
    }

    fn resize_cache(&mut self, kv_pages: usize) -> std::result::Result<(), ModelError> {
        Ok(self.backend.resize_cache(kv_pages)?)
    }

    fn work(&self) -> Work {
        self.architecture.work()
    }

    fn is_encoder(&self) -> bool {
        true
    }
}
