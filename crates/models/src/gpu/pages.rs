//! The GPU's KV cache in plain candle operations, for when its kernels are not to be trusted.

use aloft_kernels::Heads;
use aloft_kernels::gpu::Cache;
use aloft_types::model::{PAGE_TOKENS, PageId};
use candle_core::{DType, Result, Tensor};

/// The keys and the values of whole pages, each as `[position, head, dimension]`.
pub fn read((cache, layer): (&Cache, usize), pages: &[PageId]) -> Result<[Tensor; 2]> {
    let (Heads { kv, dim, .. }, layer) = (cache.heads(), cache.layer(layer));
    let chosen = layer.index_select(&Tensor::new(pages, layer.device())?, 0)?.to_dtype(DType::F32)?;
    let keys = chosen.narrow(2, 0, 1)?.reshape((pages.len(), kv, PAGE_TOKENS, dim))?.permute((0, 2, 1, 3))?;
    let values = chosen.narrow(2, 1, 1)?.reshape((pages.len(), kv, dim, PAGE_TOKENS))?.permute((0, 3, 1, 2))?;
    Ok([keys.force_contiguous()?.flatten_to(1)?, values.force_contiguous()?.flatten_to(1)?])
}

/// `new` has a sequence's keys and values from position `start`, and `pages` are all of its own.
pub fn write(place: (&Cache, usize), pages: &[PageId], start: usize, new: [Tensor; 2]) -> Result<()> {
    let Heads { kv, dim, .. } = place.0.heads();
    let layer = place.0.layer(place.1);
    let pages = &pages[start / PAGE_TOKENS..];
    let whole = read(place, pages)?;
    whole.iter().zip(new).try_for_each(|(whole, new)| whole.slice_set(&new, 0, start % PAGE_TOKENS))?;
    let lay_out = |which: usize, order: (usize, usize, usize, usize)| {
        whole[which].reshape((pages.len(), PAGE_TOKENS, kv, dim))?.permute(order)?.flatten_from(2)
    };
    let laid_out = Tensor::stack(&[lay_out(0, (0, 2, 1, 3))?, lay_out(1, (0, 2, 3, 1))?], 2)?;
    let laid_out = laid_out.contiguous()?.to_dtype(layer.dtype())?;
    pages.iter().enumerate().try_for_each(|(at, &page)| layer.slice_set(&laid_out.narrow(0, at, 1)?, 0, page as usize))
}
