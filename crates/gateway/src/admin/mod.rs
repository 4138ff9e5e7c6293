//! What an operator asks of a running gateway: its status, its metrics, and reloads.

mod gauges;
mod reload;
mod state;
mod status;
mod swap;

pub use gauges::scrape_standby;
pub use state::Admin;
