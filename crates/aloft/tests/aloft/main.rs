//! The program as users run it, and the engine on real weights.

mod cli;
mod process;
mod reference;
mod same_bits;
