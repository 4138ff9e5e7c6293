use candle_core::{CpuStorage, CustomOp2, Layout, Result, Shape, Tensor};

use crate::simd::{Kernel, LANES, Simd};
use crate::{Cpu, rows_of};

/// Enough rows to be worth handing to another thread.
const ROWS_PER_TASK: usize = 16;

impl Cpu {
    /// Scales each row of `input` to unit root mean square, then by `weight`.
    pub fn rms_norm(&self, input: &Tensor, weight: &Tensor, epsilon: f32) -> Result<Tensor> {
        input.apply_op2_no_bwd(weight, &RmsNorm { cpu: self, epsilon })
    }
}

struct RmsNorm<'a> {
    cpu: &'a Cpu,
    epsilon: f32,
}

impl CustomOp2 for RmsNorm<'_> {
    fn name(&self) -> &'static str {
        "aloft-rms-norm"
    }

    fn cpu_fwd(
        &self,
        input: &CpuStorage,
        layout: &Layout,
        weight: &CpuStorage,
        weight_layout: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let width = weight_layout.shape().dims1()?;
        let (input, weight) = (rows_of(input, layout, width)?, rows_of(weight, weight_layout, width)?);
        let mut output = vec![0.0; input.len()];
        let task_len = ROWS_PER_TASK * width;
        self.cpu.pool.for_each_chunk(&mut output, task_len, |task, output| {
            let input = &input[task * task_len..];
            self.cpu.tier.run(Normalize { input, weight, epsilon: self.epsilon, output });
        });
        Ok((CpuStorage::F32(output), layout.shape().clone()))
    }
}

struct Normalize<'a> {
    input: &'a [f32],
    weight: &'a [f32],
    epsilon: f32,
    output: &'a mut [f32],
}

impl Kernel for Normalize<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let width = self.weight.len();
        for (input, output) in self.input.chunks_exact(width).zip(self.output.chunks_exact_mut(width)) {
            let (vectors, tail) = input.as_chunks::<LANES>();
            let mut squares = simd.splat(0.0);
            for vector in vectors {
                squares = simd.mul_add(simd.load(vector), simd.load(vector), squares);
            }
            let sum = simd.sum(squares) + tail.iter().map(|value| value * value).sum::<f32>();
            let scale = (sum / width as f32 + self.epsilon).sqrt().recip();
            for at in 0..width {
                output[at] = input[at] * scale * self.weight[at];
            }
        }
    }
}
