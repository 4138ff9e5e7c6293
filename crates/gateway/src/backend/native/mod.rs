//! Models that aloft's workers run. Workers see only tokens, so templates, tokenizing and text are here.

mod admission;
mod choice;
mod failover;
mod model;
mod prompt;
mod run;

pub use model::{ModelInfo, NativeModel};
