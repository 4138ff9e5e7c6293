//! Keeping what the controller has learnt in the ledger, and giving it to the next gateway's.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use aloft_ledger::TrafficSlot;
use aloft_policy::{PoolMeasurements, Preemptions, SEASON_HISTORY, SEASON_SLOT};
use aloft_types::Pool;
use aloft_types::model::Speed;
use aloft_wire::admin::BootPhases;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::handle::ControlHandle;
use super::plane::{ControlPlane, Stored};
use super::version::Version;

/// The most that a crash loses of speeds and headroom. A boot or a preemption is stored at once.
const SAVE_INTERVAL: Duration = Duration::from_secs(60);
const SAVE_LIMIT: Duration = Duration::from_secs(3);
/// Past traffic is read this much at a time, so that no query is long.
const RECALLED_AT_ONCE: Duration = Duration::from_secs(2 * 3600);

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct OfPool {
    boot: Option<Duration>,
    boot_phases: Option<BootPhases>,
    preemptions: f64,
    machine_seconds: f64,
}

impl ControlPlane {
    /// Gives the controller what is stored for its pools and models. Each is given once, and not over a newer measurement.
    pub(super) fn restore_measurements(&mut self) {
        if self.stored.is_empty() {
            return;
        }
        for (index, pool) in self.pools.iter().enumerate() {
            let subject = pool_subject(pool);
            if let Some(OfPool { boot, boot_phases, preemptions, machine_seconds }) = take(&mut self.stored, &subject) {
                let preemptions = Preemptions { count: preemptions, machine_seconds };
                self.controller.restore_pool(index, PoolMeasurements { boot, preemptions });
                self.boot_phases.extend(boot_phases.map(|phases| (index, phases)));
            }
            for version in self.versions.iter().flatten() {
                if let Some(speed) = take::<Speed>(&mut self.stored, &speed_subject(&subject, version)) {
                    self.controller.restore_speed(index, version.slot, speed);
                }
            }
        }
        for version in self.versions.iter().flatten() {
            if let Some(headroom) = take(&mut self.stored, &headroom_subject(version)) {
                self.controller.restore_headroom(version.slot, headroom);
            }
        }
    }

    fn measurements(&self) -> Vec<(String, String)> {
        let mut all = BTreeMap::new();
        for (index, pool) in self.pools.iter().enumerate() {
            let subject = pool_subject(pool);
            for version in self.versions.iter().flatten() {
                let speed = self.controller.pool_speed(index, version.slot);
                all.extend(speed.map(|speed| (speed_subject(&subject, version), json!(speed))));
            }
            let PoolMeasurements { boot, preemptions } = self.controller.pool_measurements(index);
            let Preemptions { count: preemptions, machine_seconds } = preemptions;
            let boot_phases = self.boot_phases.get(&index).copied();
            all.insert(subject, json!(OfPool { boot, boot_phases, preemptions, machine_seconds }));
        }
        for version in self.versions.iter().flatten() {
            all.insert(headroom_subject(version), json!(self.controller.headroom(version.slot)));
        }
        all.into_iter().map(|(subject, value)| (subject, value.to_string())).collect()
    }

    fn recall_traffic(&mut self, slots: Vec<TrafficSlot>, bases: &BTreeMap<String, String>) {
        for TrafficSlot { model, start, prefill_tokens, decode_tokens } in slots {
            self.controller.recall_traffic(bases.get(&model).unwrap_or(&model), start, prefill_tokens, decode_tokens);
        }
    }
}

impl ControlHandle {
    /// Teaches the controller the traffic from before this gateway started. `bases` has the model that each adapter
    /// runs on, and `background` the workloads that no machine is rented for.
    pub async fn recall_traffic(&self, bases: BTreeMap<String, String>, background: Vec<String>) {
        let (bases, started_at) = (Arc::new(bases), self.started_at);
        let mut end = started_at;
        while end > started_at - SEASON_HISTORY {
            let period = end - RECALLED_AT_ONCE..end;
            end = period.start;
            match self.ledger.traffic(period, SEASON_SLOT, &background).await {
                Ok(slots) if slots.is_empty() => {}
                Ok(slots) => {
                    let bases = Arc::clone(&bases);
                    self.tell(move |plane| plane.recall_traffic(slots, &bases));
                }
                Err(error) => {
                    return tracing::warn!(%error, "cannot read past traffic, so daily rises are learnt afresh");
                }
            }
        }
    }

    /// It ends with the control plane.
    pub(super) async fn keep_saving_measurements(self) {
        loop {
            tokio::select! { () = sleep(SAVE_INTERVAL) => {}, () = self.has_measured.notified() => {} }
            if !self.save_measurements().await {
                return;
            }
        }
    }

    /// A gateway that is not deciding stores nothing. False if the control plane has stopped.
    pub(super) async fn save_measurements(&self) -> bool {
        let Ok(measurements) = self.ask(|plane| plane.is_deciding.then(|| plane.measurements())).await else {
            return false;
        };
        if let Some(measurements) = measurements
            && let Ok(Err(error)) = timeout(SAVE_LIMIT, self.ledger.save_measurements(&measurements)).await
        {
            tracing::debug!(%error, "cannot store the fleet's measurements");
        }
        true
    }
}

/// What a gateway has learnt of a pool, from [`aloft_ledger::Ledger::measurements`].
pub fn pool_measurements(stored: &BTreeMap<String, String>, pool: &Pool) -> Option<PoolMeasurements> {
    let OfPool { boot, preemptions, machine_seconds, .. } =
        serde_json::from_str(stored.get(&pool_subject(pool))?).ok()?;
    Some(PoolMeasurements { boot, preemptions: Preemptions { count: preemptions, machine_seconds } })
}

/// What another version of aloft wrote, and this one cannot read, is measured again.
fn take<T: DeserializeOwned>(stored: &mut Stored, subject: &str) -> Option<T> {
    serde_json::from_str(&stored.remove(subject)?).ok()
}

/// A pool whose machines have changed is measured afresh.
fn pool_subject(Pool { name, provider, tier, hardware, .. }: &Pool) -> String {
    let machines = format!("{:?}", (provider, tier, hardware.device, hardware.threads, hardware.kernels));
    format!("pool {name} {}", &blake3::hash(machines.as_bytes()).to_hex()[..8])
}

fn speed_subject(pool_subject: &str, version: &Version) -> String {
    format!("speed of {} in {pool_subject}", version.id)
}

fn headroom_subject(version: &Version) -> String {
    format!("headroom of {}", version.model.settings.name)
}
