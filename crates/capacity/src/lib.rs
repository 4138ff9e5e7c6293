//! How many machines some traffic needs: measured on a server, simulated on a fleet, and priced.
//!
//! Times are seconds, as `f64`, unless their names say otherwise.

pub mod advice;
mod fallback;
mod fields;
pub mod html;
mod latency;
pub mod load;
mod models;
mod objective;
mod outcome;
pub mod plan;
mod profile;
mod scenario;
pub mod simulate;
pub mod tables;
pub mod traffic;

pub use fallback::Fallback;
pub use latency::{LatencyRecorder, Spread, Summary};
pub use models::{MAX_MODELS, ModelSpec, ProfileChoice};
pub use objective::Objective;
pub use outcome::Outcome;
pub use profile::Profile;
pub use scenario::{Background, ModelFiles, Offer, Scenario};
