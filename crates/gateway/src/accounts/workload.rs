//! A workload, and all that the gateway keeps for it.

use std::collections::HashMap;
use std::sync::Arc;

use aloft_ledger::report::{Dimension, Query, Report};
use aloft_ledger::{Ledger, Override};
use aloft_policy::{Account, Alert, Allowance, Arrival, BudgetState, Estimate, Reservation};
use aloft_types::{ApiError, BudgetAction, CostKind, Named, NanoUsd, Period, Workload};
use jiff::Timestamp;
use parking_lot::Mutex;

use crate::resources::{MemoryBudget, Resources, Share};
use crate::telemetry::Notifier;

/// A reload makes a new one, which shares all but its settings with the one that requests under way have.
pub struct WorkloadState {
    pub settings: Workload,
    pub share: Arc<Share>,
    account: Arc<Mutex<Account>>,
    pub(super) notifier: Notifier,
}

impl WorkloadState {
    /// A live request of its own, as a model's queue first sees it.
    pub fn arrival(&self, sequences: usize) -> Arrival {
        let workload = Arc::clone(&self.settings.name);
        Arrival { workload, priority: self.settings.priority, is_batch_line: false, sequences }
    }

    /// For a live request of its own.
    pub fn resources(&self) -> Resources<'_> {
        self.share.for_request(self.settings.priority)
    }

    pub(super) fn new(
        workload: Workload,
        budget_state: Option<BudgetState>,
        earlier: Option<&Self>,
        memory: &Arc<MemoryBudget>,
        notifier: Notifier,
    ) -> Self {
        let (share, account) = match earlier {
            Some(earlier) => (Arc::clone(&earlier.share), Arc::clone(&earlier.account)),
            None => (
                Share::new(memory).into(),
                Mutex::new(Account::new(&Workload::new(&workload.name), Timestamp::now())).into(),
            ),
        };
        account.lock().amend(&workload, Timestamp::now(), budget_state);
        let workload = Self { settings: workload, share, account, notifier };
        if earlier.is_some_and(|earlier| earlier.settings.budget != workload.settings.budget) {
            workload.announce_budget();
        }
        workload
    }

    pub(super) fn enter(&self) -> Result<(), ApiError> {
        self.account.lock().enter(Timestamp::now())
    }

    pub(super) fn check_budget(&self) -> Result<(), ApiError> {
        self.account.lock().check_budget(Timestamp::now(), None)
    }

    pub(super) fn reserve(&self, estimate: Estimate) -> Result<Reservation, ApiError> {
        self.account.lock().reserve(Timestamp::now(), estimate)
    }

    pub(super) fn settle(&self, now: Timestamp, reservation: Reservation, tokens: u64, cost: NanoUsd) {
        let alert = self.account.lock().settle(now, reservation, tokens, cost);
        if alert.is_some() {
            self.announce_budget();
        }
    }

    pub(super) fn catch_up(&self, recorded: &BudgetState) {
        let alert = self.account.lock().catch_up(Timestamp::now(), recorded);
        if alert.is_some() {
            self.announce_budget();
        }
    }

    /// Tells the owner if the budget is nearly or wholly spent.
    pub(super) fn announce_budget(&self) {
        let Some((alert, budget_state)) =
            self.budget_state().and_then(|budget_state| Some((budget_state.alert()?, budget_state)))
        else {
            return;
        };
        let consequence = match (alert, budget_state.budget.action) {
            (Alert::NearlySpent, BudgetAction::Block) => "At 100% its requests will be refused.".to_owned(),
            (Alert::Spent, BudgetAction::Block) => {
                format!(
                    "Its requests are refused until then. To add to it: aloft budget override {} --usd AMOUNT",
                    self.settings.name
                )
            }
            (_, BudgetAction::Warn) => "This budget only warns, so its requests will still be served.".to_owned(),
        };
        let (spent, limit, per, renewal) =
            (budget_state.spent, budget_state.limit(), budget_state.budget.per.name(), budget_state.period.end);
        let share = if alert == Alert::Spent { "all" } else { "over 80%" };
        self.notify(&format!(
            "has used {share} of its budget for the {per}: {spent} of {limit}. It renews at {renewal}. {consequence}"
        ));
    }

    pub(super) fn allowances(&self) -> [Option<Allowance>; 2] {
        self.account.lock().allowances(Timestamp::now())
    }

    pub(super) fn budget_state(&self) -> Option<BudgetState> {
        self.account.lock().budget_state(Timestamp::now()).cloned()
    }

    pub(super) fn grant(&self, grant: &Override) {
        self.account
            .lock()
            .budget_state(Timestamp::now())
            .into_iter()
            .for_each(|budget_state| add_if_current(budget_state, grant));
        let reason = grant.reason.as_ref().map(|reason| format!(" Reason: {reason}")).unwrap_or_default();
        let (amount, direction) =
            (NanoUsd(grant.nano_usd.unsigned_abs()), if grant.nano_usd > 0 { "more" } else { "less" });
        self.notify(&format!("was given {amount} {direction} for this period by {}.{reason}", grant.granted_by));
    }

    pub(super) fn notify(&self, news: &str) {
        let Workload { name, owner, .. } = &self.settings;
        self.notifier.send(&format!("The workload {name} (owner: {}) {news}", owner.as_deref().unwrap_or("not set")));
    }
}

