//! Counting the tokens of an upstream's answer.

use aloft_types::Usage;
use serde_json::Value;

use super::json::list;
use super::outgoing::{BYTES_PER_TOKEN, MAX_TOKENS, Outgoing, text_bytes};

/// OpenAI's place for the count, then DeepSeek's and Moonshot's.
const CACHED_PATHS: [&[&str]; 3] =
    [&["prompt_tokens_details", "cached_tokens"], &["prompt_cache_hit_tokens"], &["cached_tokens"]];
/// OpenAI's place for the count, then SGLang's.
const REASONING_PATHS: [&[&str]; 2] = [&["completion_tokens_details", "reasoning_tokens"], &["reasoning_tokens"]];

/// The tokens of one answer, as its parts go by.
#[derive(Default)]
pub struct UsageCounter {
    /// The upstream's own `usage`.
    counted: Value,
    estimated_output_tokens: usize,
}

impl UsageCounter {
    pub fn add(&mut self, part: &Value) {
        if part["usage"].is_object() {
            self.counted = part["usage"].clone();
        }
        for choice in list(&part["choices"]) {
            let bytes: usize = ["text", "delta", "message"].map(|key| text_bytes(&choice[key])).iter().sum();
            self.estimated_output_tokens += (bytes / BYTES_PER_TOKEN).max(bytes.min(1));
        }
    }

    /// What the upstream has not counted is estimated. There is no cost yet.
    pub fn usage(&self, request: &Outgoing) -> Usage {
        let count = |path: &[&str]| {
            let value = path.iter().try_fold(&self.counted, |value, key| value.get(key))?;
            value.as_u64().map(|count| count.min(MAX_TOKENS) as usize)
        };
        let (total, stated_output) = (count(&["total_tokens"]), count(&["completion_tokens"]));
        let rest_of_total = total.map(|total| total.saturating_sub(stated_output.unwrap_or(0)));
        let prompt_tokens = count(&["prompt_tokens"]).or(rest_of_total).unwrap_or(request.estimated_input_tokens);
        let stated_reasoning = REASONING_PATHS.into_iter().find_map(count).unwrap_or(0);

        // Gemini and xAI leave reasoning out of `completion_tokens`, and charge for it all the same.
        let unstated_reasoning = match (stated_output, total) {
            (Some(output), Some(total)) => total.saturating_sub(prompt_tokens + output),
            (Some(output), None) if stated_reasoning > output => stated_reasoning,
            _ => 0,
        };
        let completion_tokens = stated_output.unwrap_or(self.estimated_output_tokens) + unstated_reasoning;
        Usage {
            prompt_tokens,
            cached_tokens: CACHED_PATHS.into_iter().find_map(count).unwrap_or(0).min(prompt_tokens),
            completion_tokens,
            reasoning_tokens: stated_reasoning.max(unstated_reasoning).min(completion_tokens),
            cost: None,
        }
    }
}
