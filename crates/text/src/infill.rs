//! Prompts for filling in the middle of a text.

use aloft_types::TokenId;
use tokenizers::Tokenizer;

/// The tokens that come before the prefix, the suffix and the middle, in each family's spelling.
const FAMILIES: [[&str; 3]; 5] = [
    // Qwen, CodeGemma and Granite 4
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    // StarCoder and Granite 3
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    // SantaCoder
    ["<fim-prefix>", "<fim-suffix>", "<fim-middle>"],
    // DeepSeek
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
    // GLM
    ["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"],
];
/// A model ends the middle as it ended a file in training, which may not be how it ends a turn.
const FILE_ENDS: [&str; 7] = [
    "<|endoftext|>",
    "<|end_of_text|>",
    "<｜end▁of▁sentence｜>",
    "<|fim_pad|>",
    "<|file_sep|>",
    "<|file_separator|>",
    "<file_sep>",
];

/// How one model is asked for the middle of a text.
pub struct Infill {
    marks: [&'static str; 3],
    /// They end the middle, beside the model's usual end tokens.
    pub end_tokens: Vec<TokenId>,
}

impl Infill {
    /// `None` for a model that has no such tokens.
    pub(crate) fn of(tokenizer: &Tokenizer) -> Option<Self> {
        let added = tokenizer.get_added_vocabulary().get_vocab();
        let marks = FAMILIES.into_iter().find(|marks| marks.iter().all(|&mark| added.contains_key(mark)))?;
        let end_tokens = FILE_ENDS.into_iter().chain(marks).filter_map(|mark| added.get(mark).copied()).collect();
        Some(Self { marks, end_tokens })
    }

    pub fn prompt(&self, prefix: &str, suffix: &str) -> String {
        let [before_prefix, before_suffix, before_middle] = self.marks;
        [before_prefix, prefix, before_suffix, suffix, before_middle].concat()
    }
}
