//! Times a model as it loads, for the gateway's first estimates.

use std::time::{Duration, Instant};

use aloft_types::model::{Chunk, Model, ModelError, PAGE_TOKENS, PageId, Speed};

const FIRST_PROMPT_TOKENS: usize = 32;
/// A short prompt waits for the weights or for launches, and not for arithmetic, so it makes a GPU's prefill look many
/// times slower than it is. The prompt grows until it takes both this long, and twice as long as one token.
const LONG_ENOUGH: Duration = Duration::from_millis(10);

/// For a model that has not yet been given to an engine. One step, and its KV cache, must hold `longest_prompt`.
/// `on_layer` is called as the passes make progress.
pub fn measure_speed(model: &mut dyn Model, longest_prompt: usize, on_layer: &dyn Fn()) -> Result<Speed, ModelError> {
    let per_output_token = quickest(model, 1, 3, on_layer)?;
    let mut tokens = FIRST_PROMPT_TOKENS.min(longest_prompt);
    loop {
        let time = quickest(model, tokens, 2, on_layer)?;
        if time >= LONG_ENOUGH.max(2 * per_output_token) || tokens == longest_prompt {
            return Ok(Speed { per_output_token, per_input_token: time / tokens as u32 });
        }
        tokens = longest_prompt.min(4 * tokens);
    }
}

/// The first pass of each size also pays for touching the memory, or for loading a GPU's kernels.
fn quickest(model: &mut dyn Model, tokens: usize, passes: usize, on_layer: &dyn Fn()) -> Result<Duration, ModelError> {
    let pages = Vec::from_iter(0..tokens.div_ceil(PAGE_TOKENS) as PageId);
    let chunk = Chunk { tokens: &vec![0; tokens], start: 0, pages: &pages, logits: 1 };
    let mut quickest = Duration::MAX;
    for _ in 0..passes {
        let (started, mut is_sound) = (Instant::now(), true);
        let mut never_interrupt = || {
            on_layer();
            false
        };
        model.forward(&[chunk], &mut |row| is_sound = aloft_sampler::are_finite(row), &mut never_interrupt)?;
        if !is_sound {
            return Err("its output is not numbers".into());
        }
        quickest = quickest.min(started.elapsed());
    }
    Ok(quickest)
}
