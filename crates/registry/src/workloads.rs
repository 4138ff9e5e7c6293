//! `[workloads.NAME]`.

use aloft_types::{Budget, BudgetAction, CostKind, Period, Pool, Workload};

use crate::sections::{BUDGET, LIMITS, WORKLOAD, check_name};
use crate::table::{Entry, Table};
use crate::values::{count, dollars, duration, name, not_one_of, string, strings};
use crate::{Problem, Upstream};

const MAX_PER_MINUTE: usize = 1_000_000_000_000;

/// Where nothing has a price, says which one to set. A pool's price is of no use to an upstream.
pub fn missing_price(pools: &[Pool], has_own_models: bool, upstreams: &[Upstream]) -> Option<String> {
    if pools.iter().any(|pool| pool.rate.is_some()) || upstreams.iter().any(|upstream| upstream.price.is_some()) {
        return None;
    }
    let of_pool = has_own_models.then(|| format!("`hourly_usd` under [pools.{}]", pools[0].name));
    let of_upstream = upstreams.first().map(|Upstream { name, .. }| {
        format!("`input_usd_per_million` and `output_usd_per_million`, or `hourly_usd`, under [models.{name}]")
    });
    let settings: Vec<String> = of_pool.into_iter().chain(of_upstream).collect();
    Some(format!("set {}", settings.join(", and ")))
}

/// `unpriced` is the [`missing_price`]. `names` has each name and alias, with the name that it stands for.
pub fn workloads(tables: &Table<'_>, unpriced: Option<&str>, names: &[(&str, &str)]) -> Result<Vec<Workload>, Problem> {
    let mut workloads =
        tables.entries.iter().map(|entry| workload(entry, unpriced, names)).collect::<Result<Vec<_>, _>>()?;
    if tables.entry(Workload::DEFAULT).is_none() {
        workloads.push(Workload::new(Workload::DEFAULT));
    }
    Ok(workloads)
}

fn workload(entry: &Entry<'_>, unpriced: Option<&str>, names: &[(&str, &str)]) -> Result<Workload, Problem> {
    let table = WORKLOAD.open(entry, "workloads")?;
    check_name(entry)?;
    let limits = table.table("limits", "workloads.NAME.limits")?;
    LIMITS.check(&limits)?;
    let limit = |key| Ok::<_, Problem>(limits.get(key, count(1..=MAX_PER_MINUTE))?.map(|limit| limit as u64));
    let own_name = |written: &String| match names.iter().find(|(name, _)| name == written) {
        Some((_, own)) => Ok(own.to_string()),
        None => Err(not_one_of(written, &Vec::from_iter(names.iter().map(|(name, _)| *name)))),
    };
    Ok(Workload {
        models: table.get("models", |value| strings(value)?.iter().map(own_name).collect())?,
        name: entry.key.into(),
        owner: table.get("owner", string)?,
        priority: table.get("priority", name)?.unwrap_or_default(),
        budget: table.entry("budget").map(|entry| budget(entry, unpriced)).transpose()?,
        requests_per_minute: limit("requests_per_minute")?,
        tokens_per_minute: limit("tokens_per_minute")?,
        queue_timeout: table.get("queue_timeout", duration)?,
    })
}

fn budget(entry: &Entry<'_>, unpriced: Option<&str>) -> Result<Budget, Problem> {
    let example = |problem: Problem| problem.hint("write it like: budget = { usd = 200, per = \"month\" }");
    let table = entry.table("").map_err(example)?;
    BUDGET.check(&table)?;
    let budget = Budget {
        limit: table.get("usd", dollars)?.ok_or_else(|| example(entry.problem("this budget has no `usd`")))?,
        per: table.get("per", name)?.unwrap_or(Period::Month),
        action: table.get("action", name)?.unwrap_or(BudgetAction::Block),
        counts: table.get("counts", name)?.unwrap_or(CostKind::Used),
    };
    if let Some(hint) = unpriced {
        return Err(entry.problem("this budget could never be spent, because no model has a price").hint(hint));
    }
    Ok(budget)
}
