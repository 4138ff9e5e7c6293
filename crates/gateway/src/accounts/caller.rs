//! A request's workload and key. It must keep within the limits of both.

use std::sync::Arc;

use aloft_policy::{Account, Allowance, Estimate, Reservation};
use aloft_types::{ApiError, NanoUsd};
use jiff::Timestamp;

use super::keys::KeyState;
use super::workload::WorkloadState;

#[derive(Clone)]
pub struct Caller {
    pub workload: Arc<WorkloadState>,
    pub(super) key: Option<Arc<KeyState>>,
}

#[derive(Default)]
pub struct Reservations {
    of_key: Reservation,
    of_workload: Reservation,
}

impl Caller {
    pub fn key_id(&self) -> Option<String> {
        self.key.as_ref().map(|key| key.id.clone())
    }

    /// The key is asked first, so that one which is at its limit uses up nothing of its workload's.
    pub fn enter(&self) -> Result<(), ApiError> {
        self.with_key(|account, now| account.enter(now)).transpose()?;
        self.workload.enter()
    }

    pub fn check_budget(&self) -> Result<(), ApiError> {
        self.with_key(|account, now| account.check_budget(now, None)).transpose()?;
        self.workload.check_budget()
    }

    pub fn reserve(&self, estimate: Estimate) -> Result<Reservations, ApiError> {
        let of_key = self.with_key(|account, now| account.reserve(now, estimate)).transpose()?.unwrap_or_default();
        match self.workload.reserve(estimate) {
            Ok(of_workload) => Ok(Reservations { of_key, of_workload }),
            Err(error) => {
                self.with_key(|account, now| account.settle(now, of_key, 0, NanoUsd(0)));
                Err(error)
            }
        }
    }

    pub fn settle(
        &self,
        now: Timestamp,
        Reservations { of_key, of_workload }: Reservations,
        tokens: u64,
        cost: NanoUsd,
    ) {
        self.workload.settle(now, of_workload, tokens, cost);
        let alert = self
            .with_key(|account, _| account.settle(now, of_key, tokens, cost).and(account.budget_state(now).cloned()));
        if let (Some(Some(budget)), Some(key)) = (alert, &self.key) {
            let (id, spent, limit, renewal) = (&key.id, budget.spent, budget.limit(), budget.period.end);
            self.workload.notify(&format!(
                "has a key, {id}, that has used {spent} of its own budget of {limit}. It renews at {renewal}."
            ));
        }
    }

    /// Of requests and of tokens: the key's or the workload's, whichever has less left.
    pub fn allowances(&self) -> [Option<Allowance>; 2] {
        let mut of_key = self.with_key(|account, now| account.allowances(now)).unwrap_or_default().into_iter();
        self.workload
            .allowances()
            .map(|own| own.into_iter().chain(of_key.next().flatten()).min_by_key(|left| left.remaining))
    }

    fn with_key<T>(&self, act: impl FnOnce(&mut Account, Timestamp) -> T) -> Option<T> {
        let account = self.key.as_ref()?.account.as_ref()?;
        Some(act(&mut account.lock(), Timestamp::now()))
    }
}
