//! Memory held by finished answers that their clients have yet to read.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use aloft_types::{ApiError, ErrorKind};

const MAX_BYTES: usize = 256 << 20;

/// One workload's.
#[derive(Default, Clone)]
pub struct SendBufferBudget(Arc<AtomicUsize>);

/// Counts for as long as it lives.
pub struct UnsentBytes {
    total: Arc<AtomicUsize>,
    bytes: usize,
}

impl SendBufferBudget {
    pub fn check(&self) -> Result<(), ApiError> {
        if self.0.load(Relaxed) > MAX_BYTES {
            let message = format!("this workload's clients have over {} MiB of replies still to read", MAX_BYTES >> 20);
            return Err(ApiError::retryable(ErrorKind::QueueFull, message));
        }
        Ok(())
    }

    pub fn hold(&self, bytes: usize) -> UnsentBytes {
        self.0.fetch_add(bytes, Relaxed);
        UnsentBytes { total: Arc::clone(&self.0), bytes }
    }
}

impl Drop for UnsentBytes {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Relaxed);
    }
}
