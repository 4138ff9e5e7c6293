//! Runs one model: each step schedules a batch, executes it, and applies the results. There is no network here.

mod engine;
mod generation;
mod output;
mod speed;

pub use engine::Engine;
pub use speed::measure_speed;
