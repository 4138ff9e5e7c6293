//! The gateway's own memory and CPU, shared among workloads so that none can take them from another.

mod cpu;
mod memory;
mod share;

pub use cpu::{Cpu, HangUp};
pub use memory::{Held, Hold, MemoryBudget};
pub use share::{Resources, Share};
