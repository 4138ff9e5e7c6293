//! The report, for people.

use aloft_ledger::report::{Bill, FOLDED, Figures, Report};
use aloft_types::NanoUsd;

use crate::output::table;

const FIGURES: [&str; 10] =
    ["requests", "failed", "tokens in", "tokens out", "used", "allocated", "an answer", "1M tokens", "1M in", "1M out"];

pub fn render(report: &Report) -> String {
    let minute = |time: jiff::Timestamp| time.strftime("%F %R").to_string();
    let mut text = format!("From {} to {} UTC\n\n", minute(report.period.start), minute(report.period.end));
    if report.pool_days.is_empty() && report.rows.is_empty() {
        return text + "Nothing ran in this period.\n";
    }
    text += &(requests(report) + "\n" + &pools(report) + "\n");

    let all = report.all_requests();
    let unallocated = report.all_machines().unallocated;
    text += "Allocated is used cost plus a share of the idle, and the unit prices are of that.\n";
    if unallocated.0 > 0 {
        text += &format!("{unallocated} is unallocated: a pool was idle, with no use that day to follow.\n");
    }
    if !report.corrections.is_empty() {
        text +=
            "Prices in this period have been corrected: `aloft reprice` lists how, and --original leaves that out.\n";
    }
    if report.carried_in.0 > 0 {
        text += &format!(
            "{} of the bill is time before this period, used by requests that ended in it.\n",
            report.carried_in
        );
    }
    let folded = report.folded();
    if folded != Figures::default() {
        text += &format!(
            "{} for {} requests is under {FOLDED}: their tags or users had too many different values to keep or to list.\n",
            folded.allocated,
            grouped(folded.measures.requests)
        );
    }
    let measures = all.measures;
    text + &format!(
        "Saved: {} by {} cache hits, and about {} by {} tokens of cached prefixes.\n",
        NanoUsd(measures.saved_nano_usd),
        grouped(measures.cache_hits),
        all.prefix_saving,
        grouped(measures.prefix_tokens),
    )
}

fn requests(report: &Report) -> String {
    let names: Vec<String> = report.by.iter().map(ToString::to_string).collect();
    let header: Vec<&str> = names.iter().map(String::as_str).chain(FIGURES).collect();
    let row = |mut cells: Vec<String>, figures: &Figures| {
        cells.resize(names.len(), String::new());
        let measures = figures.measures;
        cells
            .extend([measures.requests, measures.failures, measures.input_tokens, measures.output_tokens].map(grouped));
        cells.extend([figures.used(), figures.allocated].map(|amount| amount.to_string()));
        let prices = [
            figures.per_request(),
            figures.per_million_tokens(),
            figures.per_million_input_tokens(),
            figures.per_million_output_tokens(),
        ];
        cells.extend(prices.map(|price| price.map_or("-".into(), |price| price.to_string())));
        cells
    };
    let labels =
        |keys: &[Option<String>]| keys.iter().map(|key| key.as_deref().unwrap_or("(none)").to_owned()).collect();
    let rows = report.ranked_rows().into_iter().map(|(keys, figures)| row(labels(keys), figures));
    table(&header, names.len(), rows.chain([row(vec!["total".into()], &report.all_requests())]))
}

fn pools(report: &Report) -> String {
    let row = |(pool, tier): (&str, &str), bill: Bill| {
        let money = [bill.billed, bill.used, bill.idle()].map(|amount| amount.to_string());
        let hours = format!("{:.2}", bill.machine_time.as_secs_f64() / 3600.0);
        let rates = [format!("{:.1}%", bill.utilization() * 100.0), format!("{:.1}", bill.useful_tokens_per_second())];
        [pool.to_owned(), tier.to_owned(), hours].into_iter().chain(money).chain(rates).collect()
    };
    let pools = report.pools();
    let total = (pools.len() > 1).then(|| row(("total", ""), report.all_machines()));
    let header = ["pool", "tier", "hours", "billed", "used", "idle", "utilization", "useful tokens/s"];
    table(&header, 2, pools.into_iter().map(|(key, bill)| row(key, bill)).chain(total))
}

/// 1,234,567.
fn grouped(count: u64) -> String {
    if count < 1000 { count.to_string() } else { format!("{},{:03}", grouped(count / 1000), count % 1000) }
}
