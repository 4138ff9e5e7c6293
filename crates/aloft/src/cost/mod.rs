//! `aloft cost`.

mod focus;
mod mlflow;
mod spreadsheet;
mod table;

use std::path::PathBuf;

use aloft_ledger::report::{FOLDED, Figures, Query, Report};
use anyhow::{Context, Result, anyhow};
use jiff::Timestamp;

use crate::{Config, block_on, data_dir, output};
use spreadsheet::csv;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("output").args(["json", "csv", "focus", "mlflow"]))]
pub struct Options {
    /// Any of workload, owner, model, pool, tier, day, tag and tag:KEY, with commas between [default: workload]
    #[arg(long, value_name = "KEYS", conflicts_with_all = ["focus", "mlflow"])]
    by: Option<String>,
    /// Such as 7d, today, month, 2026-12-01 or 2026-12-01T09:00+09:00. UTC unless it says otherwise [default: the beginning]
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// The end, which is not included [default: now]
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
    /// How many rows may have a tag's value. The cheapest of any more are folded together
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
    let query = Query::parse(by, options.since.as_deref(), options.until.as_deref(), Timestamp::now())
        .map_err(|error| anyhow!(error))?;
    let query = Query { max_tagged_rows: options.limit, ..query };
    let server = config.read_or_default(options.data_dir)?.server;
    let report = block_on(async {
        let absent = || {
            format!(
                "there is no ledger in {}\n  help: run `aloft serve` first, or name its --data-dir",
                server.data_dir.display()
            )
        };
        let ledger = data_dir::existing_ledger(&server).await?.with_context(absent)?;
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
        None if options.json => return Ok(output::print_json(&report.to_json())?),
        None if options.csv => rows_as_csv(&report)?,
        None if options.focus => focus::export(&report)?,
        None => table::render(&report),
    };
    Ok(output::print(&text)?)
}

fn rows_as_csv(report: &Report) -> Result<String> {
    let header = report.row_fields(&vec![None; report.by.len()], &Figures::default());
    let rows = report
        .ranked_rows()
        .into_iter()
        .map(|(keys, figures)| report.row_fields(keys, figures).into_values().collect());
    csv(header.keys().map(String::as_str), rows)
}
