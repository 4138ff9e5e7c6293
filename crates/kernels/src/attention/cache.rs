//! The layout of the paged KV cache.
//!
//! A page holds 16 positions, as one *slot* for each layer and KV head. A slot is that head's keys and
//! then its values, each in 16 × 16 *squares* that cover 16 dimensions. Keys are stored a dimension to
//! a vector, so that one product scores 16 positions; values are stored a position to a vector.

use aloft_types::Precision;
use aloft_types::model::{PAGE_TOKENS, PageId};
use candle_core::Result;
use half::f16;
use memmap2::MmapMut;

use crate::memory;
use crate::simd::LANES;

const _: () = assert!(PAGE_TOKENS == LANES, "a page's positions are one vector's lanes");

pub type Square<E> = [[E; LANES]; LANES];

#[derive(Debug, Clone, Copy)]
pub struct Heads {
    pub query: usize,
    /// Divides `query`.
    pub kv: usize,
    pub dim: usize,
}

impl Heads {
    /// Query heads that share one KV head.
    pub(super) fn group(&self) -> usize {
        self.query / self.kv
    }

    /// The length of a row of queries, then keys, then values.
    pub(super) fn qkv_width(&self) -> usize {
        (self.query + 2 * self.kv) * self.dim
    }

    pub(super) fn squares(&self) -> usize {
        self.dim.div_ceil(LANES)
    }
}

pub struct KvCache {
    pub(super) memory: MmapMut,
    pub(super) geometry: Geometry,
    /// It holds f32, not f16.
    pub(super) is_wide: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Geometry {
    pub heads: Heads,
    pub layers: usize,
    pub pages: usize,
}

impl KvCache {
    /// A page becomes resident when it is first written.
    pub fn reserve(precision: Precision, layers: usize, heads: Heads, pages: usize) -> Result<Self> {
        let (geometry, is_wide) = (Geometry { heads, layers, pages }, precision == Precision::F32);
        let square_bytes = if is_wide { size_of::<Square<f32>>() } else { size_of::<Square<f16>>() };
        let memory = memory::reserve(pages * geometry.page_slots() * geometry.slot_squares() * square_bytes)?;
        Ok(Self { memory, geometry, is_wide })
    }

    pub fn resize(&mut self, pages: usize) -> Result<()> {
        let page_bytes = self.bytes() / self.geometry.pages;
        memory::resize(&mut self.memory, pages * page_bytes)?;
        self.geometry.pages = pages;
        Ok(())
    }

    pub fn bytes(&self) -> usize {
        self.memory.len()
    }
}

impl Geometry {
    /// Odd, or one head's slots in successive pages would all fall in the same few cache sets.
    fn page_slots(&self) -> usize {
        (self.layers * self.heads.kv) | 1
    }

    pub fn slot_squares(&self) -> usize {
        2 * self.heads.squares()
    }

    /// The index of a slot's first square.
    #[inline(always)]
    pub fn slot(&self, page: PageId, layer: usize, kv_head: usize) -> usize {
        (page as usize * self.page_slots() + layer * self.heads.kv + kv_head) * self.slot_squares()
    }
}
