//! How many machines some traffic needs: measured on a server, simulated on a fleet, and priced.
//!
//! Times are seconds, as `f64`, unless their names say otherwise.

mod fields;
pub mod html;
pub mod load;
pub mod plan;
mod profile;
mod scenario;
pub mod simulate;
pub mod tables;
mod tally;
pub mod traffic;

pub use profile::Profile;
pub use scenario::{Background, ModelFiles, Objective, Offer, Scenario};
pub use tally::{LatencyRecorder, Outcome, Spread, Summary};
