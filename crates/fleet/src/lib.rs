//! The control plane: it places models on machines, rents and ends those machines, and leaves none forgotten.
//!
//! It runs on a thread of its own. Requests meet it only through the routing table that it publishes.

mod audit;
mod control;
mod lister;
mod pool_driver;
pub mod provider;
mod reconciler;
mod rental;
mod sized_model;
mod sizing;

pub use audit::{Finding, audit};
pub use control::{
    ControlHandle, ControlPlane, DataPlane, Desired, Host, JoinRequest, LinkActivity, LinkId, Observer, Version,
    WorkerEvent, WorkerLink, pool_measurements,
};
pub use provider::{DeploymentInfo, ProviderFactory};
pub use sized_model::{Description, SizedModel, engine_demand};
pub use sizing::{Sizing, allot};
