//! The real gateway and the real worker over loopback HTTP, with a scripted model.

mod batching;
mod budgets;
mod cache;
mod harness;
mod keys;
mod ledger;
mod priorities;
mod text;
mod upstreams;
mod wire;
mod workers;
