//! The Hugging Face hub, through the cache that its own clients use.
//!
//! A file appears in a snapshot only once it is whole and checked, and the cache is always asked
//! before the network. So a model that was fetched once starts offline, at the same commit.

pub(crate) mod download;
mod remote;
mod settings;
mod snapshot;

pub use settings::Hub;
pub(crate) use settings::caches;
pub(crate) use snapshot::Snapshot;