/// Each workload's budget, with what the ledger has for its present period.
pub(super) async fn recorded_budgets(
    workloads: &[&Workload],
    ledger: &Ledger,
) -> Result<Vec<Option<BudgetState>>, aloft_ledger::Error> {
    let (now, mut adjustments, mut states) = (Timestamp::now(), HashMap::new(), Vec::new());
    for per in Period::ALL {
        adjustments.extend(read_adjustments(workloads, *per, now, ledger).await?);
    }
    for workload in workloads {
        let mut state = workload.budget.map(|budget| BudgetState::new(budget, now));
        if let Some(state) = &mut state {
            state.adjustment = adjustments.get(&workload.name).copied().unwrap_or(0);
            state.spent.0 =
                ledger.spent(&workload.name, &state.period).await?.0.saturating_add_signed(state.adjustment);
            ledger.overrides(&workload.name).await?.iter().for_each(|grant| add_if_current(state, grant));
        }
        states.push(state);
    }
    Ok(states)
}

/// What idle cost and corrections add to the budgets that are `per` a day or a month. It takes a report only if they add something.
async fn read_adjustments(
    workloads: &[&Workload],
    per: Period,
    now: Timestamp,
    ledger: &Ledger,
) -> Result<Vec<(Arc<str>, i64)>, aloft_ledger::Error> {
    let budgeted = Vec::from_iter(
        workloads.iter().filter_map(|own| Some((&own.name, own.budget.filter(|budget| budget.per == per)?.counts))),
    );
    let period = per.around(now).start..now;
    if budgeted.is_empty() || period.is_empty() {
        return Ok(Vec::new());
    }
    let is_corrected =
        ledger.corrections().await?.iter().any(|own| own.undone_at.is_none() && own.period.end > period.start);
    if !is_corrected && budgeted.iter().all(|(_, counts)| *counts == CostKind::Used) {
        return Ok(Vec::new());
    }
    let query = Query::over(&[Dimension::Workload], period);
    let corrected = ledger.report(&query).await?;
    let original = if is_corrected { Some(ledger.report(&Query { is_original: true, ..query }).await?) } else { None };
    let adjustment = |&(name, counts): &(&Arc<str>, CostKind)| {
        let row = |report: &Report| report.rows.get(&vec![Some(name.to_string())]).copied().unwrap_or_default();
        let counted = if counts == CostKind::Used { row(&corrected).used() } else { row(&corrected).allocated };
        (Arc::clone(name), counted.0 as i64 - row(original.as_ref().unwrap_or(&corrected)).used().0 as i64)
    };
    Ok(budgeted.iter().map(adjustment).collect())
}

fn add_if_current(budget_state: &mut BudgetState, grant: &Override) {
    if budget_state.period.contains(&grant.granted_at) {
        budget_state.extra.0 = budget_state.extra.0.saturating_add_signed(grant.nano_usd);
    }
}
