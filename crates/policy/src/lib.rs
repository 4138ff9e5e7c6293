//! Whether a request may run. These are plain state machines: they do no I/O, and are handed the time.

mod account;
mod bucket;
mod pace;
mod queue;
mod spending;

pub use account::{Account, Estimate, Reservation};
pub use bucket::Allowance;
pub use queue::{Queue, Size, Ticket};
pub use spending::{Alert, Standing};
