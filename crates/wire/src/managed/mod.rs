//! Requests that a managed engine renders and parses itself.

mod media;
mod request;
mod transcript;

pub use request::{Rendered, without_cap};
pub use transcript::{Diverged, Transcript};
