//! The control plane's thread, and the way to reach it.
//!
//! A plan may take milliseconds. On a thread of its own it delays no token, as it would on the async runtime.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use aloft_ledger::{Ledger, Recorder};
use aloft_policy::{Controller, Coverage, RoutingTable};
use aloft_types::{ApiError, ErrorKind, Pool};
use jiff::Timestamp;
use tokio::sync::mpsc::unbounded_channel;
use tokio::sync::{Notify, oneshot, watch};

use super::data_plane::{DataPlane, Observer};
use super::plane::ControlPlane;
use crate::provider::{DeploymentInfo, ProviderFactory};
use crate::reconciler::Reconciler;

const TICK: Duration = Duration::from_millis(250);
/// A change brings the next tick forward, but no closer to the last than this.
const LEAST_TICK: Duration = Duration::from_millis(5);

type Call = Box<dyn FnOnce(&mut ControlPlane) + Send>;

enum Order {
    Now(Call),
    AfterTick(Call),
    Stop,
}

/// Calls are carried out in the order in which they were made.
#[derive(Clone)]
pub struct ControlHandle {
    orders: Sender<Order>,
    table: watch::Receiver<Arc<RoutingTable>>,
    reconciler: Arc<Reconciler>,
    pub(super) ledger: Ledger,
    pub(super) started_at: Timestamp,
    pub(super) has_measured: Arc<Notify>,
}

/// Stops the thread when the runtime that it relies on ends.
struct StopOnDrop(ControlHandle);

impl ControlHandle {
    /// Takes over the machines that an earlier gateway left. Nothing is decided until [`Self::begin`].
    pub async fn start(
        pools: &[Pool],
        deployment: DeploymentInfo,
        providers: ProviderFactory,
        ledger: &Ledger,
        recorder: Recorder,
        data_plane: Arc<dyn DataPlane>,
        observer: Box<dyn Observer>,
    ) -> Result<Self, String> {
        let (sender, mut events) = unbounded_channel();
        let unreadable = |error| format!("cannot read the ledger: {error}");
        let stored = ledger.measurements().await.map_err(unreadable)?;
        let reconciler = Reconciler::start(pools, deployment, providers, ledger, &recorder, sender).await;
        let reconciler = Arc::new(reconciler.map_err(unreadable)?);
        let now = Timestamp::now();
        let mut plane = ControlPlane {
            controller: Controller::new(Vec::new(), Vec::new(), None, fastrand::u32(..), now),
            reconciler: Arc::clone(&reconciler),
            data_plane,
            table: watch::Sender::default(),
            recorder,
            observer,
            is_deciding: false,
            pools: pools.to_vec(),
            listed_pools: Vec::new(),
            latest_hosts: Default::default(),
            settings: Default::default(),
            versions: Vec::new(),
            connections: Default::default(),
            connections_made: 0,
            instances: Default::default(),
            bills: Default::default(),
            boots: Default::default(),
            boot_phases: Default::default(),
            stored,
            has_measured: Arc::default(),
            orphans: Vec::new(),
            decisions: Default::default(),
            other_machines: Box::new(|_| Vec::new()),
            audited_until: now,
        };
        plane.update_pools(now);
        // Inherited machines must be known before their workers dial, and before anything is launched.
        while let Ok(event) = events.try_recv() {
            plane.handle_provider_event(now, event);
        }

        let (orders, inbox) = mpsc::channel();
        let handle = Self {
            orders,
            table: plane.table.subscribe(),
            reconciler,
            ledger: ledger.clone(),
            started_at: now,
            has_measured: Arc::clone(&plane.has_measured),
        };
        let runtime = tokio::runtime::Handle::current();
        let thread = std::thread::Builder::new().name("control".into()).spawn(move || {
            // The reconciler starts tasks.
            let _runtime = runtime.enter();
            run(plane, &inbox);
        });
        thread.map_err(|error| format!("cannot start the control plane: {error}"))?;
        tokio::spawn(handle.clone().keep_saving_measurements());
        let listener = StopOnDrop(handle.clone());
        tokio::spawn(async move {
            let listener = &listener;
            while let Some(event) = events.recv().await {
                listener.0.tell(|plane| plane.handle_provider_event(Timestamp::now(), event));
            }
        });
        Ok(handle)
    }

