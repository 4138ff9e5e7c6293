//! Models that another OpenAI-compatible server answers for.

mod model;
mod proxy;

pub use model::Upstream;
pub use proxy::Proxy;
