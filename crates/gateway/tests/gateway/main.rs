//! The real gateway and the real worker over loopback HTTP, with a scripted model.

mod batches;
mod batching;
mod budgets;
mod cache;
mod files;
mod harness;
mod health;
mod isolation;
mod keys;
mod ledger;
mod memory;
mod messages;
mod priorities;
mod remote;
mod responses;
mod room;
mod surface;
mod telemetry;
mod text;
mod tools;
mod upstream_costs;
mod upstream_faults;
mod upstream_requests;
mod upstreams;
mod wire;
mod workers;