    /// Decisions begin. The embedded worker should have joined, or a machine might be rented in its place.
    pub async fn begin(&self) -> Result<(), ApiError> {
        self.tell(|plane| plane.is_deciding = true);
        self.ask_after_tick(|_| ()).await
    }

    /// Stops deciding, and ends the machines that are not to outlive the gateway.
    pub async fn close(&self, has_lost_leadership: bool) {
        if !has_lost_leadership {
            self.save_measurements().await;
        }
        self.tell(|plane| plane.is_deciding = false);
        let _ = self.ask_after_tick(|_| ()).await;
        let left = self.reconciler.close(has_lost_leadership).await;
        if !left.is_empty() {
            let machines = left.join(", ");
            tracing::warn!(
                machines,
                "these are left for the next gateway to adopt, and end themselves after their orphan_timeout"
            );
        }
    }

    /// It never waits.
    pub fn tell(&self, call: impl FnOnce(&mut ControlPlane) + Send + 'static) {
        let _ = self.orders.send(Order::Now(Box::new(call)));
    }

    pub async fn ask<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut ControlPlane) -> T + Send + 'static,
    ) -> Result<T, ApiError> {
        self.call(Order::Now, call).await
    }

    /// Brings the next tick forward, and asks once its table is published.
    pub async fn ask_after_tick<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut ControlPlane) -> T + Send + 'static,
    ) -> Result<T, ApiError> {
        self.call(Order::AfterTick, call).await
    }

    /// Brings the next tick forward.
    pub fn hurry(&self) {
        let _ = self.orders.send(Order::AfterTick(Box::new(|_| ())));
    }

    /// As of the latest tick.
    pub fn coverage(&self, model: usize) -> Coverage {
        self.table.borrow().coverage(model)
    }

    /// Completes after the next tick.
    pub async fn next_tick(&self) -> Result<(), ApiError> {
        let mut table = self.table.clone();
        table.mark_unchanged();
        table.changed().await.map_err(|_| stopped())
    }

    async fn call<T: Send + 'static>(
        &self,
        when: fn(Call) -> Order,
        call: impl FnOnce(&mut ControlPlane) -> T + Send + 'static,
    ) -> Result<T, ApiError> {
        let (reply, replied) = oneshot::channel();
        let _ = self.orders.send(when(Box::new(move |plane| _ = reply.send(call(plane)))));
        replied.await.map_err(|_| stopped())
    }
}

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        let _ = self.0.orders.send(Order::Stop);
    }
}

fn run(mut plane: ControlPlane, inbox: &Receiver<Order>) {
    let mut ticked_at = Instant::now();
    let mut awaits_router = false;
    let mut after_tick: Vec<Call> = Vec::new();
    loop {
        let is_urgent = awaits_router || plane.controller.is_table_stale() || !after_tick.is_empty();
        let interval = if is_urgent { LEAST_TICK } else { TICK };
        let Some(wait) = interval.checked_sub(ticked_at.elapsed()) else {
            let started = Instant::now();
            plane.tick(Timestamp::now());
            plane.observer.count_tick(started.elapsed());
            for call in after_tick.drain(..) {
                call(&mut plane);
            }
            awaits_router = plane.controller.awaits_router();
            ticked_at = Instant::now();
            continue;
        };
        match inbox.recv_timeout(wait) {
            Ok(Order::Now(call)) => call(&mut plane),
            Ok(Order::AfterTick(call)) => after_tick.push(call),
            Ok(Order::Stop) | Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => {}
        }
    }
}

fn stopped() -> ApiError {
    ApiError::new(ErrorKind::Internal, "the control plane has stopped; the gateway's log says why")
}
