//! What `aloft status` shows.

use std::sync::Arc;

use aloft_registry::{Adapter, Split};
use aloft_types::{ApiError, NanoUsd};
use aloft_wire::admin::{AdapterStatus, LedgerStatus, RegistryState, RegistryStatus, SplitStatus, Status};

use super::state::{Admin, ReloadOutcome};

impl Admin {
    pub async fn status(&self) -> Result<Status, ApiError> {
        // The registry's state is read first, so that it never says `current` beside the models of before.
        let registry = self.registry_status();
        let catalog = self.catalog.now()?;
        let versions: Vec<_> = catalog.models.iter().map(|model| Arc::clone(&model.version)).collect();
        let mut fleet = catalog.workers.control.ask_after_tick(move |plane| plane.status(&versions)).await?;
        let upstream_rate = catalog.hosts.hourly_cost();
        let fleet_rate = NanoUsd::from_usd(fleet.hourly_usd).unwrap_or_default();
        fleet.hourly_usd = NanoUsd(fleet_rate.0 + upstream_rate.0).usd();
        let split = |Split { name, shares, .. }: &Split| SplitStatus {
            name: name.clone(),
            weights: shares.iter().map(|(model, weight)| (model.clone(), (*weight).into())).collect(),
            dropped: catalog.arms.dropped(name).into_iter().map(|(arm, error)| (arm, error.into())).collect(),
        };
        let adapter = |own: &Adapter| AdapterStatus { name: own.settings.name.clone(), base: own.base.clone() };
        Ok(Status {
            fleet,
            upstreams: catalog.upstreams.iter().map(|upstream| upstream.status()).collect(),
            upstream_hourly_usd: upstream_rate.usd(),
            adapters: catalog.registry.adapters.iter().map(adapter).collect(),
            splits: catalog.registry.splits.iter().map(split).collect(),
            registry,
            ledger: self.ledger_status(),
        })
    }

    pub(super) fn registry_status(&self) -> RegistryStatus {
        let ReloadOutcome { answers, problem, applied, applied_at, needs_restart } =
            self.reloads.outcome.borrow().clone();
        let state = match problem {
            _ if *self.reloads.asked.borrow() > answers => RegistryState::Reloading,
            Some(_) => RegistryState::Refused,
            None => RegistryState::Current,
        };
        RegistryStatus {
            state,
            problem,
            reloads: applied,
            reloaded_at: applied_at.map(|time| format!("{time:.0}")),
            needs_restart: needs_restart.into_iter().map(String::from).collect(),
        }
    }

    fn ledger_status(&self) -> LedgerStatus {
        LedgerStatus {
            term: self.leadership.term(),
            problem: self.metering.recorder.failure().borrow().clone(),
            outage: self.ledger.outage().borrow().clone(),
            waiting_requests: self.ledger.waiting_requests(),
        }
    }
}
