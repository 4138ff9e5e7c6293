//! `[workloads.NAME]`.

use aloft_types::{Budget, BudgetAction, Period, Pool, Workload};

use crate::Problem;
use crate::sections::{BUDGET, LIMITS, WORKLOAD, check_name};
use crate::table::{Entry, Table};
use crate::values::{count, dollars, duration, name, string};

const MAX_PER_MINUTE: usize = 1_000_000_000_000;

/// `unpriced` is a pool to suggest a price for, where nothing has one.
pub fn workloads(tables: &Table<'_>, unpriced: Option<&Pool>) -> Result<Vec<Workload>, Problem> {
    let mut workloads = tables.entries.iter().map(|entry| workload(entry, unpriced)).collect::<Result<Vec<_>, _>>()?;
    if tables.entry(Workload::DEFAULT).is_none() {
        workloads.push(Workload::new(Workload::DEFAULT));
    }
    Ok(workloads)
}

fn workload(entry: &Entry<'_>, unpriced: Option<&Pool>) -> Result<Workload, Problem> {
    let table = WORKLOAD.open(entry, "workloads")?;
    check_name(entry)?;
    let limits = table.table("limits", "workloads.NAME.limits")?;
    LIMITS.check(&limits)?;
    let limit = |key| Ok::<_, Problem>(limits.get(key, count(1..=MAX_PER_MINUTE))?.map(|limit| limit as u64));
    Ok(Workload {
        name: entry.key.into(),
        owner: table.get("owner", string)?,
        priority: table.get("priority", name)?.unwrap_or_default(),
        budget: table.entry("budget").map(|entry| budget(entry, unpriced)).transpose()?,
        requests_per_minute: limit("requests_per_minute")?,
        tokens_per_minute: limit("tokens_per_minute")?,
        queue_timeout: table.get("queue_timeout", duration)?,
    })
}

fn budget(entry: &Entry<'_>, unpriced: Option<&Pool>) -> Result<Budget, Problem> {
    let example = |problem: Problem| problem.hint("write it like: budget = { usd = 200, per = \"month\" }");
    let table = entry.table("").map_err(example)?;
    BUDGET.check(&table)?;
    let budget = Budget {
        limit: table.get("usd", dollars)?.ok_or_else(|| example(entry.problem("this budget has no `usd`")))?,
        per: table.get("per", name)?.unwrap_or(Period::Month),
        action: table.get("action", name)?.unwrap_or(BudgetAction::Block),
    };
    if let Some(pool) = unpriced {
        let problem = entry.problem("this budget could never be spent, because no pool has a price");
        return Err(problem.hint(format!("set `hourly_usd` under [pools.{}]", pool.name)));
    }
    Ok(budget)
}
