//! `aloft request`.

use anyhow::{Context, Result};
use serde_json::Value;

use crate::Config;
use crate::admin::{Target, escaped};
use crate::output::{self, cell, items, milliseconds, printable, usd};

/// A figure is worth pointing out when it is this many times its usual size.
const UNUSUAL: f64 = 2.0;
/// And a wait, when it is this share of the whole time.
const LONG_WAIT: f64 = 0.25;

#[derive(clap::Args)]
pub struct Options {
    /// Its reply's `id` or x-request-id, or the x-request-id that its client sent
    id: String,
    #[command(flatten)]
    target: Target,
}

pub fn run(config: &Config, Options { id, target }: &Options) -> Result<()> {
    let request = target.read(config, &format!("requests/{}", escaped(id.trim())), &[], async |ledger| {
        let unknown = "the ledger has no request with that id\n  help: a request is recorded when it ends, and kept for `retention`";
        Ok(ledger.explain(id.trim(), None).await?.context(unknown)?.to_json())
    })?;
    Ok(if target.json { output::print_json(&request) } else { output::print(&as_text(&request)) }?)
}

fn as_text(request: &Value) -> String {
    let mut text = String::new();
    for field in [
        "id",
        "client_request_id",
        "custom_id",
        "arrived_at",
        "workload",
        "key",
        "user",
        "tags",
        "split",
        "model",
        "outcome",
        "cache",
    ] {
        if let Some(value) = request[field].as_str().filter(|value| !value.is_empty()) {
            text += &format!("{:<19}{}\n", field.replace('_', " "), printable(value));
        }
    }
    let count: fn(&Value) -> String = |value| output::or_dash(value.as_u64());
    let figures = [
        ("attempts", "attempts", count),
        ("wait in the queue", "queue_ms", milliseconds),
        ("first token", "first_token_ms", milliseconds),
        ("whole answer", "total_ms", milliseconds),
        ("tokens in", "input_tokens", count),
        ("of those, cached", "prefix_cached_tokens", count),
        ("tokens out", "output_tokens", count),
        ("used cost", "used_usd", |value| usd(value.as_f64())),
        ("of that, prefill", "prefill_usd", |value| usd(value.as_f64())),
    ];
    let rows =
        figures.map(|(name, field, shown)| vec![name.into(), shown(&request[field]), shown(&request["usual"][field])]);
    text += &format!("\n{}", output::table(&["", "this request", "median of the hour before"], 1, rows));

    let worker = |own: &Value| {
        let names = ["worker", "model", "pool", "tier", "outcome"].map(|field| cell(&own[field]));
        let figures = [
            count(&own["prefill_tokens"]),
            count(&own["output_tokens"]),
            milliseconds(&own["used_ms"]),
            usd(own["used_usd"].as_f64()),
        ];
        names.into_iter().chain(figures).collect()
    };
    if items(&request["workers"]).len() > 0 {
        let header = ["worker", "model", "pool", "tier", "outcome", "prefilled", "generated", "time used", "cost"];
        text += &format!("\n{}", output::table(&header, 5, items(&request["workers"]).map(worker)));
    }
    causes(request).iter().fold(text, |text, cause| format!("{text}\n{}\n", printable(cause)))
}

/// Why it may have been slow or dear.
fn causes(request: &Value) -> Vec<String> {
    let number = |field: &str| request[field].as_f64().unwrap_or(0.0);
    let times_usual = |field: &str| {
        Some(number(field) / request["usual"][field].as_f64()?.max(1.0)).filter(|&times| times >= UNUSUAL)
    };
    let is_slow = times_usual("first_token_ms").or(times_usual("total_ms")).is_some();
    let passed_over = request["passed_over"].is_object().then_some(&request["passed_over"]);
    let causes = [
        passed_over.map(|first| {
            format!("It went first to {}, which failed with {}.", cell(&first["model"]), cell(&first["error"]))
        }),
        (passed_over.is_none() && number("attempts") > 1.0)
            .then(|| "It was sent again, after a failure or to leave a machine that was ending.".into()),
        (number("queue_ms") > number("total_ms") * LONG_WAIT).then(|| {
            format!("It spent {:.0}% of its time in the queue.", number("queue_ms") / number("total_ms") * 100.0)
        }),
        (is_slow && number("concurrent_requests") > 0.0)
            .then(|| format!("Its machine had {} other requests when it arrived.", request["concurrent_requests"])),
        times_usual("input_tokens").map(|times| format!("Its prompt is {times:.1} times as long as usual.")),
        times_usual("output_tokens").map(|times| format!("Its answer is {times:.1} times as long as usual.")),
        (number("used_usd") != number("original_used_usd"))
            .then(|| format!("Its price has been corrected from {}.", usd(number("original_used_usd")))),
    ];
    causes.into_iter().flatten().collect()
}
