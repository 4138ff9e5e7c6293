//! Sharing a device's memory among the models that are loaded on it. A model that is not loaded takes nothing.

use aloft_types::memory::{DeviceSize, MemoryNeeds, MemoryShare};

/// A model on a device.
#[derive(Clone, Copy)]
pub struct Resident<'a> {
    pub needs: &'a MemoryNeeds,
    /// The longest sequence that it has to run just now.
    pub longest_sequence: usize,
}

/// Gives each model the least that it can run in. What is left then goes, in this order, to the sequences that must
/// run now, to whole contexts, to larger batches on a GPU, and to more KV cache.
pub fn share(residents: &[Resident<'_>], device: DeviceSize) -> Vec<MemoryShare> {
    let mut division = Division::new(residents, device.memory_bytes);
    for (index, Resident { needs, longest_sequence }) in residents.iter().enumerate() {
        division.grant(index, needs.least_share(*longest_sequence));
    }
    division.spread_kv_cache(|needs, _| needs.context_pages);
    if device.is_gpu {
        division.enlarge_batches(device.memory_bytes);
    }
    division.spread_kv_cache(|needs, share| needs.most_pages(share.batch));
    division.shares
}

/// What a model would get on a device of its own.
pub fn alone(needs: &MemoryNeeds, device: DeviceSize) -> MemoryShare {
    share(&[Resident { needs, longest_sequence: 0 }], device)[0]
}

struct Division<'a> {
    residents: &'a [Resident<'a>],
    shares: Vec<MemoryShare>,
    spare_bytes: u64,
}

impl<'a> Division<'a> {
    fn new(residents: &'a [Resident<'a>], memory_bytes: u64) -> Self {
        let least_bytes = residents.iter().map(|resident| resident.needs.least_bytes(0)).sum();
        let shares = residents.iter().map(|resident| resident.needs.least_share(0)).collect();
        Self { residents, shares, spare_bytes: memory_bytes.saturating_sub(least_bytes) }
    }

    /// The further memory that a model would take with `share`.
    fn cost(&self, index: usize, share: MemoryShare) -> u64 {
        let needs = self.residents[index].needs;
        needs.bytes(share).saturating_sub(needs.bytes(self.shares[index]))
    }

    /// Does nothing if too little is spare.
    fn grant(&mut self, index: usize, share: MemoryShare) {
        if let Some(left) = self.spare_bytes.checked_sub(self.cost(index, share)) {
            self.spare_bytes = left;
            self.shares[index] = share;
        }
    }

    /// Each model gets an equal part of the spare memory, up to `most_pages`. What one cannot use goes to the others.
    fn spread_kv_cache(&mut self, most_pages: fn(&MemoryNeeds, MemoryShare) -> usize) {
        let wish = |index: usize| {
            let share = self.shares[index];
            let kv_pages = most_pages(self.residents[index].needs, share).max(share.kv_pages);
            (self.cost(index, MemoryShare { kv_pages, ..share }), index, kv_pages)
        };
        let mut wishes: Vec<_> = (0..self.shares.len()).map(wish).collect();
        wishes.sort_unstable();
        for (served, &(bytes, index, wished_pages)) in wishes.iter().enumerate() {
            let equal_part = self.spare_bytes / (wishes.len() - served) as u64;
            let share = self.shares[index];
            let kv_pages = if bytes <= equal_part {
                wished_pages
            } else {
                share.kv_pages + (equal_part / self.residents[index].needs.kv_page_bytes) as usize
            };
            self.grant(index, MemoryShare { kv_pages, ..share });
        }
    }

    /// Each model gets the largest batch whose scratch fits in an equal part of the spare memory.
    fn enlarge_batches(&mut self, device_bytes: u64) {
        let equal_part = self.spare_bytes / self.residents.len().max(1) as u64;
        for (index, Resident { needs, .. }) in self.residents.iter().enumerate() {
            let kv_pages = self.shares[index].kv_pages;
            let suitable = needs.gpu_batches.iter().filter(|(_, least_bytes)| device_bytes >= *least_bytes);
            let mut choices = suitable.map(|&(batch, _)| MemoryShare { batch, kv_pages });
            if let Some(largest) = choices.find(|&share| self.cost(index, share) <= equal_part) {
                self.grant(index, largest);
            }
        }
    }
}
