//! `models.toml`, read into settings that need no more checking.

mod adapters;
mod engines;
mod error;
mod file;
mod models;
mod names;
mod pools;
mod providers;
mod registry;
mod sampling;
mod schedule;
mod sections;
mod server;
mod source;
mod storage;
mod table;
mod upstream_access;
mod upstreams;
mod values;
mod workloads;

pub use adapters::Adapter;
pub use engines::Engine;
pub use error::{Error, Problem};
pub use file::{guess_data_dir, read_text};
pub use models::{Model, QUEUE_TIMEOUT_WITH_FALLBACK, TemplateFile};
pub use names::Split;
pub use pools::Fleet;
pub use registry::{Cache, Registry};
pub use schedule::parse_window;
pub use server::{SecretUrl, Server, Tls, Tracing};
pub use source::parse_source;
pub use storage::{Batches, Responses, SharedStorage};
pub use upstream_access::{Parameter, ParameterValue};
pub use upstreams::{HourlyServer, Price, Upstream, UpstreamKind};
pub use values::{parse_address, parse_bytes, parse_duration, parse_name, parse_rate, parse_url};
