//! The program as users run it, and the engine on real weights.

mod accounts;
mod adapters;
mod advice;
mod batches;
mod capacity;
mod cli;
mod cost;
mod disk;
mod emulated;
mod engines;
mod failover;
mod fleet;
mod gpu;
mod import;
mod month_end;
mod moving;
mod process;
mod reference;
mod reload;
mod rentals;
mod retrieval;
mod same_bits;
mod speculation;
mod standby;
mod upstreams;
mod verify;
