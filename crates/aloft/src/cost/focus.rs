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
#[derive(Default)]
struct Charge<'a> {
    day: Timestamp,
    pool: &'a str,
    tier: &'a str,
    /// The workload, its owner and the model. `None` for idle time that no workload carries.
    usage: Option<(&'a str, Option<&'a str>, &'a str)>,
    figures: Figures,
    idle_hours: f64,
}

pub fn export(report: &Report) -> Result<String> {
    let mut charges = Vec::new();
    for (keys, &figures) in &report.rows {
        // A request that was refused before it reached a pool costs nothing.
        if let [Some(day), Some(pool), Some(tier), Some(workload), owner, Some(model)] = &keys[..] {
            let usage = Some((&**workload, owner.as_deref(), &**model));
            charges.push(Charge { day: format!("{day}T00:00Z").parse()?, pool, tier, usage, figures, idle_hours: 0.0 });
        }
    }
    for (PoolDay { pool, tier, day }, bill) in report.pool_days.iter().filter(|(_, bill)| bill.unallocated.0 > 0) {
        let figures = Figures { allocated: bill.unallocated, ..Figures::default() };
        charges.push(Charge {
            day: *day,
            pool,
            tier,
            usage: None,
            figures,
            idle_hours: bill.machine_time.as_secs_f64() / 3600.0,
        });
    }
    charges.sort_by_key(|charge| charge.day);
    let header = Charge::default().columns(report);
    csv(header.keys().map(String::as_str), charges.iter().map(|charge| charge.columns(report).into_values().collect()))
}

impl Charge<'_> {
    fn columns(&self, report: &Report) -> Map<String, Value> {
        let time = |time: Timestamp| format!("{time:.0}");
        let decimal = |amount: NanoUsd| format!("{:.9}", amount.usd());
        let day = Period::Day.around(self.day);
        let month = Period::Month.around(self.day);
        let cost = decimal(self.figures.allocated);
        let (workload, model) = (self.usage.map(|usage| usage.0), self.usage.map(|usage| usage.2));
        let (description, quantity, unit) = match model {
            Some(model) => {
                (format!("Inference on {model}, with its share of idle time"), self.figures.tokens() as f64, "Tokens")
            }
            None => ("Idle time with no use to follow".to_owned(), self.idle_hours, "Hours"),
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
            ("CommitmentDiscountStatus", if_reserved(if model.is_some() { "Used" } else { "Unused" }).into()),
            ("CommitmentDiscountType", if_reserved("Reserved pool").into()),
            ("ConsumedQuantity", model.and(Some(&*quantity)).into()),
            ("ConsumedUnit", model.and(Some(unit)).into()),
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
