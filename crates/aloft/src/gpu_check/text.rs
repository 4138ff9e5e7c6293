//! The check's report, for people.

use std::time::Duration;

use serde_json::Value;

use super::report::pytorch_seconds;
use crate::output::{cell, items, printable, table};

pub fn render(report: &Value) -> String {
    let peak = |field: &str| report["peak"][field].as_f64();
    let heading = match (peak("bytes_per_second"), peak("flops")) {
        (Some(bytes), Some(flops)) => {
            format!("{}: {:.0} GB/s and {:.2} TFLOP/s at best\n", cell(&report["device"]), bytes / 1e9, flops / 1e12)
        }
        _ => "The device was not measured.\n".into(),
    };
    let verdict = match (report["ok"] == true, findings(report).is_empty()) {
        (true, false) => "Every comparison passed.\n",
        (true, true) => "Nothing was compared.\n",
        (false, _) => "THE CHECK FAILED.\n",
    };
    let problems = items(&report["problems"]).map(|problem| format!("A problem {}\n", printable(&cell(problem))));
    let target = |target: &Value| {
        let verdict = if target["met"] == true { "met" } else { "MISSED" };
        let measured = target["measured"].as_f64().unwrap_or_default();
        format!("Target {verdict}: {measured:.2} for {}, where {} is wanted.\n", cell(&target["name"]), target["least"])
    };
    let ending = items(&report["targets"]).map(target).chain(problems).chain([verdict.into()]).collect();
    let parts = [heading, findings(report), attention(report), products(report), speeds(report), ending];
    Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join("\n")
}

/// A line for each of some new results.
pub fn progress(results: &Value) -> Vec<String> {
    let mut lines = Vec::new();
    for (key, value) in results.as_object().into_iter().flatten() {
        let each = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        lines.extend(each.iter().map(|result| printable(&format!("{key}: {}", brief(key, result)))));
    }
    lines
}

/// A figure's unit follows from its `key`.
fn brief(key: &str, value: &Value) -> String {
    let field = |(own, value): (&String, &Value)| match value {
        Value::Null => None,
        Value::Bool(is_ok) if own == "ok" => Some(if *is_ok { "ok" } else { "FAILED" }.into()),
        Value::Object(_) | Value::Array(_) => Some(format!("{own} ({})", brief(own, value))),
        _ => Some(format!("{own} {}", brief(if key == "seconds" { key } else { own }, value))),
    };
    match (value, value.as_f64().filter(|_| value.is_f64())) {
        (Value::Object(fields), _) => Vec::from_iter(fields.iter().filter_map(field)).join(", "),
        (Value::Array(list), _) => Vec::from_iter(list.iter().map(|item| brief(key, item))).join("; "),
        (Value::String(text), _) => text.clone(),
        (_, Some(seconds)) if key == "seconds" => {
            format!("{:.1?}", Duration::try_from_secs_f64(seconds).unwrap_or_default())
        }
        (_, Some(bytes)) if key == "bytes_per_second" => format!("{:.0} GB/s", bytes / 1e9),
        (_, Some(flops)) if key.ends_with("flops") => format!("{:.2} TFLOP/s", flops / 1e12),
        (_, Some(rate)) if key == "tokens_per_second" => format!("{rate:.1}"),
        (_, Some(_)) => percent(value, 2),
        (other, None) => other.to_string(),
    }
}

fn findings(report: &Value) -> String {
    let row = |subject: String, finding: &Value| {
        let verdict = if finding["ok"] == true {
            "ok".into()
        } else {
            format!("FAILED {}", finding["problem"].as_str().unwrap_or_default())
        };
        vec![subject, verdict, percent(&finding["error"], 2), percent(&finding["tolerance"], 0)]
    };
    let kernels = items(&report["kernels"]).map(|finding| row(cell(&finding["operation"]), finding));
    let logits = items(&report["logits"])
        .map(|finding| row(format!("logits: {}, {}", cell(&finding["model"]), cell(&finding["precision"])), finding));
    let served = items(&report["served"])
        .map(|finding| row(format!("served: {}, {}", cell(&finding["request"]), cell(&finding["precision"])), finding));
    table_if_any(&["comparison", "result", "error", "allowed"], 2, kernels.chain(logits).chain(served))
}

