//! How files store numbers. Every quantized kind is GGML's, and comes apart into blocks of 32 [`Levels`].

use std::array::from_fn;

use aloft_types::arithmetic::{BLOCK, Encoding, Levels};
use half::{bf16, f16};

/// What the four bits of the IQ4 kinds stand for.
const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Twice what the four bits of an FP4 number stand for.
pub const DOUBLED_FP4: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    F32,
    F16,
    Bf16,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q2K,
    Q3K,
    Q4K,
    Q5K,
    Q6K,
    Iq4Nl,
    Iq4Xs,
    Mxfp4,
}

impl Kind {
    pub fn from_ggml(id: u32) -> Result<Self, String> {
        Ok(match id {
            0 => Self::F32,
            1 => Self::F16,
            2 => Self::Q4_0,
            3 => Self::Q4_1,
            6 => Self::Q5_0,
            7 => Self::Q5_1,
            8 => Self::Q8_0,
            10 => Self::Q2K,
            11 => Self::Q3K,
            12 => Self::Q4K,
            13 => Self::Q5K,
            14 => Self::Q6K,
            20 => Self::Iq4Nl,
            23 => Self::Iq4Xs,
            30 => Self::Bf16,
            39 => Self::Mxfp4,
            16..=19 | 21 | 22 | 29 => return Err("an IQ1, IQ2 or IQ3 type".into()),
            _ => return Err(format!("GGML type {id}")),
        })
    }

    /// How many numbers are stored together, and in how many bytes.
    pub fn group(self) -> (usize, usize) {
        match self {
            Self::F32 => (1, 4),
            Self::F16 | Self::Bf16 => (1, 2),
            Self::Q4_0 | Self::Iq4Nl => (32, 18),
            Self::Mxfp4 => (32, 17),
            Self::Q4_1 => (32, 20),
            Self::Q5_0 => (32, 22),
            Self::Q5_1 => (32, 24),
            Self::Q8_0 => (32, 34),
            Self::Q2K => (256, 84),
            Self::Q3K => (256, 110),
            Self::Q4K => (256, 144),
            Self::Q5K => (256, 176),
            Self::Q6K => (256, 210),
            Self::Iq4Xs => (256, 136),
        }
    }

    pub fn bytes(self, numbers: usize) -> usize {
        numbers / self.group().0 * self.group().1
    }

    /// The smallest that holds it. Only Q2_K, whose offsets go by half blocks, has to be rounded again.
    pub fn encoding(self) -> Encoding {
        match self {
            Self::F32 => Encoding::F32,
            Self::F16 => Encoding::F16,
            Self::Bf16 => Encoding::Bf16,
            Self::Q4_0 | Self::Q4_1 | Self::Q4K => Encoding::Q4,
            Self::Q5_0 | Self::Q5_1 | Self::Q5K | Self::Q2K | Self::Mxfp4 => Encoding::Q5,
            Self::Q3K => Encoding::Q4Halves,
            Self::Q6K => Encoding::Q6Halves,
            Self::Q8_0 | Self::Iq4Nl | Self::Iq4Xs => Encoding::Q8,
        }
    }

    pub fn has_levels_of(self, encoding: Encoding) -> bool {
        match (self, encoding) {
            (Self::F32 | Self::F16 | Self::Bf16 | Self::Q2K, _) => false,
            (Self::Q4_0 | Self::Q5_0 | Self::Mxfp4, Encoding::Q8) => true,
            _ => self.encoding() == encoding || (self.encoding(), encoding) == (Encoding::Q4, Encoding::Q5),
        }
    }

    pub fn values(self, bytes: &[u8]) -> Vec<f32> {
        match self {
            Self::F32 => bytes.as_chunks().0.iter().map(|&stored| f32::from_le_bytes(stored)).collect(),
            Self::F16 => bytes.as_chunks().0.iter().map(|&stored| f16::from_le_bytes(stored).to_f32()).collect(),
            Self::Bf16 => {
                let widen = |&stored| f32::from_bits(u32::from(bf16::from_le_bytes(stored).to_bits()) << 16);
                bytes.as_chunks().0.iter().map(widen).collect()
            }
            _ => self.levels(bytes).iter().flat_map(Levels::values).collect(),
        }
    }

    pub fn levels(self, bytes: &[u8]) -> Vec<Levels> {
        let (numbers, size) = self.group();
        bytes
            .chunks_exact(size)
            .flat_map(|group| (0..numbers / BLOCK).map(move |index| self.block(group, index)))
            .collect()
    }

