//! How closely a model at one precision agrees with a reference, and how fast it is.
//!
//! The reference answers each prompt. Every model is then led through those same answers, so that one
//! early difference does not make all that follows incomparable. Only one model is in memory at a time.

mod agreement;
mod cases;
mod trial;

pub use agreement::Agreement;
pub use cases::{Case, parse_cases, sample_cases};
pub use trial::{Outcome, Reference, Subject};
