//! Copies parts of states out of the KV cache, and back. A state's vectors fill its pages from end to end.

use std::ops::Range;

use aloft_types::model::PageId;

use crate::memory::Divided;
use crate::simd::{LANES, Lanes, prefetch};

/// One layer's states.
pub struct PagedStates<'a> {
    pub cache: Divided<'a, Lanes>,
    pub page_vectors: usize,
    /// Where the layer's own vectors start.
    pub first: usize,
}

impl PagedStates<'_> {
    /// With no `pages`, it reads zeros.
    ///
    /// # Safety
    ///
    /// The pages are from a [`StatePlan`](super::StatePlan), and no other thread has this part of any state.
    #[inline(always)]
    pub unsafe fn read(&self, pages: &[PageId], start: usize, into: &mut [Lanes]) {
        if pages.is_empty() {
            return into.fill([0.0; LANES]);
        }
        for (offset, within) in self.pieces(pages, start, into.len()) {
            // SAFETY: the caller alone has these vectors.
            into[within.clone()].copy_from_slice(unsafe { self.cache.part(offset, within.len()) });
        }
    }

    /// With no `pages`, it does nothing.
    ///
    /// # Safety
    ///
    /// As for [`Self::read`].
    #[inline(always)]
    pub unsafe fn write(&self, pages: &[PageId], start: usize, from: &[Lanes]) {
        for (offset, within) in self.pieces(pages, start, from.len()) {
            // SAFETY: the caller alone has these vectors.
            unsafe { self.cache.part(offset, within.len()) }.copy_from_slice(&from[within]);
        }
    }

    #[inline(always)]
    pub fn prefetch(&self, pages: &[PageId], start: usize, length: usize) {
        for (offset, within) in self.pieces(pages, start, length) {
            (offset..offset + within.len()).for_each(|vector| prefetch(self.cache.address(vector)));
        }
    }

    /// For each page that some vectors are in: where they start in the cache, and which of them it has.
    #[inline(always)]
    fn pieces(&self, pages: &[PageId], start: usize, length: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let (start, size) = (self.first + start, self.page_vectors);
        let touched = pages.iter().enumerate().take((start + length).div_ceil(size)).skip(start / size);
        touched.map(move |(index, &page)| {
            let (from, to) = (start.max(index * size), (start + length).min((index + 1) * size));
            (page as usize * size + from % size, from - start..to - start)
        })
    }
}
