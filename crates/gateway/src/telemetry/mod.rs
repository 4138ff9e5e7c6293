//! What the gateway tells monitoring systems: Prometheus metrics, and OpenTelemetry traces.

mod gauges;
mod metrics;
mod traces;

pub use metrics::Metrics;
pub use traces::{Trace, Traces};
