//! A budget, over its current day or month.

use std::ops::Range;

use aloft_types::{Budget, NanoUsd};
use jiff::Timestamp;

const WARNING_PERCENT: u64 = 80;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BudgetState {
    pub budget: Budget,
    pub period: Range<Timestamp>,
    /// Added by overrides, for this period alone.
    pub extra: NanoUsd,
    pub spent: NanoUsd,
    /// The part of `spent` that is not what requests were billed as they ended: idle cost, and corrections.
    pub adjustment: i64,
    /// Set aside for the requests in flight.
    pub reserved: NanoUsd,
}

/// A line that spending has just crossed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Alert {
    NearlySpent,
    Spent,
}

impl BudgetState {
    pub fn new(budget: Budget, now: Timestamp) -> Self {
        let zero = NanoUsd(0);
        Self { budget, period: budget.per.around(now), extra: zero, spent: zero, adjustment: 0, reserved: zero }
    }

    pub fn limit(&self) -> NanoUsd {
        NanoUsd(self.budget.limit.0.saturating_add(self.extra.0))
    }

    /// Takes on the ledger's latest `adjustment`, and its spending where that is ahead.
    pub(crate) fn catch_up(&mut self, recorded: &Self) {
        let billed = |state: &Self| state.spent.0.saturating_add_signed(-state.adjustment);
        self.spent.0 = billed(self).max(billed(recorded)).saturating_add_signed(recorded.adjustment);
        self.adjustment = recorded.adjustment;
    }

    /// The highest line that spending has crossed.
    pub fn alert(&self) -> Option<Alert> {
        if self.spent >= self.limit() {
            Some(Alert::Spent)
        } else {
            (self.spent.share(100, self.limit().0).0 >= WARNING_PERCENT).then_some(Alert::NearlySpent)
        }
    }

    /// Requests in flight carry over: they are charged to the period that they end in.
    pub(crate) fn roll_over(&mut self, now: Timestamp) -> &mut Self {
        if now >= self.period.end {
            *self = Self { reserved: self.reserved, ..Self::new(self.budget, now) };
        }
        self
    }
}
