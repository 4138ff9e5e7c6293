//! Models that another OpenAI-compatible server answers for.

mod client;
mod fault;
mod host;
mod model;
mod proxy;
mod queue;
mod tokenize;
mod transport;
mod trial;

pub use client::UpstreamClient;
pub use host::Hosts;
pub use model::Upstream;
pub use proxy::Proxy;
