//! `aloft cost`.

mod focus;
mod mlflow;
mod outlook;
mod spreadsheet;
mod table;

use std::collections::BTreeMap;
use std::path::PathBuf;

use aloft_ledger::report::{Dimension, FOLDED, Figures, Query, Report};
use aloft_types::Period;
use anyhow::{Context, Result, anyhow, bail};
use jiff::Timestamp;
use serde_json::{Map, Value};

use crate::{Config, block_on, data_dir, output};
use spreadsheet::csv;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("output").args(["json", "csv", "focus", "mlflow"]))]
pub struct Options {
    /// Any of workload, owner, model, pool, tier, day, month, key, user, tag and tag:KEY, with commas between [default: workload]
    #[arg(long, value_name = "KEYS", conflicts_with_all = ["focus", "mlflow"])]
    by: Option<String>,
    /// Such as 7d, today, month, 2026-12-01 or 2026-12-01T09:00+09:00. UTC unless it says otherwise [default: the beginning]
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// The end, which is not included [default: now]
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
    /// One calendar month alone, such as 2026-11 or last
    #[arg(long, conflicts_with_all = ["since", "until"])]
    month: Option<String>,
    /// Only the requests with this value, such as workload=search. Repeat it for more
    #[arg(long = "where", value_name = "KEY=VALUE", conflicts_with = "mlflow")]
    filters: Vec<String>,
    /// Leave out the corrections that `aloft reprice` made
    #[arg(long)]
    original: bool,
    /// With --csv or --json, add rows for the idle cost that no request carries, so that the rows add up to the bill
    #[arg(long)]
    with_unallocated: bool,
    /// What this month will have cost by its end, for each workload
    #[arg(long, conflicts_with_all = ["by", "since", "until", "month", "original", "focus", "mlflow", "split"])]
    forecast: bool,
    /// The arms of this split, side by side: cost, latency and errors
    #[arg(long, value_name = "NAME", conflicts_with_all = ["by", "filters", "original", "csv", "focus", "mlflow"])]
    split: Option<String>,
    /// How many rows may have a tag's value or a user. The cheapest of any more are folded together
    #[arg(long, value_name = "ROWS", default_value_t = Query::MAX_TAGGED_ROWS)]
    limit: usize,
    /// In place of the registry's data_dir
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print CSV
    #[arg(long)]
    csv: bool,
    /// Print CSV in the FinOps FOCUS 1.0 format
    #[arg(long)]
    focus: bool,
    /// Write the cost of each mlflow_run_id tag onto that run, at this tracking server
    #[arg(long, value_name = "URL")]
    mlflow: Option<String>,
}

pub fn run(config: &Config, options: Options) -> Result<()> {
    let by =
        options.by.as_deref().or(options.focus.then_some(focus::BY)).or(options.mlflow.is_some().then_some(mlflow::BY));
    let query = options.query(by).map_err(|error| anyhow!(error))?;
    let registry = config.read_or_salvage(options.data_dir)?;
    if options.forecast || options.split.is_some() {
        let json = block_on(async {
            let ledger = data_dir::required_ledger(&registry.server).await?;
            Ok(match &options.split {
                Some(name) => {
                    let aliased = registry.splits.iter().find(|split| split.aliases.contains(name));
                    ledger.arms(aliased.map_or(name, |split| &split.name), &query.period()).await?.to_json()
                }
                None => ledger.forecast(Period::Month, query.until).await?.to_json(only_workload(&query)?),
            })
        })?;
        let text = match options.split {
            _ if options.json => return Ok(output::print_json(&json)?),
            Some(_) => outlook::arms(&json),
            None if options.csv => outlook::forecast_as_csv(&json)?,
            None => outlook::forecast(&json, &registry),
        };
        return Ok(output::print(&text)?);
    }
    let report = block_on(async {
        let ledger = data_dir::required_ledger(&registry.server).await?;
        let read = async |query: &Query| ledger.report(query).await.context("cannot read the ledger");
        let report = read(&query).await?;
        if options.mlflow.is_none() {
            return Ok(report);
        }
        // The period picks the runs. Each gets its whole cost, which a part must not overwrite.
        let mut whole = read(&Query { since: None, until: Timestamp::now(), ..query.clone() }).await?;
        let lacks_a_run = report.rows.keys().any(|run| !whole.rows.contains_key(run));
        whole.rows.retain(|run, _| report.rows.contains_key(run) || (lacks_a_run && run[0].as_deref() == Some(FOLDED)));
        Ok(whole)
    })?;
    let text = match options.mlflow {
        Some(url) => return mlflow::write(&url, &report),
        None if options.json => {
            let mut json = report.to_json();
            if options.with_unallocated {
                json["rows"] = rows(&report, true).into_iter().map(Value::from).collect();
            }
            return Ok(output::print_json(&json)?);
        }
        None if options.csv => rows_as_csv(&report, options.with_unallocated)?,
        None if options.focus => focus::export(&report)?,
        None if report.rows.is_empty() && report.pool_days.is_empty() && !query.filters.is_empty() => {
            "Nothing in this period matches --where. To see the values that there are, give its key to --by.\n".into()
        }
        None => table::render(&report),
    };
    Ok(output::print(&text)?)
}

impl Options {
    fn query(&self, by: Option<&str>) -> Result<Query, String> {
        let now = Timestamp::now();
        let mut query = Query::parse(by, self.since.as_deref(), self.until.as_deref(), now)?
            .in_month(self.month.as_deref(), now)?;
        self.filters.iter().try_for_each(|filter| query.filter(filter))?;
        Ok(Query { max_tagged_rows: self.limit, is_original: self.original, ..query })
    }
}

fn only_workload(query: &Query) -> Result<Option<&str>> {
    match &query.filters[..] {
        [] => Ok(None),
        [(Dimension::Workload, name)] => Ok(Some(name)),
        _ => bail!("a forecast takes only one --where, which names a workload"),
    }
}

fn rows(report: &Report, with_unallocated: bool) -> Vec<Map<String, Value>> {
    let unallocated = if with_unallocated { report.unallocated_rows() } else { BTreeMap::new() };
    let all = report.ranked_rows().into_iter().chain(unallocated.iter().map(|(keys, figures)| (&keys[..], figures)));
    all.map(|(keys, figures)| report.row_fields(keys, figures)).collect()
}

fn rows_as_csv(report: &Report, with_unallocated: bool) -> Result<String> {
    let missing = report.all_machines().unallocated;
    if missing.0 > 0 && !with_unallocated {
        eprintln!("These rows leave out {missing} of unallocated idle cost; --with-unallocated adds it.");
    }
    let header = report.row_fields(&vec![None; report.by.len()], &Figures::default());
    let period = [report.period.start, report.period.end].map(|time| Value::from(format!("{time:.0}")));
    let rows = rows(report, with_unallocated).into_iter().map(|row| row.into_values().chain(period.clone()).collect());
    csv(header.keys().map(String::as_str).chain(["since", "until"]), rows)
}
