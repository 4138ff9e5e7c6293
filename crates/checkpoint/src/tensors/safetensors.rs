//! The header of a safetensors file.

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::entry::{Entry, WeightsFile, truncated};
use super::kind::Kind;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// `number` is the file's among those of its model.
pub fn entries(file: &WeightsFile, size: u64, number: usize) -> Result<Vec<Entry>, String> {
    let (header, data_start) = read_header(file, size)?;
    let entry = |(name, info): (String, &TensorInfo)| Entry {
        name: name.into(),
        file: number,
        offset: data_start + info.data_offsets.0 as u64,
        bytes: info.data_offsets.1 - info.data_offsets.0,
        shape: if info.shape.is_empty() { vec![1] } else { info.shape.clone() },
        kind: match info.dtype {
            Dtype::F32 => Ok(Kind::F32),
            Dtype::F16 => Ok(Kind::F16),
            Dtype::BF16 => Ok(Kind::Bf16),
            other => Err(format!("{other:?}")),
        },
    };
    Ok(header.tensors().into_iter().map(entry).collect())
}

fn read_header(file: &WeightsFile, size: u64) -> Result<(Metadata, u64), String> {
    let mut length = [0; 8];
    file.read_at(0, &mut length).map_err(|_| truncated(size, 8))?;
    let length = u64::from_le_bytes(length);
    if length > MAX_HEADER_BYTES {
        return Err("it is not a safetensors file".into());
    }
    let data_start = 8 + length;
    let mut header = vec![0; length as usize];
    file.read_at(8, &mut header).map_err(|_| truncated(size, data_start))?;
    let header: Metadata =
        serde_json::from_slice(&header).map_err(|error| format!("its header is damaged: {error}"))?;
    let needed = data_start.saturating_add(header.data_len() as u64);
    if size < needed { Err(truncated(size, needed)) } else { Ok((header, data_start)) }
}
