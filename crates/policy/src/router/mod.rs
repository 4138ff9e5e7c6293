//! Which replica a request goes to, and when it is better off on another.

mod adapters;
mod choice;
mod load;
mod overflow;
mod report;
mod state;

pub use state::{Overflow, RequestId, Route, RouteRequest, Router, Unrouted};
