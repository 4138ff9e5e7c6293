//! Load tests, against any OpenAI-compatible server.

mod background;
mod calibration;
mod probe;
mod prompts;
mod server;
mod sweep;
mod trial;

pub use server::{Measurement, Server, Target};
pub use sweep::{Limit, Settings, Sweep, sweep};
pub use trial::{Progress, Trial, run};
