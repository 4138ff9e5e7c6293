//! Reading a checkpoint's tensors for a backend.

use std::ops::Range;

use aloft_checkpoint::{Linear, NameAndShape, StoredTensor, Tensors};
use aloft_kernels::{MatrixSource, Rows};
use aloft_types::arithmetic::Encoding;
use candle_core::{Error, Result};

/// The values of `parts`, end to end.
pub fn read_all(tensors: &Tensors, parts: impl IntoIterator<Item = NameAndShape>) -> Result<Vec<f32>> {
    read_stacked(&find(tensors, parts)?, 0..usize::MAX, StoredTensor::values)
}

/// Lends `take` a matrix that is read a few rows at a time.
pub fn with_source<T>(
    linear: &Linear,
    encoding: Encoding,
    tensors: &Tensors,
    take: impl FnOnce(&MatrixSource<'_>) -> Result<T>,
) -> Result<T> {
    let parts = find(tensors, linear.weights())?;
    let bias = read_all(tensors, linear.biases())?;
    take(&MatrixSource {
        rows: linear.rows(),
        inputs: linear.inputs,
        encoding,
        activation: linear.activation,
        gated: linear.gated,
        bias: linear.bias.then_some(&bias),
        read: &|rows| {
            if parts.iter().all(|part| part.has_levels_of(encoding)) {
                read_stacked(&parts, rows, StoredTensor::levels).map(Rows::Levels)
            } else if parts.iter().all(|part| part.has_bits_of(Encoding::Bf16)) {
                read_stacked(&parts, rows, StoredTensor::bits).map(Rows::Bf16)
            } else if parts.iter().all(|part| part.has_bits_of(Encoding::F16)) {
                read_stacked(&parts, rows, StoredTensor::bits).map(Rows::F16)
            } else {
                read_stacked(&parts, rows, StoredTensor::values).map(Rows::Values)
            }
        },
    })
}

fn find(tensors: &Tensors, parts: impl IntoIterator<Item = NameAndShape>) -> Result<Vec<StoredTensor<'_>>> {
    let find = |(name, shape): NameAndShape| {
        let tensor = tensors.get(&name, &shape)?;
        tensor.wait_until_here().map(|()| tensor)
    };
    parts.into_iter().map(|part| find(part).map_err(Error::wrap)).collect()
}

/// `rows` of `parts` laid end to end.
fn read_stacked<'a, T>(
    parts: &[StoredTensor<'a>],
    rows: Range<usize>,
    read: impl Fn(&StoredTensor<'a>, Range<usize>) -> std::result::Result<Vec<T>, aloft_checkpoint::Error>,
) -> Result<Vec<T>> {
    let (mut all, mut before) = (Vec::new(), 0);
    for part in parts {
        let within = |row: usize| row.saturating_sub(before).min(part.rows());
        all.append(&mut read(part, within(rows.start)..within(rows.end)).map_err(Error::wrap)?);
        before += part.rows();
    }
    Ok(all)
}
