//! Models that aloft's workers run, on its own engine or on a managed one.
//!
//! Workers see tokens, so templates, tokenizing and text are here. Only a request whose text aloft cannot handle is
//! `rendered` by its engine.

mod admission;
mod choice;
mod failover;
mod model;
mod prompt;
mod rendered;
mod rendered_choice;
mod run;
mod token_choice;
mod tokenizer;

pub use model::{ModelInfo, NativeModel};
