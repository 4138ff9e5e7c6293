//! Which replica a request goes to, and when it is better off on another.

mod adapters;
mod choice;
mod load;
mod overflow;
mod report;
mod state;

pub use overflow::Overflow;
pub use state::{RequestId, Route, RouteRequest, Router, Unrouted};
