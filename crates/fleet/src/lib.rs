//! Where machines come from, what each can hold, and the reconciler that leaves none forgotten.

mod command;
mod lister;
mod process;
mod provider;
mod reconciler;
mod rental;
mod sizing;

pub use provider::{Instance, Site, list};
pub use reconciler::{News, Reconciler};
pub use sizing::{Fits, Sizing};
