//! Replaying traffic on a simulated fleet, under aloft's own policy and under others.

pub(crate) mod bound;
pub(crate) mod capacity;
mod cloud;
pub(crate) mod engine;
mod events;
mod policy;
mod results;
mod sampling;
pub(crate) mod setting;
mod spot;
mod threshold;
mod worker;
mod world;

pub use policy::Policy;
pub(crate) use policy::{both, under_aloft};
pub use results::{Bill, FallbackBill, ModelRun, Run, Sample};
pub use setting::Setting;
