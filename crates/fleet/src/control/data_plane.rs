//! What the control plane asks of the gateway around it. None of these calls may wait.

use std::sync::Arc;
use std::time::Duration;

use aloft_ledger::Machine;
use aloft_policy::{LoadReport, MachineId, RoutingTable, StepLog};
use aloft_types::protocol::{Hello, Replica};
use aloft_types::{GpuReading, WorkerStats};
use aloft_wire::admin::BootPhases;
use jiff::Timestamp;

/// The router.
pub trait DataPlane: Send + Sync {
    fn report(&self, now: Timestamp) -> LoadReport;

    fn follow(&self, now: Timestamp, table: Arc<RoutingTable>);
}

/// The metrics, and the people who are to be told.
pub trait Observer: Send {
    fn count_decision(&self, action: &str);

    fn count_tick(&self, time: Duration);

    fn count_boot(&self, pool: &str, phases: BootPhases);

    fn notify(&self, text: &str);
}

/// The connection to one worker.
pub trait WorkerLink: Send + Sync {
    fn set_replicas(&self, replicas: Vec<Replica>);

    /// Requests that start from now on are billed to `host`.
    fn set_host(&self, host: Arc<Host>);

    /// What the worker has done since the last call.
    fn take_activity(&self) -> LinkActivity;

    /// Tells the worker to stop, and hands its sequences back to their requests.
    fn shut_down(&self);
}

/// What a request needs to know of the machine that it ran on.
pub struct Host {
    pub id: MachineId,
    /// What its time is charged to. A change of price starts a new one.
    pub bill: Machine,
    pub hello: Hello,
}

#[derive(Default)]
pub struct LinkActivity {
    pub steps: StepLog,
    pub stats: Option<WorkerStats>,
    pub gpus: Option<Vec<GpuReading>>,
}
