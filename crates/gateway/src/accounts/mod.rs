//! Who is asking: workloads, their keys, and what each may still use.

mod admin;
mod keys;
mod workload;

pub use admin::{AdminCall, NewKey, NewOverride};
pub use keys::{Accounts, Caller, new_secret};
pub use workload::WorkloadState;
