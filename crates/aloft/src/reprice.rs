//! `aloft reprice`.

use aloft_gateway::{AdminCall, NewCorrection};
use aloft_ledger::Correction;
use anyhow::Result;
use serde_json::{Value, json};

use crate::Config;
use crate::admin::Target;
use crate::budget::finite;
use crate::output::{self, cell, items, usd};

#[derive(clap::Args)]
#[command(after_help = "With no pool and no --undo, it lists the corrections.")]
#[command(group = clap::ArgGroup::new("price").args(["hourly_usd", "invoice_usd"]).requires("pool"))]
#[command(group = clap::ArgGroup::new("start").args(["since", "month"]).requires("pool"))]
pub struct Options {
    /// As `aloft cost --by pool` names it
    #[arg(long, value_name = "NAME", requires_all = ["price", "start", "reason"])]
    pool: Option<String>,
    /// What each of its machines really cost an hour
    #[arg(long, value_name = "USD", value_parser = finite)]
    hourly_usd: Option<f64>,
    /// What the whole pool really cost over the period
    #[arg(long, value_name = "USD", value_parser = finite)]
    invoice_usd: Option<f64>,
    /// The start, as `aloft cost` takes it
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// The end, which is not included [default: now]
    #[arg(long, value_name = "TIME", requires = "since")]
    until: Option<String>,
    /// One calendar month, such as 2026-11 or last
    #[arg(long)]
    month: Option<String>,
    /// It is kept with the correction
    #[arg(long, value_name = "TEXT", requires = "pool")]
    reason: Option<String>,
    /// Take back the correction with this id
    #[arg(long, value_name = "ID", conflicts_with = "pool")]
    undo: Option<u64>,
    #[command(flatten)]
    target: Target,
}

pub fn run(config: &Config, options: Options) -> Result<()> {
    let Options { pool, hourly_usd, invoice_usd, since, until, month, reason, undo, target } = options;
    let answer = match (pool.zip(reason), undo) {
        (Some((pool, reason)), _) => target.call(
            config,
            AdminCall::Reprice(NewCorrection { pool, hourly_usd, invoice_usd, since, until, month, reason }),
        )?,
        (None, Some(number)) => target.call(config, AdminCall::UndoCorrection { number })?,
        (None, None) => target.read(config, "corrections", &[], async |ledger| {
            Ok(json!({ "corrections": ledger.corrections().await?.iter().map(Correction::to_json).collect::<Value>() }))
        })?,
    };
    let text = || answer.get("corrections").map_or_else(|| changed(&answer), list);
    Ok(if target.json { output::print_json(&answer) } else { output::print(&text()) }?)
}

fn changed(correction: &Value) -> String {
    let [pool, since, until] = ["pool", "since", "until"].map(|field| output::printable(&cell(&correction[field])));
    let [before, after] = ["billed_before_usd", "billed_usd"].map(|field| usd(correction[field].as_f64()));
    let id = &correction["id"];
    let last = if correction["undone_at"].is_null() {
        format!("To take it back: aloft reprice --undo {id}")
    } else {
        format!("Correction {id} is undone.")
    };
    format!("From {since} to {until}, {pool} now costs {after}, and did cost {before}.\n{last}\n")
}

fn list(corrections: &Value) -> String {
    let row = |own: &Value| {
        let texts = ["at", "actor", "pool", "since", "until", "reason", "undone_at"].map(|field| cell(&own[field]));
        [own["id"].to_string()]
            .into_iter()
            .chain(texts)
            .chain(["hourly_usd", "invoice_usd"].map(|field| usd(own[field].as_f64())))
            .collect()
    };
    match items(corrections).len() {
        0 => "There are no corrections.\n".into(),
        _ => output::table(
            &["id", "made", "by", "pool", "since", "until", "reason", "undone", "an hour", "invoice"],
            8,
            items(corrections).map(row),
        ),
    }
}
