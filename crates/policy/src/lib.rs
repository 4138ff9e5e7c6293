//! Whether a request may run, where, and on how many machines.
//!
//! These are plain state machines: they do no I/O, and are handed the time.

mod account;
mod backoff;
mod bucket;
pub mod fleet;
mod pace;
mod queue;
mod servers;
mod spending;

pub use account::{Account, Estimate, Reservation};
pub use bucket::Allowance;
pub use queue::{Permit, Queue, Size};
pub use servers::Servers;
pub use spending::{Alert, BudgetState};
