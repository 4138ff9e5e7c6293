//! A mixture of experts that is routed on the GPU: the launches of `experts.cu`, and grouped products.

use aloft_types::arithmetic::Activation;
use candle_core::{DType, Result, Tensor, bail};

use super::launch::{Geometry, words};
use super::product::{Groups, Kernel};
use super::rows::each_number;
use super::{Gpu, Matrix, WARP, threads_for};

/// `group_choices` keeps two words of shared memory for each.
const MAX_EXPERTS: usize = 4_096;
const ROUTE_WARPS: usize = 4;

/// Each matrix and each bias has a part for each expert.
pub struct Mixture {
    pub up: Matrix,
    pub down: Matrix,
    /// Of `up` and of `down`, as `[expert, row]`.
    pub biases: [Option<Tensor>; 2],
    /// The first half of `up`'s rows is activated, and multiplies the second.
    pub activation: Activation,
    /// How many experts each token goes through.
    pub active: usize,
    /// The chosen experts' weights are scaled to add up to 1.
    pub renormalize: bool,
}

impl Mixture {
    /// Whether the kernels take this many experts, whose two matrices have these numbers of inputs.
    pub fn has_kernels(experts: usize, inputs: [usize; 2]) -> bool {
        experts <= MAX_EXPERTS && inputs.iter().all(|inputs| inputs.is_multiple_of(2))
    }
}

impl Gpu {
    /// Adds to each row of `sum`, in place, what its chosen experts make of its `input`. `scores` are the router's.
    pub fn add_experts(&self, sum: &Tensor, input: &Tensor, scores: &Tensor, mixture: &Mixture) -> Result<()> {
        let &Mixture { ref up, ref down, active, .. } = mixture;
        let (tokens, count) = (input.dim(0)?, up.count);
        self.expect(sum, DType::F32, &[tokens, down.rows])?;
        self.expect(scores, DType::F32, &[tokens, count])?;
        let is_sound = down.count == count && count <= MAX_EXPERTS && (1..=count).contains(&active);
        let Some(kernels) = self.grouped_kernels(mixture, tokens).filter(|_| is_sound) else {
            bail!("no kernel takes this mixture of experts");
        };

        let (experts, weights) = (self.empty(tokens, active, DType::U32)?, self.empty(tokens, active, DType::F32)?);
        let geometry = Geometry::new([tokens.div_ceil(ROUTE_WARPS), 1, 1], ROUTE_WARPS * WARP);
        let words = words![tokens, count, active, mixture.renormalize];
        self.launch("route", geometry, &experts, &[Some(&weights), Some(scores)], &words)?;
        let groups = self.group(&experts, count, kernels[0].tile_tokens)?;

        let multiply = |which: usize, input: &Tensor, matrix: &Matrix| {
            let product = self.multiply_groups(kernels[which], input, matrix, &groups)?;
            if let Some(bias) = &mixture.biases[which] {
                self.expect(bias, DType::F32, &[count, matrix.rows])?;
                self.launch_add_bias(&product, bias, Some(&experts))?;
            }
            Ok::<_, candle_core::Error>(product)
        };
        let widened = self.activate(&multiply(0, input, up)?, mixture.activation, true)?;
        let outputs = multiply(1, &widened, down)?;
        let tensors = [Some(&outputs), Some(&weights)];
        self.launch("mix_experts", each_number(tokens, down.rows), sum, &tensors, &words![down.rows, active])
    }

    /// For `up` and for `down`, with tiles of one size.
    fn grouped_kernels(&self, Mixture { up, down, active, .. }: &Mixture, tokens: usize) -> Option<[Kernel; 2]> {
        // Routing is uneven, so the tiles are for twice the average. An expert gets a token at most once.
        let per_expert = (2 * tokens * active).div_ceil(up.count).min(tokens);
        let streamed = || Some([self.streamed_kernel(up, per_expert)?, self.streamed_kernel(down, per_expert)?]);
        let tiled = || Some([self.tiled_kernel(up, per_expert)?, self.tiled_kernel(down, per_expert)?]);
        streamed().filter(|[kernel, _]| per_expert <= kernel.tile_tokens).or_else(tiled).or_else(streamed)
    }

    fn group(&self, experts: &Tensor, count: usize, tile_tokens: usize) -> Result<Groups> {
        let choices = experts.elem_count();
        // Each expert that is chosen leaves at most one tile unfilled.
        let tile_count = choices.min(count + choices / tile_tokens);
        let (tiles, order) = (self.empty(tile_count, 3, DType::U32)?, self.empty(choices, 1, DType::U32)?);
        let geometry = Geometry::new([1, 1, 1], threads_for(choices.max(4 * count))).sharing(2 * count);
        let words = words![choices, count, tile_tokens, tile_count];
        self.launch("group_choices", geometry, &tiles, &[Some(&order), Some(experts)], &words)?;
        Ok(Groups { tiles, order })
    }
}
