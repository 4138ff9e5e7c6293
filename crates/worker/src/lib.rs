//! Runs models for a gateway: commands come in, messages go out.
//!
//! Each device has a thread, on which all of its models take turns. The device does one step at a time, so no moment
//! of its time is charged twice. A worker in the gateway's own process and a [`remote`] one differ only in transport.
//! Models with a managed engine go to `aloft_managed` instead.

mod adapters;
mod device;
mod device_router;
mod device_timer;
mod grammars;
mod input;
mod interruption;
mod model_manager;
pub mod remote;
mod watchdog;
mod worker;

pub use input::{Loader, MessageSink};
pub use worker::{GpuMonitor, Worker};
