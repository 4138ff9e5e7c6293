//! The report as programs read it. These names are interface.

use aloft_types::NanoUsd;
use serde_json::{Map, Value};

use super::{Bill, Figures, Report};

#[derive(Default)]
struct Fields(Map<String, Value>);

impl Fields {
    fn with(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.0.insert(name.to_owned(), value.into());
        self
    }

    /// A total, and its exact twin.
    fn money(self, name: &str, amount: NanoUsd) -> Self {
        self.with(&format!("{name}_usd"), amount.usd()).with(&format!("{name}_nano_usd"), amount.0)
    }

    fn bill(self, bill: &Bill) -> Self {
        self.money("billed", bill.billed)
            .money("used", bill.used)
            .money("idle", bill.idle())
            .money("unallocated", bill.unallocated)
            .with("utilization", bill.utilization())
            .with("useful_tokens_per_second", bill.useful_tokens_per_second())
            .with("machine_seconds", bill.machine_time.as_secs_f64())
    }

    fn figures(self, figures: &Figures) -> Self {
        let measures = &figures.measures;
        self.with("requests", measures.requests)
            .with("failed_requests", measures.failures)
            .with("cache_hits", measures.cache_hits)
            .with("input_tokens", measures.input_tokens)
            .with("output_tokens", measures.output_tokens)
            .with("prefix_cached_tokens", measures.prefix_tokens)
            .money("used", figures.used())
            .money("allocated", figures.allocated)
            .with("usd_per_request", figures.per_request().map(NanoUsd::usd))
            .with("usd_per_million_tokens", figures.per_million_tokens().map(NanoUsd::usd))
            .with("usd_per_million_input_tokens", figures.per_million_input_tokens().map(NanoUsd::usd))
            .with("usd_per_million_output_tokens", figures.per_million_output_tokens().map(NanoUsd::usd))
            .with("used_usd_per_million_tokens", figures.used_per_million_tokens().map(NanoUsd::usd))
            .money("response_cache_saved", NanoUsd(measures.saved_nano_usd))
            .money("prefix_cache_saved", figures.prefix_saving)
    }
}

impl Report {
    pub fn to_json(&self) -> Value {
        let pool = |((pool, tier), bill): ((&str, &str), Bill)| {
            Fields::default().with("pool", pool).with("tier", tier).bill(&bill).0
        };
        let folded = self.folded();
        let fields = Fields::default()
            .with("since", self.period.start.to_string())
            .with("until", self.period.end.to_string())
            .bill(&self.all_machines())
            .money("carried_in", self.carried_in)
            .figures(&self.all_requests())
            .with("folded_requests", folded.measures.requests)
            .money("folded", folded.allocated)
            .with("corrections", self.corrections.clone())
            .with("pools", self.pools().into_iter().map(pool).collect::<Value>())
            .with(
                "rows",
                self.ranked_rows().into_iter().map(|(keys, figures)| self.row_fields(keys, figures)).collect::<Value>(),
            );
        fields.0.into()
    }

    /// One of the JSON's `rows`.
    pub fn row_fields(&self, keys: &[Option<String>], figures: &Figures) -> Map<String, Value> {
        let keyed = self
            .by
            .iter()
            .zip(keys)
            .fold(Fields::default(), |fields, (by, key)| fields.with(&by.to_string(), key.as_deref()));
        keyed.figures(figures).0
    }
}
