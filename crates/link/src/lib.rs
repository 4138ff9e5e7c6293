//! The WebSocket between a gateway and a worker. The worker dials, so its machine needs no open port.
//!
//! The version travels in an HTTP header, where any two versions can read it. After the upgrade the
//! gateway sends a `Welcome` and the worker a `Hello`, and each lists its capabilities; then commands go one way and messages the other.

mod handshake;
mod socket;

pub use handshake::{DialError, Introduction, accept_key, choose_tls_provider, dial};
pub use socket::{Broken, HEARTBEAT, Socket};

/// Where a gateway takes workers.
pub const LINK_PATH: &str = "/fleet/link";
/// Where it hands out model files, as `/DIGEST/OFFSET`.
pub const FILES_PATH: &str = "/fleet/files";
