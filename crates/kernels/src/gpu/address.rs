//! Where a tensor's numbers are, as a kernel is told it.

use candle_core::{CpuStorage, Result, Storage, Tensor, bail};

use super::cuda;

/// The address of a tensor's first element, on its own device.
pub fn address(tensor: &Tensor) -> Result<u64> {
    let (storage, layout) = tensor.storage_and_layout();
    let start = match &*storage {
        Storage::Cpu(storage) => host_address(storage)?,
        Storage::Cuda(storage) => cuda::address(storage)?,
        Storage::Metal(_) => bail!("these kernels do not run on Metal"),
    };
    Ok(start + (layout.start_offset() * tensor.dtype().size_in_bytes()) as u64)
}

pub(super) fn host_address(storage: &CpuStorage) -> Result<u64> {
    Ok(match storage {
        CpuStorage::U8(values) => values.as_ptr() as u64,
        CpuStorage::U32(values) => values.as_ptr() as u64,
        CpuStorage::BF16(values) => values.as_ptr() as u64,
        CpuStorage::F16(values) => values.as_ptr() as u64,
        CpuStorage::F32(values) => values.as_ptr() as u64,
        _ => bail!("no kernel takes this type"),
    })
}

pub(super) fn halves(address: u64) -> [u32; 2] {
    [address as u32, (address >> 32) as u32]
}
