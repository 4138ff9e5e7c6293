//! The check's findings, as `--json` prints them, and the targets that they are held to.

use serde_json::{Value, json};

use crate::output::{cell, items};

/// What counts as a small batch, on which q8 should be quicker than bf16.
const MOST_SMALL_SEQUENCES: u64 = 64;

pub struct Report(pub Value);

impl Report {
    pub fn new() -> Self {
        Self(json!({
            "ok": false, "device": null, "peak": null, "kernels": [], "logits": [], "timed": null, "targets": [], "speeds": [],
            "problems": [], "transformers": {}, "long_prompts": [], "attention": [], "products": [], "served": [], "pytorch": {},
            "stages": [],
        }))
    }

    /// Lists grow, objects are merged, and anything else is replaced.
    pub fn add(&mut self, results: Value) {
        merge(&mut self.0, results);
    }

    pub fn finish(self) -> Value {
        let Self(mut report) = self;
        let mut findings = ["kernels", "logits", "served"].into_iter().flat_map(|list| items(&report[list]));
        let ok = findings.all(|finding| finding["ok"] == true) && items(&report["problems"]).len() == 0;
        (report["ok"], report["targets"]) = (ok.into(), targets(&report).into());
        if report["transformers"] == json!({}) {
            report["transformers"]["problem"] = "that part was not run".into();
        }
        report
    }
}

/// PyTorch's time for one of our rows of `attention`.
pub fn pytorch_seconds(report: &Value, row: &Value) -> Option<f64> {
    let is_same = |theirs: &&Value| ["sequences", "tokens", "context"].iter().all(|key| theirs[key] == row[key]);
    items(&report["pytorch"]["attention"]).find(is_same)?["seconds"].as_f64()
}

fn merge(known: &mut Value, more: Value) {
    match (known, more) {
        (Value::Array(known), Value::Array(more)) => known.extend(more),
        (Value::Object(known), Value::Object(more)) => {
            for (key, more) in more {
                merge(known.entry(key).or_insert(Value::Null), more);
            }
        }
        (known, more) => *known = more,
    }
}

/// Those that were timed. They are meant for the whole 8B shape on a GPU, and missing one is no failure.
fn targets(report: &Value) -> Vec<Value> {
    let rows = |precision: &'static str| items(&report["speeds"]).filter(move |row| row["precision"] == precision);
    let figure = |precision, sequences: &Value, phase: &str, figure: &str| {
        rows(precision).find(|row| row["sequences"] == *sequences)?[phase][figure].as_f64()
    };
    let rate = |precision, sequences: &Value, phase| figure(precision, sequences, phase, "tokens_per_second");
    let ratio = |own: Option<f64>, other: Option<f64>| Some(own? / other?);
    let (one, most) = (json!(1), rows("bf16").filter(|row| row["fits"] == true).map(|row| &row["sequences"]));
    let most = most.max_by_key(|count| count.as_u64()).unwrap_or(&one);

    let mut targets = vec![
        (
            "share of bandwidth, decoding one sequence at bf16".into(),
            figure("bf16", &one, "decode", "bandwidth_share"),
            0.8,
        ),
        (
            "64 sequences over one, decoding at bf16".into(),
            ratio(rate("bf16", &json!(64), "decode"), rate("bf16", &one, "decode")),
            30.0,
        ),
        (
            format!("share of cuBLAS's peak, prefill of {most} at bf16"),
            figure("bf16", most, "prefill", "arithmetic_share"),
            0.6,
        ),
    ];
    let q8_to_bf16 = |count: &Value, phase| ratio(rate("q8", count, phase), rate("bf16", count, phase));
    for count in rows("q8").map(|row| &row["sequences"]) {
        let least = if count.as_u64() <= Some(MOST_SMALL_SEQUENCES) { 1.0 } else { 0.9 };
        targets.push((format!("q8's speed over bf16's, decoding {count}"), q8_to_bf16(count, "decode"), least));
    }
    targets.push((format!("q8's speed over bf16's, prefill of {most}"), q8_to_bf16(most, "prefill"), 0.9));
    // 0.8 is 1.25 times PyTorch's time.
    for row in items(&report["attention"]).filter(|row| row["is_chosen"] == true) {
        let name = format!("attention's speed over PyTorch's, {}", cell(&row["case"]));
        targets.push((name, ratio(pytorch_seconds(report, row), row["seconds"].as_f64()), 0.8));
    }

    let judge = |(name, measured, least): (String, Option<f64>, f64)| {
        Some(json!({ "name": name, "measured": measured?, "least": least, "met": measured? >= least }))
    };
    targets.into_iter().filter_map(judge).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_add_up_to_targets_and_a_verdict() {
        let speeds = |precision: &str, sequences: u64, prefill: f64, decode: f64| {
            let phase =
                |rate: f64| json!({ "tokens_per_second": rate, "bandwidth_share": 0.75, "arithmetic_share": 0.65 });
            let row = json!({ "precision": precision, "sequences": sequences, "fits": true, "prefill": phase(prefill), "decode": phase(decode) });
            json!({ "speeds": [row] })
        };
        let attention = |seconds: f64, is_chosen: bool| json!([{ "case": "c", "sequences": 1, "tokens": 8, "context": 8, "seconds": seconds, "is_chosen": is_chosen }]);
        let mut report = Report::new();
        for results in [
            speeds("bf16", 1, 50.0, 100.0),
            speeds("bf16", 256, 400.0, 1_000.0),
            speeds("q8", 1, 50.0, 95.0),
            speeds("q8", 256, 300.0, 950.0),
            json!({ "attention": attention(4.0, true), "pytorch": { "version": "2" } }),
            json!({ "attention": attention(9.0, false), "pytorch": { "attention": attention(3.0, false) } }),
            json!({ "served": [{ "ok": false }] }),
        ] {
            report.add(results);
        }
        let report = report.finish();
        let targets =
            items(&report["targets"]).map(|target| (target["measured"].as_f64().unwrap(), target["met"] == true));
        let expected = [(0.75, false), (0.65, true), (0.95, false), (0.95, true), (0.75, false), (0.75, false)];
        assert_eq!(Vec::from_iter(targets), expected);
        assert_eq!((&report["ok"], &report["pytorch"]["version"]), (&json!(false), &json!("2")));
    }
}
