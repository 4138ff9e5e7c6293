//! How closely a model at one precision agrees with a reference, and how fast it is.
//!
//! The reference answers each prompt. Every model is then led through those same answers, so that one
//! early difference does not make all that follows incomparable. Only one model is in memory at a time.
//!
//! A model behind OpenAI's API cannot be led. Where there is one, the two are compared by their [`Transcript`]s.

mod adapted;
mod agreement;
mod cases;
mod outcome;
mod transcript;
mod trial;

pub use adapted::Adapted;
pub use agreement::Agreement;
pub use cases::{Case, pairs, parse_cases, sample_cases};
pub use outcome::Outcome;
pub use transcript::Transcript;
pub use trial::{Reference, Subject};
