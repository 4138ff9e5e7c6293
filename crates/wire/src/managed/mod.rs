//! Requests that a managed engine renders and parses itself.

mod media;
mod request;
mod schemas;
mod transcript;

pub use request::{Rendered, without_cap, without_tool_images};
pub use schemas::Schema;
pub use transcript::{Diverged, Transcript};
