//! PyTorch's files. candle reads the pickle that lists their tensors as data, and runs none of the code that it names.

use std::fs::File;
use std::panic::catch_unwind;
use std::path::Path;

use candle_core::DType;
use candle_core::pickle::{TensorInfo, read_pth_tensor_info};
use zip::{CompressionMethod, ZipArchive};

use super::entry::Entry;
use super::kind::Kind;

/// `number` is the file's among those of its model.
pub fn entries(path: &Path, file: &File, number: usize) -> Result<Vec<Entry>, String> {
    let not_zip =
        |error| format!("it is damaged, or from before PyTorch 1.6 ({error}); save the model again as safetensors");
    let mut archive = ZipArchive::new(file).map_err(not_zip)?;
    let listed = catch_unwind(|| read_pth_tensor_info(path, false, None).ok()).ok().flatten();
    let listed =
        listed.filter(|tensors| !tensors.is_empty()).ok_or("its pickle is not a plain dictionary of tensors")?;
    let entry = |TensorInfo { name, dtype, layout, path, .. }| {
        let storage = archive.by_name(&path).map_err(|error| format!("`{name}` has no data: {error}"))?;
        let bytes = layout.dims().iter().try_fold(dtype.size_in_bytes(), |bytes, &length| bytes.checked_mul(length));
        // candle gives the offset in bytes.
        let within = |bytes: &usize| layout.start_offset().saturating_add(*bytes) as u64 <= storage.compressed_size();
        let is_in_order = layout.is_contiguous() && storage.compression() == CompressionMethod::Stored;
        let (Some(bytes), Some(start)) = (bytes.filter(within), storage.data_start()) else {
            return Err(format!("`{name}` is larger than its data"));
        };
        Ok(Entry {
            name: name.into(),
            file: number,
            offset: start + layout.start_offset() as u64,
            bytes,
            shape: if layout.dims().is_empty() { vec![1] } else { layout.dims().into() },
            kind: match dtype {
                _ if !is_in_order => Err("a view with gaps, or out of order".into()),
                DType::F32 => Ok(Kind::F32),
                DType::F16 => Ok(Kind::F16),
                DType::BF16 => Ok(Kind::Bf16),
                other => Err(format!("{other:?}")),
            },
        })
    };
    listed.into_iter().map(entry).collect()
}
