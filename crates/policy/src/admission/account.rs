//! One workload's or one key's rate limits and budget.

use std::sync::Arc;
use std::time::Duration;

use aloft_types::{ApiError, BudgetAction, ErrorKind, Named, NanoUsd, Workload};
use jiff::Timestamp;

use super::bucket::{Allowance, Bucket};
use super::spending::{Alert, BudgetState};

/// A request enters, reserves what it may use, and at its end settles for what it did use.
pub struct Account {
    /// As a message names it.
    holder: Arc<str>,
    /// How to get more of a budget that is spent.
    remedy: String,
    requests: Option<Bucket>,
    tokens: Option<Bucket>,
    budget_state: Option<BudgetState>,
}

#[derive(Debug, Clone, Copy)]
pub struct Estimate {
    pub sequences: u64,
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub cost: NanoUsd,
}

/// The default is that of a request which reserved nothing, such as a cache hit.
#[derive(Debug, Default)]
pub struct Reservation {
    tokens: u64,
    cost: NanoUsd,
}

impl Account {
    pub fn new(workload: &Workload, now: Timestamp) -> Self {
        Self {
            holder: format!("the workload `{}`", workload.name).into(),
            remedy: format!(
                ", or an operator can add to it with `aloft budget override {} --usd AMOUNT`",
                workload.name
            ),
            requests: workload.requests_per_minute.map(|limit| Bucket::new(limit, now)),
            tokens: workload.tokens_per_minute.map(|limit| Bucket::new(limit, now)),
            budget_state: workload.budget.map(|budget| BudgetState::new(budget, now)),
        }
    }

    /// For the limits that one key has beside its workload's.
    #[must_use]
    pub fn of_key(self) -> Self {
        Self { holder: "this API key".into(), remedy: String::new(), ..self }
    }

    /// Takes on new settings. `budget_state` is for a budget that this account did not have for this period.
    pub fn amend(&mut self, workload: &Workload, now: Timestamp, budget_state: Option<BudgetState>) {
        let limits =
            [(&mut self.requests, workload.requests_per_minute), (&mut self.tokens, workload.tokens_per_minute)];
        for (bucket, limit) in limits.into_iter().filter(|(bucket, limit)| bucket.as_ref().map(Bucket::limit) != *limit)
        {
            *bucket = limit.map(|limit| Bucket::new(limit, now));
        }
        let known = self.budget_state.take();
        self.budget_state = budget_state.map(|budget_state| match known {
            Some(mut known) if known.period == budget_state.period => {
                known.catch_up(&budget_state);
                BudgetState { budget: budget_state.budget, ..known }
            }
            known => BudgetState { reserved: known.map(|known| known.reserved).unwrap_or_default(), ..budget_state },
        });
    }

    /// Counts one request, before anything is known of its size.
    pub fn enter(&mut self, now: Timestamp) -> Result<(), ApiError> {
        self.check_budget(now, None)?;
        check_rate(&self.holder, &mut self.tokens, "tokens", now, 1)?;
        check_rate(&self.holder, &mut self.requests, "requests", now, 1)?;
        self.requests.iter_mut().for_each(|bucket| bucket.add(now, -1.0));
        Ok(())
    }

    /// A request is let in if what is neither spent nor reserved covers all but one of its sequences.
    /// So the whole budget can be used, and is overrun by about one answer however many arrive at once.
    pub fn reserve(&mut self, now: Timestamp, estimate: Estimate) -> Result<Reservation, ApiError> {
        self.check_budget(now, Some(&estimate))?;
        let limit = self.tokens.as_ref().map_or(u64::MAX, Bucket::limit);
        if estimate.input_tokens > limit {
            let (name, asked) = (&self.holder, estimate.input_tokens);
            let message = format!("the prompt has {asked} tokens, and {name} is limited to {limit} a minute");
            return Err(ApiError::new(ErrorKind::RateLimited, message));
        }
        let tokens = limit.min(estimate.input_tokens + estimate.output_tokens);
        check_rate(&self.holder, &mut self.tokens, "tokens", now, tokens)?;
        self.tokens.iter_mut().for_each(|bucket| bucket.add(now, -(tokens as f64)));
        self.budget_state.iter_mut().for_each(|budget_state| budget_state.reserved.0 += estimate.cost.0);
        Ok(Reservation { tokens, cost: self.budget_state.as_ref().map(|_| estimate.cost).unwrap_or_default() })
    }

