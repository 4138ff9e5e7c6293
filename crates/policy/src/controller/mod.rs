//! Which machines to have, and which models to load on each.
//!
//! The caller reports what has happened to machines. A few times a second it passes on the router's report, calls
//! [`Controller::tick`], gives the router a new table, and then carries out the [`Action`]s. Models and pools are
//! known by their place in a list. `tuning.rs` has the control law.

mod batches;
mod bursts;
mod changes;
mod demand;
mod forecast;
mod headroom;
mod lifecycle;
mod machine;
mod market;
mod measurements;
mod observe;
mod placement;
mod plan;
mod planner;
mod pool;
mod publish;
mod scaling;
mod season;
mod service;
mod sharing;
mod state;
mod tick;
mod tuning;
mod upgrades;

pub use machine::{Contract, Machine, MachineCapacity, State};
pub use measurements::PoolMeasurements;
pub use pool::Preemptions;
pub use season::{SEASON_HISTORY, SEASON_SLOT};
pub use service::Service;
pub use state::{Action, BatchBacklog, Controller, Decision};
