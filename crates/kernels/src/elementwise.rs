//! Operations on each number by itself, for the families whose products do not end in an ordinary activation.

use aloft_types::arithmetic::Clamp;
use candle_core::{CpuStorage, CustomOp1, Layout, Result, Shape, Tensor};

use crate::simd::{Kernel, LANES, Lanes, Simd};
use crate::{Cpu, rows_of};

impl Cpu {
    /// `cap * tanh(input / cap)`.
    pub fn soft_cap(&self, input: &Tensor, cap: f32) -> Result<Tensor> {
        input.apply_op1_no_bwd(&Elementwise { cpu: self, function: Function::SoftCap(cap) })
    }

    pub fn sigmoid(&self, input: &Tensor) -> Result<Tensor> {
        input.apply_op1_no_bwd(&Elementwise { cpu: self, function: Function::Sigmoid })
    }

    /// The first half of each row gates the second.
    pub fn clamped_gate(&self, input: &Tensor, clamp: Clamp) -> Result<Tensor> {
        input.apply_op1_no_bwd(&Elementwise { cpu: self, function: Function::ClampedGate(clamp) })
    }
}

/// `tanh z` is `1 - 2 / (1 + exp 2z)`.
#[inline(always)]
pub fn soft_cap<S: Simd>(simd: S, x: S::Floats, cap: f32) -> S::Floats {
    let growth = simd.exp(simd.mul(x, simd.splat(2.0 / cap)));
    simd.sub(simd.splat(cap), simd.div(simd.splat(2.0 * cap), simd.add(simd.splat(1.0), growth)))
}

#[derive(Clone, Copy)]
enum Function {
    Sigmoid,
    SoftCap(f32),
    ClampedGate(Clamp),
}

struct Elementwise<'a> {
    cpu: &'a Cpu,
    function: Function,
}

impl CustomOp1 for Elementwise<'_> {
    fn name(&self) -> &'static str {
        "aloft-elementwise"
    }

    fn cpu_fwd(&self, input: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let Self { cpu, function } = *self;
        let (rows, inputs) = layout.shape().dims2()?;
        let outputs = if matches!(function, Function::ClampedGate(_)) { inputs / 2 } else { inputs };
        let (input, mut output) = (rows_of(input, layout, inputs)?, cpu.pool.zeroed(rows * outputs));
        cpu.pool.for_each_chunk(&mut output, outputs, |row, output| {
            cpu.isa.run(Row { function, input: &input[row * inputs..][..inputs], output });
        });
        Ok((CpuStorage::F32(output), (rows, outputs).into()))
    }
}

struct Row<'a> {
    function: Function,
    input: &'a [f32],
    output: &'a mut [f32],
}

impl Kernel for Row<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let width = self.output.len();
        for (start, output) in (0..).step_by(LANES).zip(self.output.chunks_mut(LANES)) {
            let first = simd.load(&padded(&self.input[start..width]));
            let result = match self.function {
                Function::Sigmoid => {
                    let one = simd.splat(1.0);
                    simd.div(one, simd.add(one, simd.exp(simd.sub(simd.splat(0.0), first))))
                }
                Function::SoftCap(cap) => soft_cap(simd, first, cap),
                Function::ClampedGate(Clamp { alpha, limit }) => {
                    let up = simd.max(simd.load(&padded(&self.input[width + start..])), simd.splat(-limit));
                    let (gate, up) = (simd.min(simd.splat(limit), first), simd.min(simd.splat(limit), up));
                    let inverse = simd.add(simd.splat(1.0), simd.exp(simd.mul(gate, simd.splat(-alpha))));
                    simd.mul(simd.div(gate, inverse), simd.add(up, simd.splat(1.0)))
                }
            };
            output.copy_from_slice(&simd.to_lanes(result)[..output.len()]);
        }
    }
}

#[inline(always)]
pub fn padded(values: &[f32]) -> Lanes {
    match values.first_chunk() {
        Some(whole) => *whole,
        None => std::array::from_fn(|lane| values.get(lane).copied().unwrap_or(0.0)),
    }
}
