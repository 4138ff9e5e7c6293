//! The bill in the FinOps Foundation's FOCUS 1.0 format. Its rows add up to the billed total.

use aloft_ledger::report::{Figures, PoolDay, Report};
use aloft_types::{NanoUsd, Period};
use anyhow::Result;
use jiff::Timestamp;
use serde_json::{Map, Value, json};

use super::spreadsheet::csv;

pub const BY: &str = "day,pool,tier,workload,owner,model";
const PROVIDER: &str = "aloft";

/// One row of the export.
#[derive(Default, Clone, Copy)]
struct Charge<'a> {
    day: Timestamp,
    pool: &'a str,
    tier: &'a str,
    /// The workload, its owner and the model. `None` for idle time that no workload carries.
    usage: Option<(&'a str, Option<&'a str>, &'a str)>,
    figures: Figures,
    /// `Some` for a row of idle time.
    idle_hours: Option<f64>,
}

pub fn export(report: &Report) -> Result<String> {
    let mut charges = Vec::new();
    for (keys, &figures) in &report.rows {
        // A request that was refused before it reached a pool costs nothing.
        if let [Some(day), Some(pool), Some(tier), Some(workload), owner, Some(model)] = &keys[..] {
            let usage = Some((&**workload, owner.as_deref(), &**model));
            let charge = Charge { day: format!("{day}T00:00Z").parse()?, pool, tier, usage, figures, idle_hours: None };
            let idle = NanoUsd(figures.allocated.0.saturating_sub(figures.used().0));
            // A workload still carries its share of a reserved pool's idle time, but as the unused part of a commitment.
            if tier == "reserved" && idle.0 > 0 {
                charges.push(Charge { figures: Figures { allocated: figures.used(), ..figures }, ..charge });
                charges.push(charge.idle(idle, report));
            } else {
                charges.push(charge);
            }
        }
    }
    for (PoolDay { pool, tier, day }, bill) in report.pool_days.iter().filter(|(_, bill)| bill.unallocated.0 > 0) {
        charges.push(Charge { day: *day, pool, tier, ..Charge::default() }.idle(bill.unallocated, report));
    }
    charges.sort_by_key(|charge| charge.day);
    let header = Charge::default().columns(report);
    csv(header.keys().map(String::as_str), charges.iter().map(|charge| charge.columns(report).into_values().collect()))
}

impl Charge<'_> {
    fn idle(self, cost: NanoUsd, report: &Report) -> Self {
        let bill = report.pool_days.get(&PoolDay { pool: self.pool.into(), tier: self.tier.into(), day: self.day });
        let hours = bill.map_or(0.0, |bill| bill.machine_time.as_secs_f64() / 3600.0 * cost.usd() / bill.billed.usd());
        Self { figures: Figures { allocated: cost, ..Figures::default() }, idle_hours: Some(hours), ..self }
    }

    fn columns(&self, report: &Report) -> Map<String, Value> {
        let time = |time: Timestamp| format!("{time:.0}");
        let decimal = |amount: NanoUsd| format!("{:.9}", amount.usd());
        let day = Period::Day.around(self.day);
        let month = Period::Month.around(self.day);
        let cost = decimal(self.figures.allocated);
        let (workload, model) = (self.usage.map(|usage| usage.0), self.usage.map(|usage| usage.2));
        let (is_used, tokens) = (self.idle_hours.is_none(), self.figures.tokens() as f64);
        let (description, quantity, unit) = match (model, self.idle_hours) {
            (Some(model), Some(hours)) => (format!("The share of idle time that follows {model}"), hours, "Hours"),
            (Some(model), None) if self.tier == "reserved" => (format!("Inference on {model}"), tokens, "Tokens"),
            (Some(model), None) => (format!("Inference on {model}, with its share of idle time"), tokens, "Tokens"),
            (None, hours) => ("Idle time with no use to follow".to_owned(), hours.unwrap_or(0.0), "Hours"),
        };
        let quantity = format!("{quantity:.6}");
        let if_reserved = |text| (self.tier == "reserved").then_some(text);
        let tags = self.usage.map(|(workload, owner, model)| {
            json!({ "workload": workload, "owner": owner, "model": model }).to_string()
        });
        let pricing = match self.tier {
            "reserved" => "Committed",
            "spot" => "Dynamic",
            _ => "Standard",
        };
        let columns: [(&str, Value); _] = [
            ("BilledCost", cost.clone().into()),
            ("BillingAccountId", PROVIDER.into()),
            ("BillingAccountName", PROVIDER.into()),
            ("BillingCurrency", "USD".into()),
            ("BillingPeriodEnd", time(month.end).into()),
            ("BillingPeriodStart", time(month.start).into()),
            ("ChargeCategory", "Usage".into()),
            ("ChargeClass", Value::Null),
            ("ChargeDescription", description.into()),
            ("ChargeFrequency", "Usage-Based".into()),
            ("ChargePeriodEnd", time(day.end.min(report.period.end)).into()),
            ("ChargePeriodStart", time(day.start.max(report.period.start)).into()),
            ("CommitmentDiscountCategory", if_reserved("Usage").into()),
            ("CommitmentDiscountId", if_reserved(self.pool).into()),
            ("CommitmentDiscountName", if_reserved(self.pool).into()),
            ("CommitmentDiscountStatus", if_reserved(if is_used { "Used" } else { "Unused" }).into()),
            ("CommitmentDiscountType", if_reserved("Reserved pool").into()),
            ("ConsumedQuantity", is_used.then_some(&*quantity).into()),
            ("ConsumedUnit", is_used.then_some(unit).into()),
            ("ContractedCost", cost.clone().into()),
            ("EffectiveCost", cost.clone().into()),
            ("InvoiceIssuerName", PROVIDER.into()),
            ("ListCost", cost.into()),
            ("PricingCategory", pricing.into()),
            ("PricingQuantity", quantity.into()),
            ("PricingUnit", unit.into()),
            ("ProviderName", PROVIDER.into()),
            ("PublisherName", PROVIDER.into()),
            ("ResourceId", self.pool.into()),
            ("ResourceName", self.pool.into()),
            ("ResourceType", "Pool".into()),
            ("ServiceCategory", "AI and Machine Learning".into()),
            ("ServiceName", "aloft inference".into()),
            ("SubAccountId", workload.into()),
            ("SubAccountName", workload.into()),
            ("Tags", tags.into()),
            ("x_UsedCost", decimal(self.figures.used()).into()),
            ("x_Requests", self.figures.measures.requests.into()),
            ("x_InputTokens", self.figures.measures.input_tokens.into()),
            ("x_OutputTokens", self.figures.measures.output_tokens.into()),
        ];
        columns.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }
}