    /// Block `index` of one group.
    fn block(self, group: &[u8], index: usize) -> Levels {
        let half = |at: usize| f16::from_le_bytes([group[at], group[at + 1]]).to_f32();
        let bits = |at: usize, shift: usize, mask: u8| (group[at] >> shift & mask) as i8;
        // Sixteen bytes from `start`: their low halves, and then their high ones.
        let nibble = |start: usize, at: usize| bits(start + at % 16, at / 16 * 4, 15);
        let fifth = |start: usize, at: usize| bits(start + at / 8, at % 8, 1) << 4;
        // The K kinds put two or four blocks in the same 32 bytes.
        let shared_nibble = |start: usize, at: usize| bits(start + index / 2 * 32 + at, index % 2 * 4, 15);
        let shared_pair = |start: usize, at: usize| bits(start + index / 4 * 32 + at, index % 4 * 2, 3);
        let whole = |scale: f32, offset: f32, levels| Levels { levels, scales: [scale; 2], offsets: [offset; 2] };
        let halves = |scale: &dyn Fn(usize) -> f32, levels| Levels {
            levels,
            scales: from_fn(|at| scale(2 * index + at)),
            offsets: [0.0; 2],
        };
        match self {
            Self::F32 | Self::F16 | Self::Bf16 => unreachable!("floats are not stored in blocks"),
            Self::Q4_0 => whole(half(0), 0.0, from_fn(|at| nibble(2, at) - 8)),
            Self::Q4_1 => whole(half(0), half(2), from_fn(|at| nibble(4, at))),
            Self::Q5_0 => whole(half(0), 0.0, from_fn(|at| nibble(6, at) + fifth(2, at) - 16)),
            Self::Q5_1 => whole(half(0), half(2), from_fn(|at| nibble(8, at) + fifth(4, at))),
            Self::Q8_0 => whole(half(0), 0.0, from_fn(|at| group[2 + at] as i8)),
            Self::Iq4Nl => whole(half(0), 0.0, from_fn(|at| IQ4_LEVELS[nibble(2, at) as usize])),
            Self::Mxfp4 => whole(half_of_e8m0(group[0]), 0.0, from_fn(|at| DOUBLED_FP4[nibble(1, at) as usize])),
            Self::Iq4Xs => {
                let scale = bits(4 + index / 2, index % 2 * 4, 15) + (bits(2 + index / 4, index % 4 * 2, 3) << 4) - 32;
                whole(half(0) * f32::from(scale), 0.0, from_fn(|at| IQ4_LEVELS[nibble(8 + 16 * index, at) as usize]))
            }
            Self::Q2K => Levels {
                offsets: from_fn(|at| -half(82) * f32::from(bits(2 * index + at, 4, 15))),
                ..halves(&|part| half(80) * f32::from(bits(part, 0, 15)), from_fn(|at| shared_pair(16, at)))
            },
            Self::Q3K => {
                let scale = |part: usize| {
                    bits(96 + part % 8, part / 8 * 4, 15) + (bits(104 + part % 4, part / 4 * 2, 3) << 4) - 32
                };
                halves(
                    &|part| half(108) * f32::from(scale(part)),
                    from_fn(|at| shared_pair(32, at) + 4 * bits(at, index, 1) - 4),
                )
            }
            Self::Q4K | Self::Q5K => {
                // Eight scales and eight offsets of six bits each, in twelve bytes.
                let six_bits = |which: usize| match index {
                    0..4 => bits(4 + 4 * which + index, 0, 63),
                    _ => bits(8 + index, 4 * which, 15) + (bits(4 * which + index, 6, 3) << 4),
                };
                let level = |at| {
                    if self == Self::Q4K {
                        shared_nibble(16, at)
                    } else {
                        shared_nibble(48, at) + (bits(16 + at, index, 1) << 4)
                    }
                };
                whole(half(0) * f32::from(six_bits(0)), -half(2) * f32::from(six_bits(1)), from_fn(level))
            }
            Self::Q6K => {
                let low = |at: usize| bits(index / 4 * 64 + index % 2 * 32 + at, index % 4 / 2 * 4, 15);
                halves(
                    &|part| half(208) * f32::from(group[192 + part] as i8),
                    from_fn(|at| low(at) + (shared_pair(128, at) << 4) - 32),
                )
            }
        }
    }
}

/// Half of a scale that is stored as its exponent alone.
pub fn half_of_e8m0(exponent: u8) -> f32 {
    f64::from_bits((u64::from(exponent) + 1023 - 128) << 52) as f32
}

#[cfg(test)]
mod tests {
    use aloft_testkit::{fixture, read_json};
    use serde_json::{Value, from_value};

    use super::*;

    #[test]
    fn every_quantized_kind_decodes_as_ggml_decodes_it() {
        let blocks = read_json::<Value>(&fixture("ggml.json"))["blocks"].take();
        assert_eq!(blocks.as_array().unwrap().len(), 13);
        for block in blocks.as_array().unwrap() {
            let kind = Kind::from_ggml(block["type"].as_u64().unwrap() as u32).unwrap();
            let (bytes, expected): (Vec<u8>, Vec<f32>) =
                (from_value(block["bytes"].clone()).unwrap(), from_value(block["values"].clone()).unwrap());
            assert_eq!(kind.group(), (expected.len(), bytes.len()));
            assert!(
                kind.values(&bytes)
                    .iter()
                    .zip(expected)
                    .all(|(ours, theirs)| (ours - theirs).abs() <= theirs.abs() * 2e-5),
                "{kind:?}"
            );
        }
    }
}
