//! Whether a request may run: its workload's limits and budget, and its model's queue.

mod account;
mod bucket;
mod queue;
mod speed;
mod spending;

pub use account::{Account, Estimate, Reservation};
pub use bucket::Allowance;
pub use queue::{Admitted, Arrival, Patience, Permit, Queue, Size};
pub use spending::{Alert, BudgetState};
