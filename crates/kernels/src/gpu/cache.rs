//! The KV cache on a GPU.

use aloft_types::model::PAGE_TOKENS;
use candle_core::{Result, Tensor};

use super::Gpu;
use super::address::{address, halves};
use crate::Heads;

/// At once. candle counts the numbers of a copy in 32 bits.
const COPIED_PAGES: usize = 1_024;

pub struct Cache {
    pub(super) heads: Heads,
    pages: usize,
    pub(super) layers: Vec<Tensor>,
    /// Of each layer. Kernels find the pages through this, so graphs stay valid when the layers move.
    pub(super) addresses: Tensor,
}

impl Cache {
    pub fn new(gpu: &Gpu, layers: usize, heads: Heads, pages: usize) -> Result<Self> {
        let layer = |_| Tensor::zeros(dims(heads, pages), gpu.half(), &gpu.device);
        let layers: Vec<_> = (0..layers).map(layer).collect::<Result<_>>()?;
        let addresses: Vec<_> = layers.iter().map(|layer| address(layer).map(halves)).collect::<Result<_>>()?;
        Ok(Self { heads, pages, layers, addresses: Tensor::new(addresses.as_flattened(), &gpu.device)? })
    }

    pub fn heads(&self) -> Heads {
        self.heads
    }

    pub fn pages(&self) -> usize {
        self.pages
    }

    /// As `[page, KV head, keys or values, number]`. The order of the numbers is in `rope.cu`.
    pub fn layer(&self, index: usize) -> &Tensor {
        &self.layers[index]
    }

    pub fn layers(&self) -> &[Tensor] {
        &self.layers
    }

    /// A layer at a time, so that it never needs room for two caches. The pages that stay keep their contents.
    pub fn resize(&mut self, pages: usize) -> Result<()> {
        // If it fails part of the way, every layer still has this many.
        self.pages = self.pages.min(pages);
        for (index, layer) in self.layers.iter_mut().enumerate() {
            let resized = Tensor::zeros(dims(self.heads, pages), layer.dtype(), layer.device())?;
            for first in (0..self.pages).step_by(COPIED_PAGES) {
                resized.slice_set(&layer.narrow(0, first, COPIED_PAGES.min(self.pages - first))?, 0, first)?;
            }
            self.addresses.slice_set(&Tensor::new(&halves(address(&resized)?), layer.device())?, 0, 2 * index)?;
            *layer = resized;
        }
        self.pages = pages;
        Ok(())
    }

    pub(super) fn head_counts(&self) -> [usize; 3] {
        [self.heads.query, self.heads.kv, self.heads.dim]
    }
}

fn dims(heads: Heads, pages: usize) -> (usize, usize, usize, usize) {
    (pages, heads.kv, 2, PAGE_TOKENS * heads.dim)
}
