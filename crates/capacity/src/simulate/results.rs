//! What a simulation reports.

use std::collections::BTreeMap;

use serde::Serialize;

use super::setting::Setting;
use crate::latency::Summary;

#[derive(Debug, Clone, Default, Serialize)]
pub struct Run {
    pub billed_usd: f64,
    pub slo_attainment: f64,
    pub meets_slo: bool,
    /// The share of the bill that the same requests would have taken on machines that were always full.
    pub utilization: f64,
    pub peak_machines: usize,
    pub launches: usize,
    pub preemptions: usize,
    /// The threshold's, in requests a second for each machine.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<f64>,
    /// One of this many equal parts of the fleet was simulated, and its figures multiplied.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parts: Option<usize>,
    pub pools: BTreeMap<String, Bill>,
    /// What went to the scenario's `[fallback]`. Its price is part of `billed_usd`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fallback: Option<FallbackBill>,
    /// `None` for a bound, which is computed and not simulated.
    pub traffic: Option<Summary>,
    /// Empty for a scenario with no `[models]`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub models: BTreeMap<String, ModelRun>,
    #[serde(skip)]
    pub timeline: Vec<Sample>,
}

#[derive(Debug, Clone, Serialize)]
pub struct ModelRun {
    /// The most that were ready at once.
    pub peak_replicas: usize,
    pub loads: usize,
    /// These two are `None` for a model that had no requests.
    pub meets_slo: Option<bool>,
    pub traffic: Option<Summary>,
}

#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct Bill {
    pub machine_hours: f64,
    pub billed_usd: f64,
    pub used_usd: f64,
}

#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct FallbackBill {
    pub requests: u64,
    pub billed_usd: f64,
}

/// The counts of requests run from the start.
#[derive(Debug, Clone, Copy)]
pub struct Sample {
    pub seconds: f64,
    pub requests: u64,
    pub misses: u64,
    pub reserved: usize,
    pub spot: usize,
    pub on_demand: usize,
}

impl Bill {
    pub(super) fn add(&mut self, seconds: f64, used_seconds: f64, hourly_usd: f64) {
        self.machine_hours += seconds / 3_600.0;
        self.billed_usd += seconds / 3_600.0 * hourly_usd;
        self.used_usd += used_seconds.min(seconds) / 3_600.0 * hourly_usd;
    }
}

impl Run {
    /// Of the requests.
    pub fn fallback_share(&self) -> f64 {
        let requests = self.traffic.as_ref().map_or(0, |traffic| traffic.requests);
        self.fallback.map_or(0.0, |fallback| fallback.requests as f64 / requests.max(1) as f64)
    }

    /// From a bill for each pool.
    pub(super) fn of(setting: &Setting<'_>, bills: Vec<Bill>) -> Self {
        let billed_usd: f64 = bills.iter().map(|bill| bill.billed_usd).sum();
        let used_usd: f64 = bills.iter().map(|bill| bill.used_usd).sum();
        let utilization = if billed_usd > 0.0 { used_usd / billed_usd } else { 0.0 };
        let pools = setting.pools.iter().map(|pool| pool.name.to_owned()).zip(bills).collect();
        Self { billed_usd, utilization, pools, ..Self::default() }
    }
}
