//! A guess at which prompts a replica still has in its KV cache. A wrong guess costs only time.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use crate::TokenId;
use crate::model::PAGE_TOKENS;

/// A name for each full page of a prompt, together with all that comes before it.
#[derive(Debug, Clone, Default)]
pub struct PrefixHashes(Vec<u64>);

impl PrefixHashes {
    pub fn of(workload: &str, prompt: &[TokenId]) -> Self {
        let mut hasher = DefaultHasher::new();
        workload.hash(&mut hasher);
        let name = |page: &[TokenId]| {
            page.hash(&mut hasher);
            hasher.finish()
        };
        Self(prompt.chunks_exact(PAGE_TOKENS).map(name).collect())
    }
}

/// From the pages' names.
impl FromIterator<u64> for PrefixHashes {
    fn from_iter<Names: IntoIterator<Item = u64>>(names: Names) -> Self {
        Self(names.into_iter().collect())
    }
}

/// Two generations, of half the cache each, stand in for least-recently-used order.
#[derive(Debug, Default)]
pub struct RecentPrefixes {
    young: HashSet<u64>,
    old: HashSet<u64>,
}

impl RecentPrefixes {
    pub fn cached_tokens(&self, prefixes: &PrefixHashes) -> usize {
        prefixes.0.iter().take_while(|name| self.young.contains(name) || self.old.contains(name)).count() * PAGE_TOKENS
    }

    pub fn remember(&mut self, prefixes: &PrefixHashes, kv_tokens: usize) {
        if self.young.len() * PAGE_TOKENS >= kv_tokens / 2 {
            self.old = std::mem::take(&mut self.young);
        }
        self.young.extend(&prefixes.0);
    }
}
