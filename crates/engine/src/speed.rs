//! Times a model as it loads, for the gateway's first estimates.

use std::time::{Duration, Instant};

use aloft_types::BatchLimits;
use aloft_types::model::{Model, ModelError, PAGE_TOKENS, Speed};

use crate::{Forced, run_forced};

const FIRST_PROMPT_TOKENS: usize = 32;
/// A short prompt waits for the weights or for launches, and not for arithmetic, so it makes a GPU's prefill look many
/// times slower than it is. The prompt grows until it takes both this long, and twice as long as one token.
const LONG_ENOUGH: Duration = Duration::from_millis(10);

/// For a model that has not yet been given to an engine. One step must hold `longest_prompt`.
/// `on_layer` is called as the passes make progress.
pub fn measure_speed(
    model: &mut dyn Model,
    kv_pages: usize,
    longest_prompt: usize,
    on_layer: &dyn Fn(),
) -> Result<Speed, ModelError> {
    let longest_prompt = longest_prompt.min(model.kv_layout().longest_sequence(kv_pages * PAGE_TOKENS));
    let per_output_token = quickest(model, kv_pages, 1, 3, on_layer)?;
    let mut tokens = FIRST_PROMPT_TOKENS.min(longest_prompt);
    loop {
        let time = quickest(model, kv_pages, tokens, 2, on_layer)?;
        if time >= LONG_ENOUGH.max(2 * per_output_token) || tokens == longest_prompt {
            return Ok(Speed { per_output_token, per_input_token: time / tokens as u32 });
        }
        tokens = longest_prompt.min(4 * tokens);
    }
}

/// The first pass of each size also pays for touching the memory, or for loading a GPU's kernels.
fn quickest(
    model: &mut dyn Model,
    kv_pages: usize,
    tokens: usize,
    passes: usize,
    on_layer: &dyn Fn(),
) -> Result<Duration, ModelError> {
    let prompt = [Forced { prompt: &vec![0; tokens], logits_from: tokens - 1, decoded: &[] }];
    let room = (BatchLimits { tokens, sequences: 1 }, kv_pages);
    let mut quickest = Duration::MAX;
    for _ in 0..passes {
        let (started, mut is_sound) = (Instant::now(), true);
        run_forced(model, room, &prompt, &mut |row| is_sound = aloft_sampler::are_finite(row), on_layer)?;
        if !is_sound {
            return Err("its output is not numbers".into());
        }
        quickest = quickest.min(started.elapsed());
    }
    Ok(quickest)
}
