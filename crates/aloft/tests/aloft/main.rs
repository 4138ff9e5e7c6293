//! The program as users run it, and the engine on real weights.

mod accounts;
mod cli;
mod cost;
mod process;
mod reference;
mod same_bits;
