//! The check's report, for people.

use serde_json::Value;

use crate::output::{cell, items, printable, table};

pub fn render(report: &Value) -> String {
    let peak = |field: &str| report["peak"][field].as_f64().unwrap_or_default();
    let (bandwidth, arithmetic) = (peak("bytes_per_second") / 1e9, peak("flops") / 1e12);
    let heading = format!("{}: {bandwidth:.0} GB/s and {arithmetic:.2} TFLOP/s at best\n", cell(&report["device"]));
    let verdict = if report["ok"] == true { "Every comparison passed.\n" } else { "THE CHECK FAILED.\n" };
    let problems = items(&report["problems"]).map(|problem| format!("It stopped {}\n", printable(&cell(problem))));
    let target = |target: &Value| {
        let (verdict, measured) =
            (if target["met"] == true { "met" } else { "MISSED" }, target["measured"].as_f64().unwrap_or_default());
        format!("Target {verdict}: {measured:.2} for {}, where {} is wanted.\n", cell(&target["name"]), target["least"])
    };
    let ending = items(&report["targets"]).map(target).chain(problems).chain([verdict.into()]).collect();
    [heading, findings(report), speeds(report), ending].join("\n")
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
    table(&["comparison", "result", "error", "allowed"], 2, kernels.chain(logits))
}

fn speeds(report: &Value) -> String {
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
        table(&header, 2, phase_rows("prefill").chain(phase_rows("decode")))
    )
}

fn percent(share: &Value, decimals: usize) -> String {
    share.as_f64().map_or("-".into(), |share| format!("{:.decimals$}%", share * 100.0))
}
