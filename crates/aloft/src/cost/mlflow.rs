//! Writing each run's cost onto the run, as metrics, through MLflow's REST API.

use aloft_ledger::report::{FOLDED, Figures, Report};
use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use serde_json::{Value, json};
use ureq::http::Request;

use crate::http::{REQUEST_LIMIT, exchange};
use crate::output::{self, printable};

pub const BY: &str = "tag:mlflow_run_id";

/// One run that MLflow refuses does not stop the others.
pub fn write(url: &str, report: &Report) -> Result<()> {
    let runs = report.rows.iter().filter_map(|(keys, figures)| Some((keys[0].as_deref()?, figures)));
    let (folded, runs): (Vec<_>, Vec<_>) = runs.partition(|&(run, _)| run == FOLDED);
    if runs.is_empty() && folded.is_empty() {
        return Ok(output::print("No request in this period has an mlflow_run_id tag.\n")?);
    }
    let mut refused = 0;
    for &(run, figures) in &runs {
        let mut request = Request::post(format!("{}/api/2.0/mlflow/runs/log-batch", url.trim_end_matches('/')));
        if let Some(credentials) = credentials() {
            request = request.header("authorization", credentials);
        }
        let body = json!({ "run_id": run, "metrics": metrics(figures) }).to_string();
        let (status, answer) = exchange(request, body, REQUEST_LIMIT).context("cannot reach MLflow")?;
        let outcome = if status == 200 && answer.is_object() {
            format!("{} used, {} allocated", figures.used(), figures.allocated)
        } else {
            refused += 1;
            format!("not written: {status} {}", answer["message"].as_str().unwrap_or_default())
        };
        output::print(&(printable(&format!("{run}: {outcome}")) + "\n"))?;
    }
    if refused > 0 {
        bail!("MLflow refused {refused} of {} runs", runs.len());
    }
    if let [(_, figures)] = folded[..] {
        let Figures { measures, allocated, .. } = figures;
        bail!(
            "{allocated} for {} requests is on no run, since their run ids were folded\n  help: a higher --limit may show them",
            measures.requests
        );
    }
    Ok(())
}

/// All at step 0, where the latest replaces the one before, so that writing again is harmless.
fn metrics(figures: &Figures) -> Value {
    let measures = figures.measures;
    let now = Timestamp::now().as_millisecond();
    let values = [
        ("used_usd", figures.used().usd()),
        ("allocated_usd", figures.allocated.usd()),
        ("requests", measures.requests as f64),
        ("input_tokens", measures.input_tokens as f64),
        ("output_tokens", measures.output_tokens as f64),
    ];
    values
        .iter()
        .map(|(name, value)| json!({ "key": format!("aloft.{name}"), "value": value, "timestamp": now, "step": 0 }))
        .collect()
}

/// From the variables that MLflow's own client reads, and in its order.
fn credentials() -> Option<String> {
    let variable = |name| std::env::var(format!("MLFLOW_TRACKING_{name}")).ok().filter(|value| !value.is_empty());
    let login = variable("USERNAME").zip(variable("PASSWORD"));
    let basic = login.map(|(name, password)| format!("Basic {}", BASE64_STANDARD.encode(format!("{name}:{password}"))));
    basic.or_else(|| Some(format!("Bearer {}", variable("TOKEN")?)))
}
