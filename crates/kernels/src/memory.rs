//! Large buffers, and writing to one buffer from several threads.

use std::marker::PhantomData;

use memmap2::{MmapMut, MmapOptions};

/// Zeroed memory that becomes resident only as it is touched, on huge pages where there are any.
pub fn reserve(bytes: usize) -> std::io::Result<MmapMut> {
    let map = MmapOptions::new().len(bytes).no_reserve_swap().map_anon()?;
    // Only advice: without huge pages the kernels are slower, not wrong. The allocator has turned them off for
    // the whole process, to keep them out of its own memory.
    #[cfg(target_os = "linux")]
    let _ = (rustix::thread::disable_transparent_huge_pages(false), map.advise(memmap2::Advice::HugePage));
    Ok(map)
}

/// Keeps the bytes that stay, and gives the rest back.
pub fn resize(map: &mut MmapMut, bytes: usize) -> std::io::Result<()> {
    #[cfg(target_os = "linux")]
    // SAFETY: the mapping has no file behind it to run past the end of, and nothing else borrows it.
    return unsafe { map.remap(bytes, memmap2::RemapOptions::new().may_move(true)) };
    #[cfg(not(target_os = "linux"))]
    {
        let mut resized = reserve(bytes)?;
        // Memory that was never written is left untouched, so that it does not become resident.
        let pairs = resized.chunks_mut(4096).zip(map.chunks(4096));
        for (new, old) in pairs.filter(|(_, old)| old.iter().any(|&byte| byte != 0)) {
            let length = new.len().min(old.len());
            new[..length].copy_from_slice(&old[..length]);
        }
        *map = resized;
        Ok(())
    }
}

/// A slice that tasks divide among themselves in a pattern that `chunks_mut` cannot express.
pub struct Divided<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: sharing this only lets threads call `part`, whose callers take disjoint parts.
unsafe impl<T: Send> Sync for Divided<'_, T> {}

impl<'a, T> Divided<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// For a prefetch.
    #[inline(always)]
    pub fn address(&self, offset: usize) -> *const u8 {
        self.start.wrapping_add(offset).cast()
    }

    /// # Safety
    ///
    /// No other part that overlaps this one may be alive.
    #[inline(always)]
    pub unsafe fn part(&self, offset: usize, len: usize) -> &'a mut [T] {
        assert!(offset <= self.len && len <= self.len - offset);
        // SAFETY: the range is within the borrowed slice, and the caller vouches that it is unshared.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(offset), len) }
    }
}
