use aloft_checkpoint::{Linear, StoredTensor, Tensors};
use aloft_types::TokenId;
use aloft_types::model::Chunk;
use candle_core::{Device, Error, Result, Tensor};

/// The operations that a decoder is made of. A backend owns its KV cache.
///
/// Activations are f32 tensors with a row for each token of the step.
pub trait Backend: Send {
    type Matrix: Send;
    /// What every layer's attention needs to know about one step.
    type Step;

    fn device(&self) -> &Device;

    fn load(&mut self, linear: &Linear, tensors: &Tensors) -> Result<Self::Matrix>;

    /// `rotations` holds each token's cosines and then its sines.
    fn prepare(&self, chunks: &[Chunk<'_>], rotations: Vec<f32>) -> Result<Self::Step>;

    fn embed(&self, tokens: &[TokenId], table: &Self::Matrix) -> Result<Tensor>;

    fn rms_norm(&self, input: &Tensor, weight: &Tensor, epsilon: f32) -> Result<Tensor>;

    /// Includes the matrix's bias and its gate, where it has them.
    fn matmul(&self, input: &Tensor, matrix: &Self::Matrix) -> Result<Tensor>;

    /// `sum + matmul(input)`. It may reuse the memory of `sum`.
    fn add_matmul(&self, sum: Tensor, input: &Tensor, matrix: &Self::Matrix) -> Result<Tensor>;

    /// Rotates queries and keys, stores keys and values, and attends.
    fn attend(&mut self, qkv: &Tensor, layer: usize, step: &Self::Step) -> Result<Tensor>;
}

pub type NameAndShape = (String, Vec<usize>);

pub fn find(tensors: &Tensors, parts: impl Iterator<Item = NameAndShape>) -> Result<Vec<StoredTensor<'_>>> {
    parts.map(|(name, shape)| tensors.get(&name, &shape).map_err(Error::wrap)).collect()
}

/// The values of `parts`, end to end.
pub fn read_all(tensors: &Tensors, parts: impl Iterator<Item = NameAndShape>) -> Result<Vec<f32>> {
    let parts: Result<Vec<_>> = find(tensors, parts)?.iter().map(|part| part.to_vec().map_err(Error::wrap)).collect();
    Ok(parts?.concat())
}
