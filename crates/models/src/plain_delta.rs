//! Linear attention in plain candle operations, on any device. It is written to be plainly right, and is slow.

use aloft_kernels::StatePlan;
use aloft_types::arithmetic::{DeltaHeads, DeltaRule};
use aloft_types::model::PageId;
use candle_core::{D, DType, Result, Tensor};

use crate::reference;

/// The states are kept in `cache`, whose tensors each have an equal part of every page, along their first dimension.
pub fn delta_rule([qkvz, rates]: [&Tensor; 2], cache: &[Tensor], rule: &DeltaRule, plan: &StatePlan) -> Result<Tensor> {
    let DeltaHeads { values, key_dim, value_dim, taps, .. } = rule.heads;
    let (channels, rates) = (rule.heads.channels(), rates.to_vec2::<f32>()?);
    let lengths = [(taps - 1) * channels, values * key_dim * value_dim];
    let states = States { cache, start: rule.slot * (lengths[0] + lengths[1]), length: lengths[0] + lengths[1] };
    let mut outputs = Vec::new();
    for sequence in plan.sequences() {
        let state = states.read(&sequence.before)?;
        let mut history = state.narrow(0, 0, lengths[0])?.reshape((taps - 1, channels))?;
        let mut matrices = state.narrow(0, lengths[0], lengths[1])?.reshape((values, key_dim, value_dim))?;
        for (rows, after) in &sequence.parts {
            if !rows.is_empty() {
                let inputs =
                    Tensor::cat(&[history, qkvz.narrow(0, rows.start, rows.len())?.narrow(1, 0, channels)?], 0)?;
                history = inputs.narrow(0, rows.len(), taps - 1)?;
                outputs.extend(recur(&mut matrices, &convolve(&inputs, rule)?, &rates[rows.clone()], rule)?);
            }
            states.write(after, &Tensor::cat(&[history.flatten_all()?, matrices.flatten_all()?], 0)?)?;
        }
    }
    let weight = Tensor::new(&rule.norm_weight[..], qkvz.device())?;
    let normed = reference::norm(&Tensor::stack(&outputs, 0)?, &weight, None, rule.norm_epsilon)?;
    normed.flatten_from(1)? * qkvz.narrow(1, channels, values * value_dim)?.silu()?
}

/// The queries, the keys and the values, each as `[row, value head, dimension]`. `inputs` begin with earlier positions.
fn convolve(inputs: &Tensor, rule: &DeltaRule) -> Result<[Tensor; 3]> {
    let DeltaHeads { keys, values, key_dim, value_dim, taps, .. } = rule.heads;
    let (rows, device) = (inputs.dim(0)? + 1 - taps, inputs.device());
    let weights = Tensor::from_slice(&rule.convolution, (taps, ()), device)?;
    let products = (0..taps).map(|tap| inputs.narrow(0, tap, rows)?.broadcast_mul(&weights.get(tap)?));
    let all = Tensor::stack(&products.collect::<Result<Vec<_>>>()?, 0)?.sum(0)?.silu()?;
    let key_heads = Tensor::from_iter((0..values).map(|head| rule.heads.key_head_of(head) as u32), device)?;
    let unit = |which: usize| {
        let heads = all.narrow(1, which * keys * key_dim, keys * key_dim)?.reshape((rows, keys, key_dim))?;
        let lengths = (heads.sqr()?.sum_keepdim(D::Minus1)? + f64::from(DeltaRule::LENGTH_EPSILON))?.sqrt()?;
        heads.broadcast_div(&lengths)?.contiguous()?.index_select(&key_heads, 1)
    };
    let own_values = all.narrow(1, 2 * keys * key_dim, values * value_dim)?.reshape((rows, values, value_dim))?;
    Ok([(unit(0)? / (key_dim as f64).sqrt())?, unit(1)?, own_values])
}

/// For each row, what its queries read, as `[value head, dimension]`.
fn recur(matrices: &mut Tensor, tokens: &[Tensor; 3], rates: &[Vec<f32>], rule: &DeltaRule) -> Result<Vec<Tensor>> {
    let heads = rule.heads.values;
    let of_row = |rates| (0..heads).flat_map(move |head| rule.strength_and_decay(rates, head));
    let factors = Tensor::from_iter(rates.iter().map(Vec::as_slice).flat_map(of_row), matrices.device())?;
    let (factors, mut outputs) = (factors.reshape(((), heads, 2, 1))?, Vec::new());
    for row in 0..rates.len() {
        let [query, key, value] = tokens.each_ref().map(|all| all.get(row)?.unsqueeze(1));
        let [strength, decay] = [0, 1].map(|which| factors.get(row)?.narrow(1, which, 1));
        let (key, decayed) = (key?, matrices.broadcast_mul(&decay?)?);
        let delta = (value? - key.matmul(&decayed)?)?.broadcast_mul(&strength?)?;
        *matrices = (decayed + key.t()?.broadcast_mul(&delta)?)?;
        outputs.push(query?.matmul(matrices)?.squeeze(1)?);
    }
    Ok(outputs)
}

/// One layer's numbers in each state. A cache of 16-bit numbers keeps each as two: the nearest, and what that misses.
struct States<'a> {
    cache: &'a [Tensor],
    start: usize,
    length: usize,
}

impl States<'_> {
    fn read(&self, pages: &[PageId]) -> Result<Tensor> {
        if pages.is_empty() {
            return Tensor::zeros(self.length, DType::F32, self.cache[0].device());
        }
        let (_, numbers, offset) = self.gather(pages)?;
        numbers.narrow(0, offset, self.length * self.terms())?.to_dtype(DType::F32)?.reshape(((), self.length))?.sum(0)
    }

    fn write(&self, pages: &[PageId], state: &Tensor) -> Result<()> {
        if pages.is_empty() {
            return Ok(());
        }
        let (ids, numbers, offset) = self.gather(pages)?;
        let mut rest = state.clone();
        for term in 0..self.terms() {
            let nearest = rest.to_dtype(numbers.dtype())?;
            numbers.slice_set(&nearest, 0, offset + term * self.length)?;
            rest = (rest - nearest.to_dtype(DType::F32)?)?;
        }
        let numbers = numbers.reshape((ids.dim(0)?, self.cache.len(), ()))?;
        let places = ids.unsqueeze(1)?.repeat((1, numbers.dim(2)?))?.contiguous()?;
        for (index, tensor) in self.cache.iter().enumerate() {
            tensor.flatten_from(1)?.scatter_set(&places, &numbers.narrow(1, index, 1)?.squeeze(1)?.contiguous()?, 0)?;
        }
        Ok(())
    }

    /// The pages that have some of the layer's numbers, a copy of all that they hold, and where the layer starts in that.
    fn gather(&self, pages: &[PageId]) -> Result<(Tensor, Tensor, usize)> {
        let page = self.cache.len() * self.cache[0].elem_count() / self.cache[0].dim(0)?;
        let (start, end) = (self.start * self.terms(), (self.start + self.length) * self.terms());
        let ids = Tensor::new(&pages[start / page..end.div_ceil(page)], self.cache[0].device())?;
        let parts = self.cache.iter().map(|tensor| tensor.flatten_from(1)?.index_select(&ids, 0));
        let numbers = Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 1)?.flatten_all()?;
        Ok((ids, numbers, start % page))
    }

    fn terms(&self) -> usize {
        size_of::<f32>() / self.cache[0].dtype().size_in_bytes()
    }
}
