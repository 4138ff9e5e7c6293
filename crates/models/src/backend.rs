use aloft_checkpoint::{Linear, NameAndShape, StoredTensor, Tensors};
use aloft_types::arithmetic::{Attending, Encoding};
use aloft_types::model::Chunk;
use candle_core::{Device, Error, Result, Tensor};

/// The operations that a model is made of. A backend owns its KV cache.
///
/// Activations are f32 tensors with a row for each token of the step.
pub trait Backend: Send {
    type Matrix: Send;
    type Vector: Send;
    /// What every layer's attention needs to know about one step.
    type Step;

    fn device(&self) -> &Device;

    fn load(&mut self, linear: &Linear, encoding: Encoding, tensors: &Tensors) -> Result<Self::Matrix>;

    fn vector(&self, values: Vec<f32>) -> Result<Self::Vector>;

    fn resize_cache(&mut self, kv_pages: usize) -> Result<()>;

    fn prepare(&self, chunks: &[Chunk<'_>]) -> Result<Self::Step>;

    fn embed(&self, rows: &[u32], table: &Self::Matrix) -> Result<Tensor>;

    /// By root mean square, or with a `bias` a layer norm.
    fn norm(&self, input: &Tensor, weight: &Self::Vector, bias: Option<&Self::Vector>, epsilon: f32) -> Result<Tensor>;

    /// Includes the matrix's bias and its activation, where it has them.
    fn matmul(&self, input: &Tensor, matrix: &Self::Matrix) -> Result<Tensor>;

    /// `sum + matmul(input)`. It may reuse the memory of `sum`.
    fn add_matmul(&self, sum: Tensor, input: &Tensor, matrix: &Self::Matrix) -> Result<Tensor>;

    /// Rotates queries and keys, stores keys and values, and attends.
    fn attend(&mut self, qkv: &Tensor, how: Attending<'_>, step: &Self::Step) -> Result<Tensor>;
}

pub fn find(tensors: &Tensors, parts: impl IntoIterator<Item = NameAndShape>) -> Result<Vec<StoredTensor<'_>>> {
    parts.into_iter().map(|(name, shape)| tensors.get(&name, &shape).map_err(Error::wrap)).collect()
}

/// The values of `parts`, end to end.
pub fn read_all(tensors: &Tensors, parts: impl IntoIterator<Item = NameAndShape>) -> Result<Vec<f32>> {
    let parts: Result<Vec<_>> =
        find(tensors, parts)?.iter().map(|part| part.values(0..part.rows()).map_err(Error::wrap)).collect();
    Ok(parts?.concat())
}
