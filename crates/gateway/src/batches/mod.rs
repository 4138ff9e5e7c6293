//! Batches: files of requests, answered in the time that live traffic leaves.
//!
//! Each unfinished batch is one task, and all that it must remember is in the ledger. A line's result is
//! committed with its request's row, so after a crash the line has either both or neither.

mod api;
mod conclusion;
mod input;
mod lanes;
mod line;
mod progress;
mod runner;
mod state;

pub use state::Batches;
