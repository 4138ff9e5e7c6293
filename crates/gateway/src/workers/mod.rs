//! The links to workers, and the router that chooses among them.
//!
//! A step's tokens go from a link to their requests under that link's own lock. The router's lock is taken only to
//! choose a replica, and while a prompt is prefilled. Planning takes neither.

mod adapter_files;
mod attempt;
mod link;
mod routing;
mod session;

pub use attempt::{Assignment, Attempt, InFlight};
pub use link::Delivery;
pub use routing::{Routing, Workers};
pub use session::Session;
