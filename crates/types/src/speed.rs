//! How fast a model runs on a device.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The time that a model takes over one token, with no other in the batch.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Speed {
    pub per_input_token: Duration,
    pub per_output_token: Duration,
}
