//! Who is asking: workloads, their keys, and what each may still use.

mod admin;
mod keys;
mod send_buffer;
mod workload;

pub use admin::{AdminCall, NewKey, NewOverride};
pub use keys::{Accounts, Caller, new_secret};
pub use send_buffer::{SendBufferBudget, UnsentBytes};
pub use workload::WorkloadState;
