//! Which replica a request goes to, and when it is better off on another.

mod adapters;
mod choice;
mod load;
mod report;
mod state;

pub use state::{RequestId, Route, RouteRequest, Router};
