//! What an operator asks of a running gateway: its status, its metrics, reloads, advice and reviews.

mod advice;
mod gauges;
mod reload;
mod review;
mod state;
mod status;
mod swap;

pub use advice::{Advice, Adviser};
pub use gauges::scrape_standby;
pub use review::Review;
pub use state::Admin;
