//! Routing and grouped products on the GPU, against one expert at a time.

use aloft_kernels::gpu::{Mixture, Packed};
use aloft_types::arithmetic::{Activation, Encoding};
use candle_core::{DType, Result, Tensor};

use super::{Check, difference, worst};
use crate::experts::choose;
use crate::reference;

const EXPERTS: usize = 35;
const ACTIVE: usize = 3;
const HIDDEN: usize = 72;
const WIDE: usize = 24;

impl Check {
    /// The numbers of tokens lead to each size of tile. The scores favour one expert, so that it needs several tiles.
    pub(super) fn experts(&self) -> Result<f32> {
        let cases = [
            (Encoding::Q8, 1, true),
            (Encoding::Bf16, 60, false),
            (Encoding::Q4, 150, true),
            (Encoding::Bf16, 400, true),
        ];
        worst(cases.map(|(encoding, tokens, renormalize)| self.mixture(encoding, tokens, renormalize)))
    }

    fn mixture(&self, encoding: Encoding, tokens: usize, renormalize: bool) -> Result<f32> {
        let (gpu, device) = (self.gpu(), self.gpu().device());
        let stack = |rows, inputs| {
            let mut packed = Packed::default();
            let each =
                |_| self.random_matrix(encoding, rows, inputs, |source| gpu.pack(&self.ours.cpu, source, &mut packed));
            let plain: Vec<_> = (0..EXPERTS).map(each).collect::<Result<_>>()?;
            Ok::<_, candle_core::Error>((gpu.upload_packed(&packed)?, plain, self.tensor(&[EXPERTS, rows])?))
        };
        let (up, plain_up, up_bias) = stack(2 * WIDE, HIDDEN)?;
        let (down, plain_down, down_bias) = stack(HIDDEN, WIDE)?;
        let sum = self.tensor(&[tokens, HIDDEN])?;
        let input = self.tensor(&[tokens, HIDDEN])?.to_dtype(gpu.half())?;
        let mut scores = self.numbers(tokens * EXPERTS);
        for row in scores.chunks_mut(EXPERTS) {
            row[33] += 3.0;
            row[7] = row[2];
        }

        let mut shares = vec![vec![0f32; tokens]; EXPERTS];
        for (token, row) in scores.chunks(EXPERTS).enumerate() {
            for (expert, weight) in choose(row, ACTIVE, renormalize) {
                shares[expert][token] = weight;
            }
        }
        let (activation, mut expected) = (Activation::Silu, sum.copy()?);
        for (expert, shares) in shares.into_iter().enumerate() {
            let product = input.to_dtype(DType::F32)?.matmul(&plain_up[expert].1.t()?)?;
            let widened = reference::finish(product, Some(&up_bias.get(expert)?), Some(activation), true)?;
            let output = widened.matmul(&plain_down[expert].1.t()?)?.broadcast_add(&down_bias.get(expert)?)?;
            expected = (expected + output.broadcast_mul(&Tensor::from_vec(shares, (tokens, 1), device)?)?)?;
        }

        let biases = [Some(up_bias), Some(down_bias)];
        let mixture = Mixture { up, down, biases, activation, active: ACTIVE, renormalize };
        gpu.add_experts(&sum, &input, &Tensor::from_vec(scores, (tokens, EXPERTS), device)?, &mixture)?;
        difference(&sum, &expected)
    }
}
