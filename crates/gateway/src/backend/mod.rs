//! Who answers for a model: workers that run it, or another server.

mod any;
mod native;
mod request;
mod tokenizer;
mod upstream;

pub use any::{Backend, Prepared, Work};
pub use native::{ModelInfo, NativeModel};
pub use request::{BackendRequest, Context, Fault, Retry, Settlement};
pub use upstream::{Hosts, Proxy, Upstream, UpstreamClient};
