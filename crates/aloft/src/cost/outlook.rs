//! The reports that are not a breakdown of the bill: the month's forecast, and a split's arms.

use aloft_registry::Registry;
use aloft_types::{Named, Span};
use anyhow::Result;
use serde_json::Value;

use super::spreadsheet::csv;
use crate::output::{self, cell, items, milliseconds, usd};

pub fn forecast(forecast: &Value, registry: &Registry) -> String {
    let row = |own: &Value| {
        let budget = registry
            .workloads
            .iter()
            .find(|workload| own["workload"] == *workload.name)
            .and_then(|workload| workload.budget);
        let budget = budget.map(|budget| format!("{} {} a {}", budget.limit, budget.counts.name(), budget.per.name()));
        let amounts = ["used_usd", "allocated_usd", "forecast_used_usd", "forecast_allocated_usd"]
            .map(|field| usd(own[field].as_f64()));
        [cell(&own["workload"])]
            .into_iter()
            .chain(amounts)
            .chain([output::or_dash(budget), usd(own["override_usd"].as_f64())])
            .collect()
    };
    let header =
        ["workload", "used so far", "allocated so far", "used, forecast", "allocated, forecast", "budget", "overrides"];
    let [billed, total] = ["billed_usd", "forecast_usd"].map(|field| usd(forecast[field].as_f64()));
    let basis = Span(std::time::Duration::from_secs(forecast["basis_seconds"].as_u64().unwrap_or(0)));
    format!(
        "{}\nThis month has cost {billed} so far. If the rest goes as the last {basis} did, it will cost {total}.\n",
        output::table(&header, 1, items(&forecast["workloads"]).map(row))
    )
}

pub fn forecast_as_csv(forecast: &Value) -> Result<String> {
    let header =
        ["workload", "used_usd", "allocated_usd", "forecast_used_usd", "forecast_allocated_usd", "override_usd"];
    csv(header.into_iter(), items(&forecast["workloads"]).map(|own| header.map(|field| own[field].clone()).into()))
}

pub fn arms(report: &Value) -> String {
    let row = |arm: &Value| {
        let errors = arm["errors"].as_object().into_iter().flatten().map(|(code, count)| format!("{count} {code}"));
        let times = [("first_token_ms", "p50"), ("first_token_ms", "p95"), ("total_ms", "p50"), ("total_ms", "p95")];
        let counts = [
            cell(&arm["model"]),
            Vec::from_iter(errors).join(", "),
            arm["requests"].to_string(),
            arm["failed_requests"].to_string(),
        ];
        let prices =
            ["used_usd", "used_usd_per_request", "used_usd_per_million_tokens"].map(|field| usd(arm[field].as_f64()));
        counts.into_iter().chain(times.map(|(field, rank)| milliseconds(&arm[field][rank]))).chain(prices).collect()
    };
    let header = [
        "arm",
        "errors",
        "requests",
        "failed",
        "TTFT p50",
        "TTFT p95",
        "total p50",
        "total p95",
        "used",
        "an answer",
        "1M tokens",
    ];
    let cut = report["only_latest_rows"].as_u64().map(|rows| format!("\nThis is of the latest {rows} requests.\n"));
    match items(&report["arms"]).len() {
        0 => "No request went through a split of that name in this period.\n".into(),
        _ => output::table(&header, 2, items(&report["arms"]).map(row)) + &cut.unwrap_or_default(),
    }
}
