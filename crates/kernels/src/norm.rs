use candle_core::{CpuStorage, CustomOp1, Layout, Result, Shape, Tensor};

use crate::simd::{Kernel, LANES, Simd};
use crate::{Cpu, rows_of, rows_per_task};

impl Cpu {
    /// Scales each row of `input` to unit root mean square, then by `weight`. With a `bias` it is a layer
    /// norm: the row is centred first, and the bias is added last.
    pub fn norm(&self, input: &Tensor, weight: &[f32], bias: Option<&[f32]>, epsilon: f32) -> Result<Tensor> {
        input.apply_op1_no_bwd(&Norm { cpu: self, weight, bias, epsilon })
    }
}

struct Norm<'a> {
    cpu: &'a Cpu,
    weight: &'a [f32],
    bias: Option<&'a [f32]>,
    epsilon: f32,
}

impl CustomOp1 for Norm<'_> {
    fn name(&self) -> &'static str {
        "aloft-norm"
    }

    fn cpu_fwd(&self, input: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let input = rows_of(input, layout, self.weight.len())?;
        let mut output = self.cpu.pool.zeroed(input.len());
        let task_len = rows_per_task(self.weight.len()) * self.weight.len();
        self.cpu.pool.for_each_chunk(&mut output, task_len, |task, output| {
            self.cpu.isa.run(Normalize { norm: self, input: &input[task * task_len..], output });
        });
        Ok((CpuStorage::F32(output), layout.shape().clone()))
    }
}

struct Normalize<'a> {
    norm: &'a Norm<'a>,
    input: &'a [f32],
    output: &'a mut [f32],
}

impl Kernel for Normalize<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Norm { weight, bias, epsilon, .. } = *self.norm;
        let width = weight.len();
        for (input, output) in self.input.chunks_exact(width).zip(self.output.chunks_exact_mut(width)) {
            let mean = if bias.is_some() { moment::<S, 1>(simd, input, 0.0) } else { 0.0 };
            let scale = (moment::<S, 2>(simd, input, mean) + epsilon).sqrt().recip();
            for at in 0..width {
                output[at] = (input[at] - mean) * scale * weight[at];
            }
            for (output, bias) in output.iter_mut().zip(bias.unwrap_or_default()) {
                *output += bias;
            }
        }
    }
}

/// The mean of the first or second powers of the distances from `centre`.
#[inline(always)]
fn moment<S: Simd, const POWER: i32>(simd: S, values: &[f32], centre: f32) -> f32 {
    let (vectors, tail) = values.as_chunks::<LANES>();
    let mut sums = simd.splat(0.0);
    for vector in vectors {
        let distance = simd.sub(simd.load(vector), simd.splat(centre));
        sums = if POWER == 1 { simd.add(sums, distance) } else { simd.mul_add(distance, distance, sums) };
    }
    (simd.sum(sums) + tail.iter().map(|value| (value - centre).powi(POWER)).sum::<f32>()) / values.len() as f32
}
