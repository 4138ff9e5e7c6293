//! The program as users run it, and the engine on real weights.

mod accounts;
mod cli;
mod cost;
mod failover;
mod fleet;
mod process;
mod reference;
mod rentals;
mod same_bits;
