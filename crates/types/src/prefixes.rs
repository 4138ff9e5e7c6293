//! A guess at which prompts a replica still has in its KV cache. A wrong guess costs only time.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use serde::{Deserialize, Serialize};

use crate::TokenId;
use crate::page::PAGE_TOKENS;

/// Of text that only an engine can tokenize, about this much fills a page.
const PAGE_BYTES: usize = 4 * PAGE_TOKENS;
/// Two long texts that agree this far are taken to agree to the end.
const MAX_TEXT_PAGES: usize = 2_048;

/// A name for each full page of a prompt, together with all that comes before it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct PrefixHashes(Vec<u64>);

impl PrefixHashes {
    pub fn of(workload: &str, prompt: &[TokenId]) -> Self {
        Self::of_pages(workload, prompt.chunks_exact(PAGE_TOKENS))
    }

    pub fn of_text(workload: &str, text: &str) -> Self {
        Self::of_pages(workload, text.as_bytes().chunks_exact(PAGE_BYTES).take(MAX_TEXT_PAGES))
    }

    /// The same pages, as they are with an adapter.
    #[must_use]
    pub fn with_adapter(&self, id: &str) -> Self {
        Self::of_pages(id, self.0.iter())
    }

    /// The pages that two prompts have in common.
    pub fn shared_pages(&self, other: &Self) -> usize {
        self.0.iter().zip(&other.0).take_while(|(a, b)| a == b).count()
    }

    fn of_pages<Page: Hash>(workload: &str, pages: impl Iterator<Item = Page>) -> Self {
        let mut hasher = DefaultHasher::new();
        workload.hash(&mut hasher);
        let name = |page: Page| {
            page.hash(&mut hasher);
            hasher.finish()
        };
        Self(pages.map(name).collect())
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
