//! Operations in plain candle, on any device. They are written to be plainly right, and every kernel is held to them.

use std::ops::Range;

use aloft_types::arithmetic::{Activation, Clamp, Reach, Scoring};
use candle_core::{D, Result, Tensor};

/// Adds the bias, and then activates. With `gated`, the first half of a row is activated, and multiplies the second.
pub fn finish(product: Tensor, bias: Option<&Tensor>, activation: Option<Activation>, gated: bool) -> Result<Tensor> {
    let output = bias.map_or(Ok(product.clone()), |bias| product.broadcast_add(bias))?;
    let activate = |values: &Tensor| match activation {
        Some(Activation::Silu) => values.silu(),
        Some(Activation::Gelu) => values.gelu_erf(),
        Some(Activation::GeluTanh) => values.gelu(),
        None => Ok(values.clone()),
    };
    match &output.chunk(if gated { 2 } else { 1 }, D::Minus1)?[..] {
        [gate, gated] => activate(gate)? * gated,
        _ => activate(&output),
    }
}

pub fn soft_cap(input: &Tensor, cap: f32) -> Result<Tensor> {
    (input / f64::from(cap))?.tanh()? * f64::from(cap)
}

pub fn clamped_gate(input: &Tensor, Clamp { alpha, limit }: Clamp) -> Result<Tensor> {
    let halves = input.chunk(2, D::Minus1)?;
    let (gate, up) = (halves[0].minimum(limit)?, halves[1].clamp(-limit, limit)?);
    ((gate * f64::from(alpha))?.silu()? / f64::from(alpha))? * (up + 1.0)?
}

/// By root mean square, or with a `bias` a layer norm.
pub fn norm(input: &Tensor, weight: &Tensor, bias: Option<&Tensor>, epsilon: f32) -> Result<Tensor> {
    match bias {
        Some(bias) => candle_nn::ops::layer_norm(input, weight, bias, epsilon),
        None => candle_nn::ops::rms_norm(input, weight, epsilon),
    }
}

/// `heads` is `[row, head, dimension]`. `rotations` has each row's cosines and then its sines, or nothing.
pub fn rotate(heads: Tensor, rotations: &[f32]) -> Result<Tensor> {
    let half = rotations.len() / heads.dim(0)? / 2;
    if half == 0 {
        return Ok(heads);
    }
    let rotations = Tensor::from_slice(rotations, ((), 2 * half), heads.device())?;
    let cos = rotations.narrow(1, 0, half)?.contiguous()?;
    let sin = rotations.narrow(1, half, half)?.contiguous()?;
    let turned =
        candle_nn::rotary_emb::rope_thd(&heads.narrow(2, 0, 2 * half)?.contiguous()?.unsqueeze(0)?, &cos, &sin)?;
    heads.slice_scatter(&turned.squeeze(0)?, 2, 0)?.contiguous()
}

/// For one sequence. The queries are those at `positions`, and the keys and values are all of them so far.
/// Each is `[position, head, dimension]`.
pub fn attend(
    [queries, keys, values]: [&Tensor; 3],
    positions: Range<usize>,
    reach: Reach,
    scoring: &Scoring,
) -> Result<Tensor> {
    let device = queries.device();
    let heads = queries.dim(1)?;
    let length = keys.dim(0)?;
    let group = heads / keys.dim(1)?;
    let kv_head_of_query = Tensor::from_iter((0..heads).map(|head| (head / group) as u32), device)?;
    let by_head = |tensor: &Tensor| tensor.transpose(0, 1)?.contiguous();
    let spread = |tensor: &Tensor| by_head(&tensor.index_select(&kv_head_of_query, 1)?);
    let mask_row = |own: usize| {
        (0..length).map(move |other| if reach.of(own, length).contains(&other) { 0.0 } else { f32::NEG_INFINITY })
    };
    let mask = Tensor::from_iter(positions.clone().flat_map(mask_row), device)?.reshape(((), length))?;
    let scales = Tensor::from_iter(positions.clone().map(|own| scoring.scale_at(own)), device)?.unsqueeze(1)?;

    let mut scores = by_head(queries)?.matmul(&spread(keys)?.t()?)?.broadcast_mul(&scales)?;
    if let Some(cap) = scoring.cap {
        scores = soft_cap(&scores, cap)?;
    }
    if !scoring.offset_biases.is_empty() {
        let of_head =
            |head| positions.clone().flat_map(move |own| (0..length).map(move |key| scoring.bias(head, own, key)));
        scores = (&scores + Tensor::from_iter((0..heads).flat_map(of_head), device)?.reshape(scores.shape())?)?;
    }
    scores = scores.broadcast_add(&mask)?;
    if !scoring.sinks.is_empty() {
        let sinks = Tensor::from_slice(&scoring.sinks, (heads, 1, 1), device)?.repeat((1, positions.len(), 1))?;
        scores = Tensor::cat(&[scores, sinks], 2)?.contiguous()?;
    }
    let weights = candle_nn::ops::softmax_last_dim(&scores)?.narrow(2, 0, length)?.contiguous()?;
    weights.matmul(&spread(values)?)?.transpose(0, 1)?.flatten_from(1)
}
