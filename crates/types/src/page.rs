//! The unit of the KV cache.

/// Positions in one page.
pub const PAGE_TOKENS: usize = 16;

pub type PageId = u32;
