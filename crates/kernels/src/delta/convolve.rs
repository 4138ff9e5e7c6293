//! The causal convolution of one head, its activation, and for a query or a key its scaling.

use aloft_types::arithmetic::{Activation, DeltaRule};
use bytemuck::zeroed_vec;

use super::layer::Layer;
use crate::elementwise::padded;
use crate::matmul::activate;
use crate::simd::{Kernel, LANES, Lanes, Simd};

pub struct Convolve<'a> {
    pub layer: &'a Layer<'a>,
    /// See [`Layer::head`].
    pub index: usize,
    /// As `[row, vector]`.
    pub output: &'a mut [Lanes],
}

impl Kernel for Convolve<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { layer, index, output } = self;
        let (heads, head) = (&layer.rule.heads, layer.head(index));
        let (vectors, channels) = (head.vectors(), head.first_channel..head.first_channel + head.dim);
        // Each is `[tap, vector]`. The state has all of the inputs but the newest.
        let (mut taps, mut inputs) = (Vec::new(), zeroed_vec::<Lanes>(heads.taps * vectors));
        for tap in layer.rule.convolution.chunks_exact(heads.channels()) {
            taps.extend(tap[channels.clone()].chunks(LANES).map(padded));
        }
        let (start, kept) = (head.first_vector * (heads.taps - 1), (heads.taps - 1) * vectors);

        for sequence in layer.plan.sequences() {
            // SAFETY: these vectors of a state are this head's own, and one task has the head.
            unsafe { layer.states.read(&sequence.before, start, &mut inputs[..kept]) };
            for (rows, after) in &sequence.parts {
                for row in rows.clone() {
                    let output = &mut output[row * vectors..][..vectors];
                    for (vector, given) in layer.row(row)[channels.clone()].chunks(LANES).enumerate() {
                        inputs[kept + vector] = padded(given);
                        let mut sum = simd.splat(0.0);
                        for at in (vector..inputs.len()).step_by(vectors) {
                            sum = simd.mul_add(simd.load(&inputs[at]), simd.load(&taps[at]), sum);
                        }
                        output[vector] = simd.to_lanes(activate(simd, Activation::Silu, sum));
                    }
                    inputs.copy_within(vectors.., 0);
                    if index < 2 * heads.keys {
                        let length = if index < heads.keys { (head.dim as f32).sqrt().recip() } else { 1.0 };
                        scale_to(simd, output, length);
                    }
                }
                // SAFETY: as above.
                unsafe { layer.states.write(after, start, &inputs[..kept]) };
            }
        }
    }
}

#[inline(always)]
fn scale_to<S: Simd>(simd: S, head: &mut [Lanes], length: f32) {
    let mut squares = simd.splat(0.0);
    for vector in &*head {
        squares = simd.mul_add(simd.load(vector), simd.load(vector), squares);
    }
    let scale = simd.splat(length / (simd.sum(squares) + DeltaRule::LENGTH_EPSILON).sqrt());
    for vector in head {
        *vector = simd.to_lanes(simd.mul(simd.load(vector), scale));
    }
}
