//! The controller, joined to the world: the router on one side, and workers and providers on the other.

mod boot;
mod data_plane;
mod handle;
mod measurements;
mod plane;
mod registry;
mod stats_window;
mod status;
mod tick;
mod version;
mod workers;

pub use data_plane::{DataPlane, Host, LinkActivity, Observer, WorkerLink};
pub use handle::ControlHandle;
pub use measurements::pool_measurements;
pub use plane::ControlPlane;
pub use registry::Desired;
pub use version::Version;
pub use workers::{JoinRequest, LinkId, WorkerEvent};
