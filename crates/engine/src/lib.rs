//! Runs one model: each step schedules a batch, executes it, and applies the results. There is no network here.

mod engine;
mod forced;
mod generation;
mod mask_wait;
mod output;
mod shares;
mod speculation;
mod speed;
mod step;
mod turns;

pub use engine::Engine;
pub use forced::{Forced, run_forced};
pub use speculation::DraftModel;
pub use speed::measure_speed;
pub use turns::Turns;
