//! What the gateway tells the outside: Prometheus metrics, OpenTelemetry traces, and messages for people.

mod metrics;
mod notify;
mod observer;
mod traces;

pub use metrics::{LinkMetrics, Metrics, register};
pub use notify::Notifier;
pub use observer::{FleetObserver, announce_ledger_failures, announce_outages};
pub use traces::{Trace, TraceOutcome, Traces};
