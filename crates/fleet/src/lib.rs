//! Where machines come from, what each can hold, and the reconciler that leaves none forgotten.

mod lister;
pub mod provider;
mod reconciler;
mod rental;
mod sizing;

pub use provider::{DeploymentInfo, ProviderFactory};
pub use reconciler::{ProviderEvent, Reconciler};
pub use sizing::{DeviceSize, Fits, Sizing};
