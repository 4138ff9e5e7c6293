//! Tasks that are told to stop together, and are then waited for.

use std::time::Duration;

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

/// How long shutdown waits for workers to let go of cancelled requests, so that their work is billed.
pub const STOP_WAIT: Duration = Duration::from_secs(5);

#[derive(Clone, Default)]
pub struct TaskGroup {
    stop: CancellationToken,
    tracker: TaskTracker,
}

/// The group waits for this to be dropped.
pub struct Membership {
    /// A child of the group's, so that polling it takes no lock that other members share.
    stop: CancellationToken,
    _token: TaskTrackerToken,
}

impl TaskGroup {
    /// The task is dropped when the group stops.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tracker.spawn(self.stop.child_token().run_until_cancelled_owned(task));
    }

    /// For work that must end itself in good order.
    pub fn join(&self) -> Membership {
        Membership { stop: self.stop.child_token(), _token: self.tracker.token() }
    }

    /// Completes once every member has ended.
    pub async fn stop(&self) {
        self.stop.cancel();
        self.tracker.close();
        self.tracker.wait().await;
    }
}

impl Membership {
    pub async fn stopping(&self) {
        self.stop.cancelled().await;
    }
}
