//! The layout of the paged KV cache.
//!
//! A page holds 16 positions, as one *slot* for each of its layers and KV heads. A slot is that head's keys and then its values.
//! Each of those is the size of every position's steps, and then a 16 × 16 *square* for every 16 dimensions. A vector of
//! keys is two dimensions of all the positions, so that one product scores 16 of them; a vector of values is two positions.

use aloft_types::model::{PAGE_TOKENS, PageId};
use bytemuck::{cast_slice, cast_slice_mut};
use candle_core::Result;
use memmap2::MmapMut;

use crate::memory;
use crate::number::Number;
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

/// Lengths are in lines, each of which is one [`Lanes`].
pub struct KvCache {
    pub(crate) memory: MmapMut,
    pub(crate) page_lines: usize,
    pub(super) bits: usize,
}

/// How layers with these heads see the cache.
#[derive(Clone, Copy)]
pub(super) struct Geometry {
    pub heads: Heads,
    pub page_lines: usize,
    pub bits: usize,
}

impl KvCache {
    /// For numbers of 8, 16 or 32 `bits`. A page has room for any one of `contents`, which are each so many layers with
    /// such heads. It becomes resident when it is first written.
    pub fn reserve(bits: usize, contents: &[(Heads, usize)], pages: usize) -> Result<Self> {
        // The slots are odd in number, or one head's slots in successive pages could all fall in the same few cache sets.
        let lines = |&(heads, layers): &(Heads, usize)| {
            ((layers * heads.kv) | 1) * 2 * Geometry { heads, page_lines: 0, bits }.half_slot()
        };
        let page_lines = contents.iter().map(lines).max().unwrap_or(1);
        Ok(Self { memory: memory::reserve(pages * page_lines * size_of::<Lanes>())?, page_lines, bits })
    }

    pub fn resize(&mut self, pages: usize) -> Result<()> {
        Ok(memory::resize(&mut self.memory, pages * self.page_lines * size_of::<Lanes>())?)
    }

    pub fn bytes(&self) -> usize {
        self.memory.len()
    }

    pub(super) fn pages(&self) -> usize {
        self.bytes() / size_of::<Lanes>() / self.page_lines
    }
}

impl Geometry {
    #[inline(always)]
    pub fn half_slot(&self) -> usize {
        1 + self.heads.squares() * self.bits / 2
    }

    /// Where a slot starts.
    #[inline(always)]
    pub fn slot(&self, page: PageId, layer: usize, kv_head: usize) -> usize {
        page as usize * self.page_lines + (layer * self.heads.kv + kv_head) * 2 * self.half_slot()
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
