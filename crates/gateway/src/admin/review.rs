//! The review of the last week or month: what was spent, what changed, where the month is heading, and what to do.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use aloft_ledger::report::{Dimension, Forecast, Query, Report};
use aloft_ledger::{Error, Event, Ledger};
use aloft_registry::{Registry, ReviewPeriod};
use aloft_types::{CostKind, Named, NanoUsd, Period, Workload};
use jiff::Timestamp;
use jiff::tz::Offset;
use serde_json::Value;

use super::state::Admin;
use crate::telemetry::Notifier;

const LOOK_INTERVAL: Duration = Duration::from_secs(60);
const DAY: Duration = Duration::from_secs(86_400);
const SHOWN_CHANGES: usize = 5;
const SHOWN_ADVICE: usize = 3;
const SENT: &str = "review.send";

pub struct Review {
    kind: ReviewPeriod,
    latest: Report,
    earlier: Report,
    forecast: Forecast,
    /// As `aloft advise --json` has it.
    advice: Result<Value, String>,
}

impl Review {
    /// Of the last whole week or month before `now`.
    pub async fn read(
        ledger: &Ledger,
        kind: ReviewPeriod,
        now: Timestamp,
        advice: Result<Value, String>,
    ) -> Result<Self, Error> {
        let report = async |period| ledger.report(&Query::over(&[Dimension::Workload, Dimension::Model], period)).await;
        let period = last_period(kind, now);
        let earlier = report(last_period(kind, period.start)).await?;
        Ok(Self {
            kind,
            latest: report(period).await?,
            earlier,
            forecast: ledger.forecast(Period::Month, now).await?,
            advice,
        })
    }

    /// To the deployment's webhook, and to each workload's own. It returns the latter, for a caller that must flush them.
    pub fn send(&self, registry: &Registry, notifier: &Notifier) -> Vec<Notifier> {
        notifier.send(&self.text(registry, None));
        let send_own = |workload: &Workload| {
            let own = Notifier::default().and_to(Some(registry.workload_webhooks.get(&*workload.name)?));
            own.send(&self.text(registry, Some(&workload.name)));
            Some(own)
        };
        registry.workloads.iter().filter_map(send_own).collect()
    }

    /// That of one `workload` tells nothing of the others.
    pub fn text(&self, registry: &Registry, workload: Option<&str>) -> String {
        let spent = |report: &Report| match workload {
            None => report.all_machines().billed,
            Some(_) => NanoUsd(
                report
                    .rows
                    .iter()
                    .filter(|(keys, _)| keys[0].as_deref() == workload)
                    .map(|(_, row)| row.allocated.0)
                    .sum(),
            ),
        };
        let (first, last) = (self.latest.period.start, self.latest.period.end - DAY);
        let whose = workload.map(|name| format!(" of the workload {name}")).unwrap_or_default();
        let unit = if self.kind == ReviewPeriod::Weekly { "week" } else { "month" };
        let (latest, earlier) = (spent(&self.latest), spent(&self.earlier));
        let growth = (earlier.0 > 0).then(|| format!(" ({:+.0}%)", (latest.usd() / earlier.usd() - 1.0) * 100.0));
        let mut lines = vec![
            format!(
                "The {} review{whose}, for {} to {} UTC.",
                self.kind.name(),
                first.strftime("%F"),
                last.strftime("%F")
            ),
            format!("Spent: {latest}, against {earlier} the {unit} before{}.", growth.unwrap_or_default()),
        ];
        lines.extend(self.outlook(registry, workload));
        for (title, items) in
            [("The biggest changes:", self.changes(workload)), ("The top advice:", self.top_advice(workload))]
        {
            lines.extend((!items.is_empty()).then(|| title.to_owned()));
            lines.extend(items.iter().map(|item| format!("- {item}")));
        }
        lines.join("\n")
    }

    /// The month's forecast, and the monthly budgets beside it. For the whole deployment, only those that it exceeds.
    fn outlook(&self, registry: &Registry, workload: Option<&str>) -> Vec<String> {
        let own = |name: &str| self.forecast.workloads.get(name).copied().unwrap_or_default();
        let total = workload.map_or(self.forecast.billed, |name| own(name).allocated);
        let month = self.forecast.period.start.strftime("%B");
        let mut lines =
            vec![format!("The forecast for {month} is {}, of which {} is spent.", total.at_end, total.so_far)];
        for Workload { name, budget, .. } in &registry.workloads {
            let Some(budget) = budget.filter(|budget| budget.per == Period::Month) else { continue };
            let counted = if budget.counts == CostKind::Used { own(name).used } else { own(name).allocated };
            let limit = NanoUsd(budget.limit.0.saturating_add(own(name).overrides.0));
            if workload.map_or(counted.at_end > limit, |own| own == &**name) {
                let kind = budget.counts.name();
                lines.push(format!(
                    "{name} is heading for {} of {kind} cost, with a budget of {limit}.",
                    counted.at_end
                ));
            }
        }
        lines
    }

