//! The gateway's own memory, CPU and ledger, shared among workloads so that none can take them from another.

mod cpu;
mod ledger_window;
mod memory;
mod share;

pub use cpu::{Cpu, HangUp};
pub use memory::{Held, Hold, MemoryBudget};
pub use share::{Resources, Share};
