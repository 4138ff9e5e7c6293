//! The layout of the paged KV cache.
//!
//! A page holds 16 positions, as one *slot* for each layer and KV head. A slot is that head's keys and then its values.
//! Each of those is the size of every position's steps, and then a 16 × 16 *square* for every 16 dimensions. A vector of
//! keys is two dimensions of all the positions, so that one product scores 16 of them; a vector of values is two positions.

use aloft_types::model::{PAGE_TOKENS, PageId};
use bytemuck::{cast_slice, cast_slice_mut};
use candle_core::Result;
use memmap2::MmapMut;

use super::number::Number;
use crate::memory;
use crate::simd::{LANES, Lanes};

const _: () = assert!(PAGE_TOKENS == LANES, "a page's positions are one vector's lanes");

pub type Square<N> = [<N as Number>::Pairs; LANES / 2];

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
}

/// Lengths are in lines, each of which is one [`Lanes`].
#[derive(Clone, Copy)]
pub(super) struct Geometry {
    pub heads: Heads,
    pub layers: usize,
    pub pages: usize,
    pub bits: usize,
}

impl KvCache {
    /// For numbers of 8, 16 or 32 `bits`. A page becomes resident when it is first written.
    pub fn reserve(bits: usize, layers: usize, heads: Heads, pages: usize) -> Result<Self> {
        let geometry = Geometry { heads, layers, pages, bits };
        let lines = pages * geometry.page_slots() * 2 * geometry.half_slot();
        Ok(Self { memory: memory::reserve(lines * size_of::<Lanes>())?, geometry })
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
    /// Odd, or one head's slots in successive pages could all fall in the same few cache sets.
    fn page_slots(&self) -> usize {
        (self.layers * self.heads.kv) | 1
    }

    #[inline(always)]
    pub fn half_slot(&self) -> usize {
        1 + self.heads.squares() * self.bits / 2
    }

    /// Where a slot starts.
    #[inline(always)]
    pub fn slot(&self, page: PageId, layer: usize, kv_head: usize) -> usize {
        (page as usize * self.page_slots() + layer * self.heads.kv + kv_head) * 2 * self.half_slot()
    }
}

/// A slot's keys, or its values.
#[derive(Clone, Copy)]
pub struct Half<'a, N: Number> {
    pub steps: &'a Lanes,
    pub squares: &'a [Square<N>],
}

impl<'a, N: Number> Half<'a, N> {
    #[inline(always)]
    pub fn of(lines: &'a [Lanes]) -> Self {
        Self { steps: &lines[0], squares: cast_slice(&lines[1..]) }
    }

    #[inline(always)]
    pub fn to_write(lines: &'a mut [Lanes]) -> (&'a mut Lanes, &'a mut [Square<N>]) {
        let (steps, squares) = lines.split_at_mut(1);
        (&mut steps[0], cast_slice_mut(squares))
    }
}
