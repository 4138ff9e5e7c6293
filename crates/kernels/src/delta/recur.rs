//! The recurrence itself, and the norm and gate that follow it.
//!
//! A *strip* is 16 columns of one head's matrix. It depends on no other strip, and is small enough to stay in the nearest
//! cache for a whole chunk.

use aloft_types::arithmetic::Activation;
use bytemuck::zeroed_vec;

use super::layer::{Head, Layer};
use crate::elementwise::padded;
use crate::matmul::activate;
use crate::simd::{Kernel, LANES, Lanes, Simd};

/// Partial sums, so that no multiply-add waits for the one before.
const SUMS: usize = 4;

pub struct Recur<'a> {
    pub layer: &'a Layer<'a>,
    /// Counting through all the value heads.
    pub strip: usize,
    pub convolved: &'a [Lanes],
    pub factors: &'a [[f32; 2]],
    /// For each row.
    pub output: &'a mut [Lanes],
}

impl Kernel for Recur<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { layer, strip, convolved, factors, output } = self;
        let heads = &layer.rule.heads;
        let strips = heads.value_dim.div_ceil(LANES);
        let (value_head, key_head) = (strip / strips, heads.key_head_of(strip / strips));
        let [queries, keys, values] =
            [key_head, heads.keys + key_head, 2 * heads.keys + value_head].map(|index| layer.head(index));
        let of = |head: Head, row: usize| {
            &convolved[head.first_vector * layer.rows + row * head.vectors()..][..head.vectors()]
        };
        // The rows that pad it stay zero, as the keys' padding is.
        let mut matrix: Vec<[Lanes; LANES]> = zeroed_vec(keys.vectors());
        let start = (heads.taps - 1) * heads.channel_vectors() + strip * heads.key_dim;

        let sequences = layer.plan.sequences();
        for (index, sequence) in sequences.iter().enumerate() {
            matrix.as_flattened_mut()[heads.key_dim..].fill([0.0; LANES]);
            // SAFETY: these vectors of a state are this strip's own, and one task has the strip.
            unsafe { layer.states.read(&sequence.before, start, &mut matrix.as_flattened_mut()[..heads.key_dim]) };
            if let Some(next) = sequences.get(index + 1) {
                layer.states.prefetch(&next.before, start, heads.key_dim);
            }
            for (rows, after) in &sequence.parts {
                for row in rows.clone() {
                    let token = [of(queries, row), of(keys, row)];
                    let (value, factors) = (&of(values, row)[strip % strips], factors[value_head * layer.rows + row]);
                    output[row] = step(simd, &mut matrix, token, value, factors);
                }
                // SAFETY: as above.
                unsafe { layer.states.write(after, start, &matrix.as_flattened()[..heads.key_dim]) };
            }
        }
    }
}

/// Takes one token into a strip, and returns what its query then reads there.
#[inline(always)]
fn step<S: Simd>(
    simd: S,
    matrix: &mut [[Lanes; LANES]],
    [query, key]: [&[Lanes]; 2],
    value: &Lanes,
    [strength, decay]: [f32; 2],
) -> Lanes {
    let mut sums = [simd.splat(0.0); SUMS];
    for (rows, key) in matrix.iter().zip(key) {
        for at in 0..LANES {
            sums[at % SUMS] = simd.mul_add(simd.load(&rows[at]), simd.splat(key[at]), sums[at % SUMS]);
        }
    }
    let error = simd.mul_add(total(simd, sums), simd.splat(-decay), simd.load(value));
    let (delta, decay) = (simd.mul(error, simd.splat(strength)), simd.splat(decay));

    let mut sums = [simd.splat(0.0); SUMS / 2];
    for ((rows, key), query) in matrix.iter_mut().zip(key).zip(query) {
        for at in 0..LANES {
            let row = simd.mul_add(delta, simd.splat(key[at]), simd.mul(simd.load(&rows[at]), decay));
            rows[at] = simd.to_lanes(row);
            sums[at % 2] = simd.mul_add(row, simd.splat(query[at]), sums[at % 2]);
        }
    }
    simd.to_lanes(total(simd, sums))
}

#[inline(always)]
fn total<S: Simd, const COUNT: usize>(simd: S, sums: [S::Floats; COUNT]) -> S::Floats {
    let mut total = sums[0];
    for at in 1..COUNT {
        total = simd.add(total, sums[at]);
    }
    total
}

/// Norms each head of one row, and gates it.
pub struct Finish<'a> {
    pub layer: &'a Layer<'a>,
    pub row: usize,
    pub read: &'a [Lanes],
    pub output: &'a mut [f32],
}

impl Kernel for Finish<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { layer, row, read, output } = self;
        let (rule, dim) = (layer.rule, layer.rule.heads.value_dim);
        let gates = layer.row(row)[rule.heads.channels()..].chunks_exact(dim);
        for (head, (output, gates)) in output.chunks_exact_mut(dim).zip(gates).enumerate() {
            let vector = |index: usize| &read[(head * dim.div_ceil(LANES) + index) * layer.rows + row];
            let mut squares = simd.splat(0.0);
            for index in 0..dim.div_ceil(LANES) {
                squares = simd.mul_add(simd.load(vector(index)), simd.load(vector(index)), squares);
            }
            let scale = simd.splat((simd.sum(squares) / dim as f32 + rule.norm_epsilon).sqrt().recip());
            for (index, output) in output.chunks_mut(LANES).enumerate() {
                let weight = simd.load(&padded(&rule.norm_weight[index * LANES..]));
                let gate = activate(simd, Activation::Silu, simd.load(&padded(&gates[index * LANES..])));
                let normed = simd.mul(simd.mul(simd.load(vector(index)), scale), weight);
                output.copy_from_slice(&simd.to_lanes(simd.mul(normed, gate))[..output.len()]);
            }
        }
    }
}