    fn changes(&self, workload: Option<&str>) -> Vec<String> {
        let mut changes = Vec::new();
        for keys in self.latest.rows.keys().chain(self.earlier.rows.keys()).collect::<BTreeSet<_>>() {
            let [earlier, latest] = [&self.earlier, &self.latest]
                .map(|report| report.rows.get(keys).map_or(NanoUsd(0), |row| row.allocated));
            if let [Some(own), Some(model)] = &keys[..]
                && workload.is_none_or(|name| name == own)
            {
                changes.push((format!("{own} on {model}"), earlier, latest));
            }
        }
        if workload.is_none() {
            changes.push((
                "unallocated idle time".into(),
                self.earlier.all_machines().unallocated,
                self.latest.all_machines().unallocated,
            ));
        }
        changes.retain(|(_, earlier, latest)| earlier != latest);
        changes.sort_by_key(|(_, earlier, latest)| std::cmp::Reverse(earlier.0.abs_diff(latest.0)));
        changes
            .iter()
            .take(SHOWN_CHANGES)
            .map(|(what, earlier, latest)| format!("{what}: from {earlier} to {latest}"))
            .collect()
    }

    fn top_advice(&self, workload: Option<&str>) -> Vec<String> {
        let items = match &self.advice {
            Ok(advice) => advice["advice"].as_array().map_or(&[][..], Vec::as_slice),
            Err(problem) if workload.is_none() => {
                return vec![format!("There is none: {}", problem.lines().next().unwrap_or_default())];
            }
            Err(_) => &[],
        };
        let line = |item: &Value| {
            let saving = NanoUsd::from_usd(item["monthly_saving_usd"].as_f64()?)?;
            Some(format!("{} In simulation that saves {saving} a month.", item["summary"].as_str()?))
        };
        items
            .iter()
            .filter(|item| workload.is_none_or(|name| item["workload"] == name))
            .filter_map(line)
            .take(SHOWN_ADVICE)
            .collect()
    }
}

impl Admin {
    /// Sends each review once, for ever. One that fell due while no gateway ran is sent late.
    pub async fn send_reviews(&self) {
        self.catalog.loaded().await;
        loop {
            if let Err(error) = self.send_review_if_due().await {
                tracing::warn!(%error, "cannot make the review; trying again");
            }
            tokio::time::sleep(LOOK_INTERVAL).await;
        }
    }

    async fn send_review_if_due(&self) -> Result<(), Error> {
        let Ok(registry) = self.catalog.now().map(|catalog| std::sync::Arc::clone(&catalog.registry)) else {
            return Ok(());
        };
        let Some(kind) = registry.review else { return Ok(()) };
        let now = Timestamp::now();
        let period = last_period(kind, now);
        let subject = format!("{} {}", kind.name(), period.start.strftime("%F"));
        if self.ledger.has_event(SENT, &subject).await?
            || self.ledger.first_activity().await?.is_none_or(|first| first >= period.end)
        {
            return Ok(());
        }
        let review = Review::read(&self.ledger, kind, now, self.advice().await).await?;
        let detail = format!("{} billed", review.latest.all_machines().billed);
        self.ledger.add_event(&Event::new("aloft", SENT, &subject, detail)).await?;
        review.send(&registry, &self.notifier);
        Ok(())
    }
}

/// The last whole one that had ended by `time`. A week begins on a Monday, in UTC.
fn last_period(kind: ReviewPeriod, time: Timestamp) -> Range<Timestamp> {
    match kind {
        ReviewPeriod::Monthly => Period::Month.around(Period::Month.around(time).start - DAY),
        ReviewPeriod::Weekly => {
            let days_gone = Offset::UTC.to_datetime(time).weekday().to_monday_zero_offset() as u32;
            let end = Period::Day.around(time).start - DAY * days_gone;
            end - DAY * 7..end
        }
    }
}
