//! Compiling on a stack that is deep enough.

use std::thread;

use aloft_types::{ApiError, ErrorKind};

/// llguidance recurses along `$ref`s and properties. This is enough for the largest schema that is let in.
pub const STACK_BYTES: usize = 256 << 20;

pub fn on_deep_stack<T: Send>(job: impl FnOnce() -> Result<T, ApiError> + Send) -> Result<T, ApiError> {
    let outcome = thread::scope(|scope| {
        thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, job).ok()?.join().ok()
    });
    outcome.unwrap_or_else(|| Err(ApiError::new(ErrorKind::Internal, "the grammar compiler failed on this request")))
}
