//! The API's formats. Each turns a body into the one [`aloft_types::Request`], and the one event
//! stream into a reply. A body that is bound for an upstream stays as it is.

pub mod admin;
pub mod anthropic;
pub mod batch;
mod blocks;
mod content;
mod envelope;
mod field;
pub mod managed;
pub mod openai;
mod render;
pub mod responses;
mod retrieval;
mod settings;
mod size;
mod tools;
mod translate;
pub mod upstream;

pub use envelope::{Endpoint, Envelope};
pub use render::{Frame, Heading, Render};
pub use size::{least_parsed_bytes, parsed_bytes};
