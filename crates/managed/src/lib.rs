//! Managed engines: vLLM, SGLang and llama-server, started and supervised by a worker.
//!
//! To the gateway they look like aloft's own engine: sequences go in, and tokens and device time come out. The
//! `supervisor` keeps one `instance` for each model and group of GPUs. An instance owns the engine's `process`, restarts
//! it when it dies or stalls, and talks to it through that engine's `driver`.

mod busy_clock;
mod client;
mod driver;
mod drivers;
mod engine_log;
mod host;
mod instance;
mod meter;
mod probe;
mod process;
mod progress;
mod session;
mod supervisor;

pub use busy_clock::BusyClock;
pub use host::{AdapterLocator, Gpu, Host, Locator};
pub use supervisor::Engines;
