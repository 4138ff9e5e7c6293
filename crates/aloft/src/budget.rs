//! `aloft budget`.

use aloft_gateway::{AdminCall, NewOverride};
use aloft_types::NanoUsd;
use anyhow::Result;
use serde_json::Value;

use crate::Config;
use crate::admin::Target;
use crate::output::{self, cell};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    target: Target,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Each budget, how much of it is spent, and every override
    List,
    /// Add to a workload's budget for its current day or month. It is recorded, and the owner is told
    Override {
        workload: String,
        /// Dollars to add. A negative amount takes back what was added
        #[arg(long, allow_negative_numbers = true, value_parser = finite)]
        usd: f64,
        #[arg(long)]
        reason: Option<String>,
        /// Who is granting it
        #[arg(long, value_name = "NAME", env = "USER", hide_env_values = true)]
        by: Option<String>,
    },
}

pub fn run(config: &Config, Options { target, action }: Options) -> Result<()> {
    let call = match action.unwrap_or(Action::List) {
        Action::List => AdminCall::ListWorkloads,
        Action::Override { workload, usd, reason, by } => {
            AdminCall::OverrideBudget(NewOverride { workload, usd, by, reason })
        }
    };
    let answer = target.call(config, call)?;
    let workloads = answer["workloads"].as_array().map_or(std::slice::from_ref(&answer), Vec::as_slice);
    Ok(if target.json { output::print_json(&answer) } else { output::print(&as_text(workloads)) }?)
}

pub fn finite(text: &str) -> Result<f64, &'static str> {
    text.trim_start_matches('$')
        .parse()
        .ok()
        .filter(|usd: &f64| usd.is_finite())
        .ok_or("it must be a number of dollars")
}

fn as_text(workloads: &[Value]) -> String {
    let budgets: Vec<_> = workloads.iter().filter(|workload| !workload["budget"].is_null()).map(budget_row).collect();
    if budgets.is_empty() {
        return "No workload has a budget.\n".into();
    }
    let mut overrides = Vec::new();
    for workload in workloads {
        overrides.extend(workload["overrides"].as_array().into_iter().flatten().map(|grant| {
            let texts = [&grant["granted_at"], &workload["name"], &grant["by"], &grant["reason"]].map(cell);
            let sign = if grant["usd"].as_f64() < Some(0.0) { "-" } else { "" };
            texts.into_iter().chain([format!("{sign}{}", dollars(&grant["usd"]))]).collect()
        }));
    }
    let text = output::table(
        &[
            "workload",
            "owner",
            "per",
            "renews",
            "action",
            "counts",
            "reserved",
            "spent",
            "budget",
            "used",
            "used cost",
            "allocated cost",
            "forecast",
        ],
        6,
        budgets,
    );
    if overrides.is_empty() {
        text
    } else {
        text + "\n" + &output::table(&["override", "workload", "by", "reason", "added"], 4, overrides)
    }
}

fn budget_row(workload: &Value) -> Vec<String> {
    let budget = &workload["budget"];
    let spent = dollars(&budget["spent_usd"]);
    let limit = dollars(&budget["limit_usd"]);
    let percent = if limit.0 == 0 { 100 } else { spent.share(100, limit.0).0 };
    let texts = [
        &workload["name"],
        &workload["owner"],
        &budget["per"],
        &budget["renews_at"],
        &budget["action"],
        &budget["counts"],
    ]
    .map(cell);
    texts
        .into_iter()
        .chain([
            dollars(&budget["reserved_usd"]).to_string(),
            spent.to_string(),
            limit.to_string(),
            format!("{percent}%"),
        ])
        .chain(["used_usd", "allocated_usd", "forecast_usd"].map(|field| output::usd(budget[field].as_f64())))
        .collect()
}

fn dollars(usd: &Value) -> NanoUsd {
    usd.as_f64().map(f64::abs).and_then(NanoUsd::from_usd).unwrap_or_default()
}