    pub fn settle(&mut self, now: Timestamp, reservation: Reservation, tokens: u64, cost: NanoUsd) -> Option<Alert> {
        self.tokens.iter_mut().for_each(|bucket| bucket.add(now, reservation.tokens as f64 - tokens as f64));
        let budget_state = self.budget_state(now)?;
        let before = budget_state.alert();
        // The budget may have been taken away and put back since.
        budget_state.reserved.0 = budget_state.reserved.0.saturating_sub(reservation.cost.0);
        budget_state.spent.0 += cost.0;
        budget_state.alert().filter(|&alert| Some(alert) > before)
    }

    /// The ledger can be ahead of this account, when another gateway has handed in rows late. It also has the latest adjustment.
    pub fn catch_up(&mut self, now: Timestamp, recorded: &BudgetState) -> Option<Alert> {
        let budget_state = self.budget_state(now).filter(|budget_state| budget_state.period == recorded.period)?;
        let before = budget_state.alert();
        budget_state.catch_up(recorded);
        budget_state.alert().filter(|&alert| Some(alert) > before)
    }

    /// The budget in the period that holds `now`.
    pub fn budget_state(&mut self, now: Timestamp) -> Option<&mut BudgetState> {
        self.budget_state.as_mut().map(|budget_state| budget_state.roll_over(now))
    }

    /// For requests, and for tokens.
    pub fn allowances(&mut self, now: Timestamp) -> [Option<Allowance>; 2] {
        [&mut self.requests, &mut self.tokens].map(|bucket| bucket.as_mut().map(|bucket| bucket.allowance(now)))
    }

    /// With no `estimate`, only that some of the budget is left.
    pub fn check_budget(&mut self, now: Timestamp, estimate: Option<&Estimate>) -> Result<(), ApiError> {
        let name = Arc::clone(&self.holder);
        let Some(budget_state) =
            self.budget_state(now).filter(|budget_state| budget_state.budget.action == BudgetAction::Block)
        else {
            return Ok(());
        };
        let (limit, per) = (budget_state.limit(), budget_state.budget.per.name());
        if budget_state.spent >= limit {
            let renewal = budget_state.period.end;
            let message =
                format!("{name} has spent its budget of {limit} a {per}; it renews at {renewal}{}", self.remedy);
            return Err(ApiError::new(ErrorKind::OverBudget, message));
        }
        let Some(&Estimate { sequences, cost, .. }) = estimate else { return Ok(()) };
        let (needed, left) = (cost.share(sequences - 1, sequences), NanoUsd(limit.0 - budget_state.spent.0));
        if needed >= left {
            let message = format!(
                "this request may cost {cost}, and {name} has {left} of its budget left; ask for fewer prompts, choices or tokens"
            );
            return Err(ApiError::new(ErrorKind::OverBudget, message));
        }
        if needed.0 + budget_state.reserved.0 >= left.0 {
            let message =
                format!("{name} has requests in flight that may use the rest of its budget of {limit} a {per}");
            return Err(ApiError::new(ErrorKind::OverBudget, message).retry_after(Duration::from_secs(1)));
        }
        Ok(())
    }
}

fn check_rate(
    holder: &str,
    bucket: &mut Option<Bucket>,
    unit: &str,
    now: Timestamp,
    amount: u64,
) -> Result<(), ApiError> {
    let Some(bucket) = bucket else { return Ok(()) };
    let Some(wait) = bucket.wait_for(now, amount) else { return Ok(()) };
    let message = format!("{holder} is limited to {} {unit} a minute; try again in {wait:?}", bucket.limit());
    Err(ApiError::new(ErrorKind::RateLimited, message).retry_after(wait))
}
