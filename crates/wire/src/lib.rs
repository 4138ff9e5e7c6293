//! The API's formats. Each turns a body into the one [`aloft_types::Request`], and the one event
//! stream into a reply. A body that is bound for an upstream stays as it is.

pub mod admin;
pub mod anthropic;
pub mod batch;
mod blocks;
mod cl100k;
pub mod cohere;
mod content;
mod encoder;
mod envelope;
mod extensions;
mod field;
pub mod managed;
pub mod openai;
mod render;
pub mod responses;
mod retrieval;
mod settings;
mod size;
mod tags;
pub mod tokenizer;
mod tools;
mod translate;
mod turns;
pub mod upstream;

pub use cl100k::is_openai_embedder;
pub use encoder::Encoder;
pub use envelope::{Dialect, Endpoint, Envelope};
pub use render::{Frame, Heading, Render};
pub use size::{least_parsed_bytes, parsed_bytes};
pub use tags::add_labels;
