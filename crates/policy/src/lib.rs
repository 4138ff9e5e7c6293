//! Whether a request may run, where, and on how many machines.
//!
//! These are plain state machines: they do no I/O, and are handed the time.
//!
//! The [`Controller`] decides which machines to have and which models to load on each, and publishes a
//! [`RoutingTable`]. The [`Router`] chooses a replica from that table for each request, and sends the controller a
//! [`LoadReport`]. Those two types are all that pass between them, so they can run on different threads.

mod admission;
mod backoff;
mod busy_time;
mod controller;
mod fleet;
mod health;
mod load_report;
pub mod memory;
mod ratio;
mod rollout;
mod router;
mod routing_table;
mod servers;
mod slots;
mod throughput;
mod time;

pub use admission::{
    Account, Admitted, Alert, Allowance, Arrival, BudgetState, Estimate, Patience, Permit, Queue, Reservation, Size,
};
pub use busy_time::{BusyTime, Stay};
pub use controller::{
    Action, BatchBacklog, Contract, Controller, Decision, Machine, MachineCapacity, PoolMeasurements, Preemptions,
    SEASON_HISTORY, SEASON_SLOT, Service, State,
};
pub use fleet::{Fleet, FleetAction};
pub use health::{FaultSource, Health};
pub use load_report::{LoadReport, StepLog};
pub use rollout::{ArmChange, ArmHealth};
pub use router::{Overflow, RequestId, Route, RouteRequest, Router, Unrouted};
pub use routing_table::{Coverage, MachineId, ReplicaId, RoutingTable};
pub use servers::Servers;
pub use slots::{Slots, Ticket};
pub use time::since;
