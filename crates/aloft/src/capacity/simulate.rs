//! `aloft simulate`.

use std::path::PathBuf;
use std::time::Duration;

use aloft_capacity::simulate::{Policy, Setting};
use aloft_capacity::{html, tables};
use aloft_registry::parse_name;
use aloft_types::{Named, Span};
use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::options::{FleetOptions, TrafficOptions};
use super::report::{check_writable, text, write};
use crate::{Config, output};

/// Past this, the search for a fleet that is large enough would be long, and tell nothing.
const MAX_HOPELESS_SHARE: f64 = 0.5;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    fleet: FleetOptions,
    /// Any of aloft, static, threshold and clairvoyant, with commas between [default: all]
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = parse_name::<Policy>)]
    policy: Vec<Policy>,
    /// Simulate every request of a large fleet, and not one part of it
    #[arg(long)]
    exact: bool,
    /// Write a report with plots
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    traffic: TrafficOptions,
}

pub fn run(config: &Config, options: &Options) -> Result<()> {
    let (scenario, spot_trace) = options.fleet.read(config, &options.traffic)?;
    if let Some(path) = &options.html {
        check_writable(path)?;
    }
    let setting = Setting { is_exact: options.exact, ..Setting::new(&scenario, spot_trace.as_deref())? };
    let hopeless = setting.hopeless_share();
    let why = format!(
        "{:.0}% of requests are too long for any pool's `kv_tokens`, or to be prefilled within `first_token`",
        hopeless * 100.0
    );
    ensure!(hopeless < MAX_HOPELESS_SHARE, why);
    if hopeless > 1.0 - scenario.slo.attainment {
        eprintln!("No fleet can meet the SLO: {why}.");
    }
    for policy in &options.policy {
        policy.check(&setting)?;
    }
    let mut runs = Vec::new();
    for policy in Policy::ALL {
        let is_default = options.policy.is_empty() && policy.check(&setting).is_ok();
        if is_default || options.policy.contains(policy) {
            eprintln!("simulating {}", policy.name());
            runs.push((policy.name(), policy.run(&setting)?));
        }
    }

    let span = Span(Duration::from_secs_f64(setting.duration));
    let peak = setting.peak_rate();
    let title =
        format!("{}: {span} at up to {} requests a second", options.fleet.scenario.display(), tables::figure(peak));
    if let Some(path) = &options.html {
        write(path, &html::simulation(&title, &scenario.slo, &runs))?;
    }
    if options.fleet.json {
        let policies: Value = runs.iter().map(|(name, run)| (*name, json!(run))).collect();
        let report = json!({ "simulated": true, "seconds": setting.duration, "seed": setting.seed, "peak_rate": peak, "policies": policies });
        return Ok(output::print_json(&report)?);
    }
    let first = runs.iter().find_map(|(name, run)| Some((name, run.traffic.as_ref()?)));
    let latencies = first.map(|(name, traffic)| {
        format!("\nUnder {name}, of {} requests:\n{}", traffic.requests, text(tables::latencies(traffic)))
    });
    let table = text(tables::policies(&runs))
        + &tables::notes(&runs).iter().map(|note| format!("{note}\n")).collect::<String>();
    let models = runs.iter().find_map(|(_, run)| tables::models(run)).map(|table| format!("\n{}", text(table)));
    Ok(output::print(&format!(
        "{title}\nSimulated, not measured. The SLO is {}.\n\n{table}{}{}",
        scenario.slo,
        latencies.unwrap_or_default(),
        models.unwrap_or_default()
    ))?)
}
