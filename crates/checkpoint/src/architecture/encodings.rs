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
    widened: Vec<(Role, Encoding)>,
}

impl Encodings {
    pub fn new(architecture: &Architecture, precision: Precision) -> Self {
        let mut encodings = Self { precision, widened: Vec::new() };
        let most_bytes = Q4_BITS / 8.0 * architecture.parameters() as f64;
        for widening in WIDENINGS.into_iter().filter(|_| precision == Precision::Q4) {
            encodings.widened.push(widening);
            if encodings.bytes(architecture) as f64 > most_bytes {
                encodings.widened.pop();
            }
        }
        encodings
    }

    pub fn of(&self, linear: &Linear) -> Encoding {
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

    /// Of all the weights.
    pub fn bytes(&self, architecture: &Architecture) -> u64 {
        let matrices = architecture.linears().into_iter().map(|linear| linear.bytes(self.of(linear)));
        matrices.sum::<u64>() + architecture.vector_bytes()
    }
}
