//! How each of a model's matrices is held at a precision.

use aloft_types::Precision;
use aloft_types::arithmetic::Encoding;

use super::{Architecture, Linear, Role};

/// What `q4` may take, on average.
const Q4_BITS: f64 = 5.5;
/// Where `q4` spends what its 4-bit blocks leave, in turn, skipping what does not fit. The MLP's output
/// loses most by rounding, since its inputs have the largest outliers.
const WIDENINGS: [(Role, Encoding); 5] = [
    (Role::MlpOutput, Encoding::Q5),
    (Role::Attention, Encoding::Q5),
    (Role::Logits, Encoding::Q5),
    (Role::Logits, Encoding::Q6Halves),
    (Role::Logits, Encoding::Q8),
];

pub struct Encodings {
    precision: Precision,
    is_prequantized: bool,
    widened: Vec<(Role, Encoding)>,
}

impl Encodings {
    pub fn new(architecture: &Architecture, precision: Precision) -> Self {
        let mut encodings =
            Self { precision, is_prequantized: architecture.storage.scheme.is_some(), widened: Vec::new() };
        if precision == Precision::Q4 {
            let room = Q4_BITS / 8.0 * architecture.parameters() as f64 - architecture.vector_bytes() as f64;
            let linears = architecture.linears();
            for widening in WIDENINGS {
                encodings.widened.push(widening);
                if encodings.bytes(&linears) as f64 > room {
                    encodings.widened.pop();
                }
            }
        }
        encodings
    }

    /// A matrix that safetensors hold in fewer bits stays so, since more would add nothing.
    pub fn of(&self, linear: &Linear) -> Encoding {
        let wanted = self.wanted(linear);
        let may_keep = self.is_prequantized && wanted.block_bytes() <= Encoding::Q8.block_bytes();
        if may_keep && linear.stored.block_bytes() <= wanted.block_bytes() { linear.stored } else { wanted }
    }

    fn wanted(&self, linear: &Linear) -> Encoding {
        match (self.precision, linear.role) {
            (_, Role::Exact) | (Precision::F32, _) => Encoding::F32,
            (Precision::Bf16, _) => Encoding::Bf16,
            (Precision::Q8, _) => Encoding::Q8,
            (Precision::Stored, _) => linear.stored,
            (Precision::Q4, role) => {
                self.widened.iter().rfind(|(widened, _)| *widened == role).map_or(Encoding::Q4, |&(_, wider)| wider)
            }
        }
    }

    pub(crate) fn bytes(&self, linears: &[&Linear]) -> u64 {
        linears.iter().map(|linear| linear.bytes(self.of(linear))).sum()
    }
}
