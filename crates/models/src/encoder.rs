//! The forward pass of BERT-family encoders. Texts lie end to end in a step, with no padding.

use aloft_checkpoint::{self as described, Architecture, Pooling};
use aloft_types::arithmetic::Reach;
use aloft_types::model::{Chunk, Model, ModelError, Pass, SECOND_SEGMENT, Work};
use candle_core::{Device, Result, Tensor};

use crate::backend::{Attention, Backend, Loader, Norm, is_lost};
use crate::parts::Mlp;

pub struct Encoder<B: Backend> {
    architecture: Architecture,
    words: B::Matrix,
    positions: B::Matrix,
    first_position: usize,
    segments: B::Matrix,
    has_segments: bool,
    input_norm: Norm<B>,
    layers: Vec<Layer<B>>,
    output: Output<B>,
    /// The layer that an interrupted step had come to, and its input.
    suspended: Option<(usize, Tensor)>,
    /// Last, so that a GPU's memory is given back after the weights have been dropped.
    backend: B,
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
            suspended: None,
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
        let (first, mut hidden) = match self.suspended.take() {
            Some(suspended) => suspended,
            None => (0, self.embed(chunks)?),
        };
        let step = self.backend.prepare(chunks)?;
        let scale = self.architecture.attention_scale;
        let how = Attention { layer: 0, reach: Reach::Everywhere, scale, rope: None, head_norms: None };
        let backend = &mut self.backend;
        for (index, layer) in self.layers.iter().enumerate().skip(first) {
            if interrupt() {
                self.suspended = Some((index, hidden));
                return backend.device().synchronize().map(|()| Pass::Suspended);
            }
            let attended = backend.attend(&backend.matmul(&hidden, &layer.qkv)?, &how, &step)?;
            hidden = backend
                .norm(&backend.add_matmul(hidden, &attended, &layer.attention_output)?, &layer.attention_norm)?;
            let widened = backend.matmul(&hidden, &layer.mlp.up)?;
            hidden = backend.norm(&backend.add_matmul(hidden, &widened, &layer.mlp.down)?, &layer.mlp_norm)?;
        }
        for vector in self.reduce(&hidden, chunks)?.iter() {
            emit(vector);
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
        self.backend.norm(&((words + segments)? + positions)?, &self.input_norm)
    }

    /// A vector for each text.
    fn reduce(&self, hidden: &Tensor, chunks: &[Chunk<'_>]) -> Result<Vec<Vec<f32>>> {
        let lengths = chunks.iter().map(|chunk| chunk.tokens.len());
        let firsts = lengths.clone().scan(0, |end, length| Some(std::mem::replace(end, *end + length)));
        match &self.output {
            Output::Score(Mlp { up, down }) => {
                let firsts = Tensor::from_iter(firsts.map(|row| row as u32), self.backend.device())?;
                let pooled = self.backend.matmul(&hidden.index_select(&firsts, 0)?, up)?.tanh()?;
                self.backend.matmul(&pooled, down)?.to_vec2()
            }
            &Output::Embedding { pooling, normalize } => {
                let hidden = hidden.to_device(&Device::Cpu)?;
                let of = |(first, length)| Ok(pool(hidden.narrow(0, first, length)?.to_vec2()?, pooling, normalize));
                firsts.zip(lengths).map(of).collect()
            }
        }
    }
}

fn pool(mut rows: Vec<Vec<f32>>, pooling: Pooling, normalize: bool) -> Vec<f32> {
    let count = rows.len() as f32;
    let mut pooled = rows.remove(if pooling == Pooling::Last { rows.len() - 1 } else { 0 });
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
        self.suspended = None;
        self.resume(chunks, emit, interrupt)
    }

    fn resume(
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

    fn is_lost(&self) -> bool {
        is_lost(self.backend.device())
    }

    fn work(&self) -> Work {
        self.architecture.work()
    }

    fn is_encoder(&self) -> bool {
        true
    }
}
