//! Listing workloads with their budgets, and overriding one.

use std::sync::Arc;

use aloft_ledger::report::{Forecast, WorkloadForecast};
use aloft_ledger::{Event, Override};
use aloft_types::{ApiError, CostKind, Named, NanoUsd, Period};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::operator::{Operator, note};
use super::state::{Accounts, ledger_failed};
use super::workload::WorkloadState;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewOverride {
    pub workload: String,
    /// A negative amount takes back what earlier overrides added.
    pub usd: f64,
    pub by: Option<String>,
    pub reason: Option<String>,
}

impl Accounts {
    pub(super) async fn list_workloads(&self, operator: &Operator) -> Result<Value, ApiError> {
        let mut states: Vec<_> = self.workloads.read().values().cloned().collect();
        states.retain(|state| operator.may_see(Some(&state.settings.name)));
        Ok(json!({ "workloads": self.workloads_json(&states).await? }))
    }

    pub(super) async fn override_budget(&self, new: NewOverride, operator: &Operator) -> Result<Value, ApiError> {
        let NewOverride { workload, usd, by, reason } = new;
        let state = self.workload(&workload)?;
        let budget_state = state.budget_state().ok_or_else(|| {
            ApiError::invalid("workload", format!("the workload `{workload}` has no budget to add to"))
        })?;
        let amount =
            NanoUsd::from_usd(usd.abs()).filter(|&amount| amount.0 > 0 && (usd > 0.0 || amount <= budget_state.extra));
        let amount = amount.ok_or_else(|| {
            let (most, added) = (NanoUsd::MAX_USD, budget_state.extra);
            ApiError::invalid(
                "usd",
                format!("`usd` must add up to ${most}, or take back some of the {added} added this period"),
            )
        })?;
        let grant = Override {
            granted_at: Timestamp::now(),
            workload,
            nano_usd: amount.0 as i64 * usd.signum() as i64,
            granted_by: note("by", by)?.unwrap_or_else(|| operator.key_name().unwrap_or("admin").into()),
            reason: note("reason", reason)?,
        };
        let reason = grant.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        let detail =
            format!("{amount} {}, granted by {}{reason}", if usd > 0.0 { "more" } else { "less" }, grant.granted_by);
        let event =
            Event::new(&operator.actor, "budget.override", &grant.workload, detail).of_workload(Some(&grant.workload));
        self.ledger.add_override(&grant, &event).await.map_err(ledger_failed)?;
        state.grant(&grant);
        Ok(self.workloads_json(&[state]).await?.remove(0))
    }

    async fn workloads_json(&self, states: &[Arc<WorkloadState>]) -> Result<Vec<Value>, ApiError> {
        // A ledger that is too busy for a report still has budgets to show.
        let forecast = async |per: Period, is_wanted: bool| {
            if is_wanted { self.ledger.forecast(per, Timestamp::now()).await.ok() } else { None }
        };
        let periods = Vec::from_iter(states.iter().filter_map(|state| Some(state.settings.budget?.per)));
        let (day, month) = (
            forecast(Period::Day, periods.contains(&Period::Day)).await,
            forecast(Period::Month, !periods.is_empty()).await,
        );
        let mut entries = Vec::new();
        for state in states {
            let workload = &state.settings;
            let overrides = self.ledger.overrides(&workload.name).await.map_err(ledger_failed)?;
            let grant = |grant: &Override| json!({ "granted_at": format!("{:.0}", grant.granted_at), "usd": grant.nano_usd as f64 / 1e9, "by": grant.granted_by, "reason": grant.reason });
            entries.push(json!({
                "name": workload.name,
                "owner": workload.owner,
                "priority": workload.priority.name(),
                "models": workload.models,
                "limits": { "requests_per_minute": workload.requests_per_minute, "tokens_per_minute": workload.tokens_per_minute },
                "budget": budget_json(state, day.as_ref(), month.as_ref()),
                "overrides": overrides.iter().map(grant).collect::<Value>(),
            }));
        }
        Ok(entries)
    }
}

fn budget_json(workload: &WorkloadState, day: Option<&Forecast>, month: Option<&Forecast>) -> Option<Value> {
    let state = workload.budget_state()?;
    let own = |all: Option<&Forecast>| Some(all?.workloads.get(&*workload.settings.name).copied().unwrap_or_default());
    let counted = |own: WorkloadForecast| if state.budget.counts == CostKind::Used { own.used } else { own.allocated };
    let of_period = own(if state.budget.per == Period::Day { day } else { month });
    Some(json!({
        "usd": state.budget.limit.usd(),
        "per": state.budget.per.name(),
        "action": state.budget.action.name(),
        "counts": state.budget.counts.name(),
        "override_usd": state.extra.usd(),
        "limit_usd": state.limit().usd(),
        "spent_usd": state.spent.usd(),
        "spent_nano_usd": state.spent.0,
        "reserved_usd": state.reserved.usd(),
        "renews_at": format!("{:.0}", state.period.end),
        "used_usd": of_period.map(|own| own.used.so_far.usd()),
        "allocated_usd": of_period.map(|own| own.allocated.so_far.usd()),
        "forecast_usd": of_period.map(|own| counted(own).at_end.usd()),
        "month_forecast_usd": own(month).map(|own| counted(own).at_end.usd()),
    }))
}
