//! The launch of `sample.cu`. Orders go up, and tokens and logprobs come back.

use aloft_types::Sampling;
use aloft_types::draw::{Adjustment, Draw, Drawn, Pick, Wanted};
use aloft_types::protocol::Score;
use candle_core::{DType, Result, Tensor};

use super::launch::{Geometry, words};
use super::{Gpu, WARP, threads_for};

const NONE: u32 = u32::MAX;
const ORDER_WORDS: usize = 12;
/// Rows of logits that exist at once. They and their scratch take 8 bytes a token, beyond the model's own budget.
const ROWS: usize = 256;

impl Gpu {
    /// `logits` gives a count of rows from a first. This waits for the device, once.
    pub fn sample(
        &self,
        draws: &[Draw],
        vocabulary: usize,
        logits: &dyn Fn(usize, usize) -> Result<Tensor>,
    ) -> Result<Vec<Option<Drawn>>> {
        let alternatives = |draw: &Draw| draw.alternatives.map(|count| count.min(vocabulary));
        let (mut orders, mut lists) = (Vec::new(), Vec::new());
        for draw in draws {
            let (start, alternatives) =
                (draws.len() * ORDER_WORDS + lists.len(), alternatives(draw).unwrap_or(usize::MAX));
            let order: [u32; ORDER_WORDS] = match &draw.token {
                &Wanted::Given(token) => {
                    words![0.0, 0.0, 0.0, 0.0, 0.0, NONE, token.min(NONE - 1), alternatives, NONE, 0u32, NONE, NONE]
                }
                Wanted::Picked(pick) => order(pick, alternatives, vocabulary, start, &mut lists),
            };
            orders.extend(order);
        }
        let orders = Tensor::new([orders, lists].concat(), &self.device)?;

        let result_words = 2 + 2 * draws.iter().filter_map(alternatives).max().unwrap_or(0);
        let (results, threads) =
            (Tensor::zeros((draws.len(), result_words), DType::U32, &self.device)?, threads_for(vocabulary));
        for first in (0..draws.len()).step_by(ROWS) {
            let rows = ROWS.min(draws.len() - first);
            let (logits, scratch) = (logits(first, rows)?, self.empty(rows, vocabulary, DType::F32)?);
            self.expect(&logits, DType::F32, &[rows, vocabulary])?;
            let (geometry, tensors) =
                (Geometry::new([rows, 1, 1], threads).sharing(WARP + threads), [&logits, &scratch, &orders]);
            self.launch("sample", geometry, &results, &tensors.map(Some), &words![first, vocabulary, result_words])?;
        }

        let read = |(result, draw): (&[u32], &Draw)| {
            let top = result[2..].as_chunks().0.iter().map(|&[token, logprob]| (token, f32::from_bits(logprob)));
            let score = alternatives(draw)
                .map(|count| Score { logprob: f32::from_bits(result[1]), top: top.take(count).collect() });
            (result[0] != NONE).then_some(Drawn { token: result[0], score })
        };
        Ok(results.flatten_all()?.to_vec1()?.chunks(result_words).zip(draws).map(read).collect())
    }
}

/// Adds the pick's adjustments and its grammar's bits to `lists`, whose end is at `start` in the upload.
fn order(
    pick: &Pick,
    alternatives: usize,
    vocabulary: usize,
    start: usize,
    lists: &mut Vec<u32>,
) -> [u32; ORDER_WORDS] {
    let (before, mut adjustments) = (lists.len(), 0usize);
    for &Adjustment { token, bias, is_repeated, penalty } in &pick.adjustments {
        if (token as usize) < vocabulary {
            lists.extend(words![token, is_repeated, bias, penalty]);
            adjustments += 1;
        }
    }
    let (allowed, end_token) = pick.allowed.as_ref().map_or((usize::MAX, NONE), |allowed| {
        let place = start + lists.len() - before;
        lists.extend(allowed.bits.iter().chain(std::iter::repeat(&0)).take(vocabulary.div_ceil(32)));
        (place, allowed.end_token)
    });
    let Sampling { temperature, top_p, top_k, min_p, repetition_penalty, .. } = *pick.settings;
    let (uniform, top_k) = (pick.uniform as f32, top_k.unwrap_or(usize::MAX));
    words![
        temperature,
        top_p,
        min_p,
        uniform,
        repetition_penalty,
        top_k,
        NONE,
        alternatives,
        start,
        adjustments,
        allowed,
        end_token
    ]
}
