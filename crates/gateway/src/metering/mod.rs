//! What a request used, on its way to its workload's budget, the ledger, the log and the metrics.

mod meter;
mod rows;
mod stats;

pub use meter::{BatchLine, Metering, RequestMeter};
pub use stats::{Drafting, MachineUsage};
