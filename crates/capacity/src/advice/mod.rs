//! What to change to pay less. Each change is an edit of `models.toml`, and is judged by replaying the ledger's traffic on
//! the deployment that the edited file describes.

mod change;
mod doubts;
mod history;
mod machines;
mod models;
mod replay;
mod search;
mod speeds;

use std::path::Path;

use anyhow::Result;
use serde::Serialize;

pub use history::{History, PastPool, PastRequest};

use crate::scenario::SECONDS_PER_MONTH;
use crate::tables::{dollars, percent};
use change::Deployment;
use doubts::Doubts;
use search::{Adviser, Proposal, Trial};

/// A smaller saving is within the simulator's noise, or not worth an edit.
const LEAST_SHARE_SAVED: f64 = 0.03;
const LEAST_MONTHLY_USD: f64 = 1.0;
/// Of each kind of change, since each takes several replays.
const MAX_SUBJECTS: usize = 12;

#[derive(Debug, Default, Serialize)]
pub struct Advice {
    /// The largest saving first.
    pub advice: Vec<Item>,
    /// Of all the items together.
    pub monthly_saving_usd: f64,
    /// What the replay of the deployment as it is cost, for comparing with the ledger.
    pub replayed_usd: Option<f64>,
    pub notes: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Item {
    pub kind: &'static str,
    pub summary: String,
    pub monthly_saving_usd: f64,
    pub evidence: String,
    /// Keys to set in `models.toml`.
    pub edit: String,
    pub slo_attainment_before: f64,
    pub slo_attainment_after: f64,
    /// A command to run first, for a change that can alter answers.
    pub verify: Option<String>,
    /// The one whose owner must act.
    pub workload: Option<String>,
}

type Finder = fn(&Adviser<'_>, &Trial, &str) -> Option<Proposal>;

/// `text` is the registry's file at `path`. `spot_share` is the price of spot as a share of on-demand, if the operator knows it.
pub fn advise(text: &str, path: &Path, history: &History, spot_share: Option<f64>) -> Result<Advice> {
    let deployment = Deployment::read(text, path)?;
    let adviser = Adviser::new(history, &deployment, spot_share);
    let Doubts { mut notes, are_serious } = doubts::of_traffic(&adviser.replay, &deployment.registry);
    let original = match adviser.baseline(deployment) {
        Ok(original) if !are_serious => original,
        outcome => {
            notes.extend(outcome.err().map(|error| format!("This deployment cannot be simulated: {error:#}")));
            return Ok(Advice { notes, ..Advice::default() });
        }
    };
    let registry = &original.deployment.registry;
    notes.extend(doubts::of_bill(history, original.outcome.machines_bill));
    notes.extend(models::not_covered(&adviser, registry));
    if original.outcome.bill <= 0.0 {
        notes.push("Nothing that was replayed has a price. Set `hourly_usd` on the pools.".into());
        return Ok(Advice { notes, ..Advice::default() });
    }

    let pools = dearest_first(registry.pools.iter().map(|pool| &pool.name), |pool| history.pool(pool).billed_usd);
    let requests_of =
        |matches: &dyn Fn(&PastRequest) -> bool| history.requests.iter().filter(|own| matches(own)).count() as f64;
    let hosted = dearest_first(registry.models.iter().map(|model| &model.name), |model| adviser.busy_seconds(model));
    let upstreams =
        dearest_first(registry.upstreams.iter().map(|own| &own.name), |name| requests_of(&|own| &*own.model == name));
    let workloads = Vec::from_iter(registry.workloads.iter().map(|own| own.name.to_string()));
    let workloads = dearest_first(workloads.iter(), |name| requests_of(&|own| &*own.workload == name));
    // Each is tried on top of those before it, so the changes that alter the least come first.
    let stages: [(&[String], Finder); _] = [
        (&pools, machines::end_idle_machines),
        (&pools, machines::keep_fewer),
        (&pools, machines::lower_schedule),
        (&hosted, models::fewer_replicas),
        (&pools, machines::idle_timeout),
        (&pools, models::scale_to_zero),
        (&hosted, models::share_machine),
        (&workloads, models::move_to_batch),
        (&pools, machines::use_spot),
        (&pools, machines::keep_more),
        (&hosted, models::bridge),
        (&hosted, models::lower_precision),
        (&hosted, models::pay_per_token),
        (&upstreams, models::self_host),
    ];

    let monthly = |usd: f64| usd * SECONDS_PER_MONTH / history.seconds;
    let is_worthwhile =
        |saving: f64| saving >= original.outcome.bill * LEAST_SHARE_SAVED && monthly(saving) >= LEAST_MONTHLY_USD;
    let (mut current, mut items) = (original.clone(), Vec::new());
    for (subjects, find) in stages {
        for subject in subjects {
            let Some(proposal) =
                find(&adviser, &current, subject).filter(|own| is_worthwhile(current.saving(&own.trial)))
            else {
                continue;
            };
            // Its own saving is what an operator gets by applying it alone, so that is shown wherever it has one.
            let alone = (!items.is_empty()).then(|| adviser.attempt(&original, &proposal.trial.change)).flatten();
            let item = match alone.filter(|alone| is_worthwhile(original.saving(alone))) {
                Some(alone) => proposal.item(&original, &alone, false, monthly),
                None => proposal.item(&current, &proposal.trial, !items.is_empty(), monthly),
            };
            items.push(item);
            current = proposal.trial;
        }
    }
    items.sort_by(|a, b| b.monthly_saving_usd.total_cmp(&a.monthly_saving_usd));
    Ok(Advice {
        advice: items,
        monthly_saving_usd: monthly(original.saving(&current)),
        replayed_usd: Some(original.outcome.bill),
        notes,
    })
}

fn dearest_first<'a>(names: impl Iterator<Item = &'a String>, weight: impl Fn(&str) -> f64) -> Vec<String> {
    let mut weighed = Vec::from_iter(names.map(|name| (weight(name), name)));
    weighed.sort_by(|a, b| b.0.total_cmp(&a.0));
    weighed.into_iter().take(MAX_SUBJECTS).map(|(_, name)| name.clone()).collect()
}

impl Proposal {
    fn item(&self, before: &Trial, after: &Trial, needs_others: bool, monthly: impl Fn(f64) -> f64) -> Item {
        let [bill_before, bill_after] = [before, after].map(|trial| dollars(monthly(trial.outcome.bill)));
        let [slo_before, slo_after] = [before, after].map(|trial| trial.outcome.slo_attainment());
        let condition = if needs_others { " That is with the other advice applied." } else { "" };
        Item {
            kind: self.kind,
            summary: self.summary.clone(),
            monthly_saving_usd: monthly(before.saving(after)),
            evidence: format!(
                "{} In the replay, the bill goes from {bill_before} to {bill_after} a month, and the requests within the SLO from {} to {}.{condition}",
                self.evidence,
                percent(slo_before),
                percent(slo_after)
            ),
            edit: after.change.to_toml(),
            slo_attainment_before: slo_before,
            slo_attainment_after: slo_after,
            verify: self.verify.clone(),
            workload: self.workload.clone(),
        }
    }
}
