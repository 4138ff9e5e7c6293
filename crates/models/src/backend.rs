use aloft_checkpoint::{self as described, Checkpoint, Encodings, KvPlace, Linear, Paging, Tensors};
use aloft_kernels::Heads;
use aloft_types::TokenId;
use aloft_types::arithmetic::{Clamp, DeltaRule, Encoding, Reach, Scoring};
use aloft_types::model::{Chunk, KvLayout, Task};
use candle_core::{DType, Device, Result, Tensor};

use crate::lora::{Adapters, Format};
use crate::reference;

/// The operations that a model is made of. A backend owns its KV cache.
///
/// Activations have a row for each token of the step. They are f32, though what only a product reads may be narrower.
/// Most operations that have a body here are ones that a GPU does in fewer passes.
pub trait Backend: Send + Sized {
    type Matrix: Send;
    type Vector: Send;
    type Experts: Send;
    type AdapterFormat: Format;
    /// What every layer needs to know about one step.
    type Step;

    fn device(&self) -> &Device;

    fn adapters(&self) -> &Adapters<Self::AdapterFormat>;

    fn load(&mut self, linear: &Linear, encoding: Encoding, tensors: &Tensors) -> Result<Self::Matrix>;

    fn load_experts(loader: &mut Loader<'_, Self>, experts: &described::Experts) -> Result<Self::Experts>;

    fn vector(&self, values: Vec<f32>) -> Result<Self::Vector>;

    fn kv_layout(&self) -> KvLayout;

    fn resize_cache(&mut self, kv_pages: usize) -> Result<()>;

    fn prepare(&self, chunks: &[Chunk<'_>]) -> Result<Self::Step>;

    fn embed(&self, rows: &[u32], table: &Self::Matrix) -> Result<Tensor>;

    fn norm(&self, input: &Tensor, norm: &Norm<Self>) -> Result<Tensor>;

    /// Includes the rows' adapters, and the matrix's bias and its activation, where there are any.
    fn matmul(&self, input: &Tensor, matrix: &Self::Matrix) -> Result<Tensor>;

    /// Norms and rotates queries and keys, stores keys and values, and attends.
    fn attend(&mut self, qkv: &Tensor, how: &Attention<Self>, step: &Self::Step) -> Result<Tensor>;

    /// Linear attention, from each row's queries, keys, values and gates, and from its rates.
    fn delta_rule(&mut self, inputs: [&Tensor; 2], rule: &DeltaRule, step: &Self::Step) -> Result<Tensor>;

    /// `sum`, plus what each row's experts make of its `input`. The router reads `routed`. It may reuse the memory of `sum`.
    fn add_experts(&self, sum: Tensor, routed: &Tensor, input: &Tensor, experts: &Self::Experts) -> Result<Tensor>;

    /// `sum + matmul(input)`. It may reuse the memory of `sum`.
    fn add_matmul(&self, sum: Tensor, input: &Tensor, matrix: &Self::Matrix) -> Result<Tensor> {
        sum + self.matmul(input, matrix)?
    }

    /// Likewise, with the product's `own` norm if it has one.
    fn add_normed(
        &self,
        sum: Tensor,
        (input, matrix): (&Tensor, &Self::Matrix),
        own: Option<&Norm<Self>>,
    ) -> Result<Tensor> {
        match own {
            Some(own) => sum + self.norm(&self.matmul(input, matrix)?, own)?.to_dtype(DType::F32)?,
            None => self.add_matmul(sum, input, matrix),
        }
    }

    /// Likewise. It returns the sum, and the `next` norm of that, which has no bias.
    fn add_and_norm(
        &self,
        sum: Tensor,
        product: (&Tensor, &Self::Matrix),
        own: Option<&Norm<Self>>,
        next: &Norm<Self>,
    ) -> Result<[Tensor; 2]> {
        let sum = self.add_normed(sum, product, own)?;
        self.norm(&sum, next).map(|normed| [sum, normed])
    }

    fn soft_cap(&self, input: &Tensor, cap: f32) -> Result<Tensor> {
        reference::soft_cap(input, cap)
    }

    /// `values` times the sigmoid of `gates`, which may have one number for a whole row.
    fn gate(&self, values: &Tensor, gates: &Tensor) -> Result<Tensor> {
        values.to_dtype(DType::F32)?.broadcast_mul(&candle_nn::ops::sigmoid(gates)?)
    }

    /// The first half of each row gates the second.
    fn clamped_gate(&self, input: &Tensor, clamp: Clamp) -> Result<Tensor> {
        reference::clamped_gate(input, clamp)
    }

    /// On the host's threads, if it has any of its own.
    fn for_each(&self, tasks: usize, run: Task<'_>) {
        (0..tasks).for_each(run);
    }

    /// `tokens` are the step's own.
    fn embed_step(&self, tokens: &[TokenId], _: &Self::Step, table: &Self::Matrix, scale: f32) -> Result<Tensor> {
        self.embed(tokens, table)? * f64::from(scale)
    }

    fn run(&mut self, layers: Layers<'_, Self>, step: &Self::Step, interrupt: Interrupt<'_>) -> Result<Option<Tensor>> {
        layers(self, step, interrupt)
    }
}

/// A decoder from its tokens to its last norm. `None` if it was interrupted.
pub type Layers<'a, B> = &'a dyn Fn(&mut B, &<B as Backend>::Step, Interrupt<'_>) -> Result<Option<Tensor>>;

pub type Interrupt<'a> = &'a mut dyn FnMut() -> bool;

/// A matrix's name and its rows, for adapters.
pub fn label(linear: &Linear) -> (String, usize) {
    (linear.name().into(), linear.rows())
}

/// How one layer attends.
pub struct Attention<B: Backend> {
    pub place: KvPlace,
    /// Otherwise an earlier layer has stored this step's keys and values there, and its own are not read.
    pub stores: bool,
    pub heads: Heads,
    pub reach: Reach,
    pub scoring: Scoring,
    pub has_gpu_kernel: bool,
    /// Which of the model's ropes.
    pub rope: Option<usize>,
    /// For each head of the queries, and of the keys.
    pub head_norms: Option<[Norm<B>; 2]>,
}

/// A backend while a checkpoint's weights are loaded onto it.
pub struct Loader<'a, B> {
    pub backend: B,
    pub checkpoint: &'a Checkpoint,
    pub encodings: Encodings,
    pub paging: Paging,
    /// The longest sequence.
    pub context: usize,
}

/// By root mean square, or with a `bias` a layer norm.
pub struct Norm<B: Backend> {
    pub weight: B::Vector,
    pub bias: Option<B::Vector>,
    pub epsilon: f32,
}

/// The first try may only bring out an error that is already over.
pub fn is_lost(device: &Device) -> bool {
    (0..2).all(|_| device.synchronize().is_err())
}
