//! The launches of `low_rank.cu`.

use std::ops::Range;

use candle_core::{DType, Result, Tensor, bail};

use crate::gpu::address::{address, halves};
use crate::gpu::launch::{Geometry, words};
use crate::gpu::{Gpu, WARP};

const THREADS: usize = 256;
/// These are as in the kernels' structs.
const MOST_UPDATES: usize = 64;
const UPDATE_WORDS: usize = 10;

/// Some rows, the first of the outputs that it gives them, and its `down` and `up`.
type Update<'a> = (Range<usize>, usize, [&'a Tensor; 2]);

impl Gpu {
    /// Writes `up × down × input` over each update's part of `output`. It reads the weights again for each row.
    pub fn low_rank(&self, output: &Tensor, input: &Tensor, updates: &[Update<'_>]) -> Result<()> {
        let ((rows, inputs), width) = (input.dims2()?, output.dim(1)?);
        self.expect(input, self.half(), &[rows, inputs])?;
        self.expect(output, DType::F32, &[rows, width])?;
        for updates in updates.chunks(MOST_UPDATES) {
            let (mut table, mut narrow_len, mut largest) = (Vec::new(), 0, [0; 3]);
            for (own, first_output, [down, up]) in updates {
                let (outputs, rank) = up.dims2()?;
                self.expect(down, self.half(), &[rank, inputs])?;
                self.expect(up, self.half(), &[outputs, rank])?;
                if own.end > rows || first_output + outputs > width {
                    bail!("a low-rank update lies outside an output of shape {:?}", output.shape());
                }
                table.extend([halves(address(down)?), halves(address(up)?)].as_flattened());
                table.extend(words![own.start, own.len(), *first_output, outputs, rank, narrow_len]);
                narrow_len += own.len() * rank;
                largest = [largest[0].max(own.len()), largest[1].max(rank), largest[2].max(outputs)];
            }
            table.resize(MOST_UPDATES * UPDATE_WORDS, 0);
            let ([rows, rank, outputs], narrow) = (largest, self.empty(narrow_len, 1, DType::F32)?);
            let words = |size: usize| [&words![size, 0u32], &table[..]].concat();
            let geometry = Geometry::new([rank, rows, updates.len()], THREADS).sharing(WARP);
            self.launch("low_rank_down", geometry, &narrow, &[Some(input)], &words(inputs))?;
            let geometry = Geometry::new([outputs.div_ceil(THREADS), rows, updates.len()], THREADS);
            self.launch("low_rank_up", geometry, output, &[Some(&narrow)], &words(width))?;
        }
        Ok(())
    }
}
