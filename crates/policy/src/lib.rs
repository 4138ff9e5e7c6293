//! Whether a request may run, where, and on how many machines.
//!
//! These are plain state machines: they do no I/O, and are handed the time.

mod account;
mod bucket;
pub mod fleet;
mod pace;
mod queue;
mod spending;

pub use account::{Account, Estimate, Reservation};
pub use bucket::Allowance;
pub use queue::{Queue, Size, Ticket};
pub use spending::{Alert, Standing};