fn attention(report: &Value) -> String {
    let row = |row: &Value| {
        let own = row["seconds"].as_f64();
        let theirs = pytorch_seconds(report, row);
        vec![cell(&row["case"]), cell(&row["kernel"]), microseconds(own), microseconds(theirs)]
    };
    let text = table_if_any(&["attention", "kernel", "µs", "PyTorch's µs"], 2, items(&report["attention"]).map(row));
    match report["pytorch"]["problem"].as_str() {
        Some(problem) => format!("{text}PyTorch was not timed: {}\n", printable(problem)),
        None => text,
    }
}

fn products(report: &Value) -> String {
    let Some(ways) = report["products"][0]["seconds"].as_object() else { return String::new() };
    let row = |row: &Value| {
        let times = ways.keys().map(|way| microseconds(row["seconds"][way].as_f64()));
        [format!("{} × {}", row["rows"], row["inputs"]), row["tokens"].to_string()].into_iter().chain(times).collect()
    };
    let header = Vec::from_iter(["product, in µs", "tokens"].into_iter().chain(ways.keys().map(String::as_str)));
    table(&header, 1, items(&report["products"]).map(row))
}

fn speeds(report: &Value) -> String {
    if items(&report["speeds"]).len() == 0 {
        return String::new();
    }
    let (timed, peer) = (&report["timed"], &report["transformers"]);
    let rate = |row: &Value, phase: &str| row[phase]["tokens_per_second"].as_f64();
    let ratio = |own: Option<f64>, other: Option<f64>| {
        own.zip(other).map_or("-".into(), |(own, other)| format!("{:.1}×", own / other))
    };
    let phase_rows = |phase: &'static str| {
        items(&report["speeds"]).map(move |row| {
            let alone = items(&report["speeds"])
                .find(|other| other["sequences"] == 1 && other["precision"] == row["precision"]);
            let theirs = items(&peer["speeds"]).find(|other| other["sequences"] == row["sequences"]);
            vec![
                phase.into(),
                cell(&row["precision"]),
                row["sequences"].to_string(),
                rate(row, phase).map_or("does not fit".into(), |rate| format!("{rate:.1}")),
                percent(&row[phase]["bandwidth_share"], 0),
                percent(&row[phase]["arithmetic_share"], 0),
                ratio(rate(row, phase), alone.and_then(|alone| rate(alone, phase))),
                ratio(rate(row, phase), theirs.and_then(|theirs| rate(theirs, phase))),
            ]
        })
    };
    let long_prompts = items(&report["long_prompts"]).map(|row| {
        let rate = rate(row, "prefill").map_or("-".into(), |rate| format!("{rate:.1}"));
        let shares = ["bandwidth_share", "arithmetic_share"].map(|share| percent(&row["prefill"][share], 0));
        [format!("prefill of {}", row["tokens"]), cell(&row["precision"]), "1".into(), rate]
            .into_iter()
            .chain(shares)
            .collect()
    });
    let header = [
        "phase",
        "precision",
        "sequences",
        "tokens/s",
        "of bandwidth",
        "of arithmetic",
        "to one sequence",
        "to transformers",
    ];
    let note = match peer["problem"].as_str() {
        Some(problem) => format!("transformers was not timed: {}", printable(problem)),
        None => format!("transformers {} ran in {}.", cell(&peer["version"]), cell(&peer["precision"])),
    };
    format!(
        "Timed: {}, with {} layers and prompts of {} tokens.\n{}{note}\n",
        cell(&timed["model"]),
        timed["layers"],
        timed["prompt_tokens"],
        table(&header, 2, phase_rows("prefill").chain(long_prompts).chain(phase_rows("decode")))
    )
}

fn table_if_any(header: &[&str], text_columns: usize, rows: impl Iterator<Item = Vec<String>>) -> String {
    let rows = Vec::from_iter(rows);
    if rows.is_empty() { String::new() } else { table(header, text_columns, rows) }
}

fn microseconds(seconds: Option<f64>) -> String {
    seconds.map_or("-".into(), |seconds| format!("{:.1}", seconds * 1e6))
}

fn percent(share: &Value, decimals: usize) -> String {
    share.as_f64().map_or("-".into(), |share| format!("{:.decimals$}%", share * 100.0))
}
