//! Text of a known length in tokens, with no tokenizer at hand.

use fastrand::Rng;

use crate::traffic::RequestSpec;

/// After a space, each is one token in all the common vocabularies.
const WORDS: [&str; 64] = [
    "the", "of", "and", "to", "in", "is", "that", "for", "it", "as", "was", "with", "be", "by", "on", "not", "he",
    "this", "are", "or", "his", "from", "at", "which", "but", "have", "an", "had", "they", "you", "were", "their",
    "one", "all", "we", "can", "her", "has", "there", "been", "if", "more", "when", "will", "would", "who", "so", "no",
    "time", "people", "year", "way", "day", "man", "world", "life", "hand", "part", "place", "work", "water", "house",
    "light", "night",
];

/// `length` is in words. `salt` keeps one run's shared prefixes from being cached for the next.
pub fn text(spec: &RequestSpec, length: usize, tokens_per_word: f64, salt: u64) -> String {
    let blocks = spec.prefix.iter().flat_map(|prefix| prefix.blocks.iter().map(|&block| (block, prefix.block_tokens)));
    let shared = blocks.flat_map(|(block, tokens)| {
        words(Rng::with_seed(block.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ salt))
            .take((tokens as f64 / tokens_per_word) as usize)
    });
    shared.chain(words(Rng::new())).take(length).flat_map(|word| [" ", word]).collect()
}

fn words(mut random: Rng) -> impl Iterator<Item = &'static str> {
    std::iter::repeat_with(move || WORDS[random.usize(..WORDS.len())])
}
