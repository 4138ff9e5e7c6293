use aloft_testkit::reference::{self, EMBEDDER, RERANKER, SMALL};
use serde_json::Value;

use crate::process::{POOL, aloft, json_of, project};

const PROMPTS: &str = "\u{feff}Prompt;Expected\r\n\r\nWhat is the capital of France?;paris\r\n\"Name a colour; any\";zzz\r\nSay hello.;\r\n";

#[test]
#[ignore = "needs real weights"]
fn precisions_are_ranked_on_real_weights_and_a_limit_sets_the_exit_code() {
    reference::checkpoint(SMALL);
    let project = project(&format!("[pools.local]\nhourly_usd = 1\n[models.m]\nsource = '{SMALL}'\nprecision = 'q4'"));
    std::fs::write(project.path().join("prompts.csv"), PROMPTS).unwrap();
    let arguments =
        ["verify", "m", "--prompts", "prompts.csv", "--max-tokens", "12", "--max-divergence", "0.02", "--json"];
    let output = aloft(project.path(), &arguments).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(
        !output.status.success()
            && String::from_utf8_lossy(&output.stderr).contains("m at q4 fails: its divergence is")
    );

    let column =
        |key: &str| report["rows"].as_array().unwrap().iter().map(|row| row[key].as_f64().unwrap()).collect::<Vec<_>>();
    assert!(
        column("divergence").is_sorted_by(|a, b| a > b)
            && column("weights_bytes").is_sorted()
            && column("top1")[2] == 1.0,
        "{report}"
    );
    assert!(
        report["reference"]["accuracy"] == 0.5
            && column("usd_per_million_tokens")[0] > 0.0
            && report["recommended"]["precision"] == "q8"
    );
}

#[test]
fn an_8_bit_kv_cache_is_shown_beside_the_usual_one() {
    let project = project(&format!("{POOL}[models.m]\nsource = '.'"));
    let report = json_of(project.path(), &["verify", "m", "--precision", "bf16", "--kv-precision", "auto,q8"]);
    let [usual, small] = [0, 1].map(|row| report["rows"][row]["divergence"].as_f64().unwrap());
    assert!(usual < small && small < 0.01 && report["recommended"]["kv_precision"] == "q8", "{report}");
}

#[test]
#[ignore = "needs real weights"]
fn another_model_or_an_encoder_is_compared_too() {
    let other = aloft_testkit::tiny::folder(&serde_json::json!({}), 5);
    let project = project(&format!("{POOL}[models.m]\nsource = '.'"));
    let report = json_of(project.path(), &["verify", "m", "--against", other.path().to_str().unwrap()]);
    assert!(report["rows"][0]["divergence"].as_f64() > Some(0.1) && report["recommended"]["model"] == "m", "{report}");

    // Both get every answer wrong, which makes neither as good as the other.
    std::fs::write(project.path().join("prompts.csv"), PROMPTS).unwrap();
    let against = ["verify", "m", "--prompts", "prompts.csv", "--against", other.path().to_str().unwrap()];
    let report = json_of(project.path(), &against);
    assert!(report["recommended"]["model"] == "m" && report["caveats"][0].to_string().contains("no expected answer"));

    reference::checkpoint(EMBEDDER);
    std::fs::write(project.path().join("texts.txt"), "a cat\n\nthe second text\n").unwrap();
    let report = json_of(
        project.path(),
        &["verify", EMBEDDER, "--prompts", "texts.txt", "--precision", "q8", "--max-divergence", "0.001"],
    );
    assert!(report["prompts"] == 2 && report["rows"][0]["divergence"].as_f64() > Some(0.0), "{report}");
}

#[test]
#[ignore = "needs real weights"]
fn a_reranker_is_tried_on_each_document() {
    reference::checkpoint(RERANKER);
    let project = project(&format!("[models.m]\nsource = '{RERANKER}'"));
    let verify = |case: &str| {
        std::fs::write(project.path().join("pairs.jsonl"), case).unwrap();
        json_of(project.path(), &["verify", "m", "--prompts", "pairs.jsonl", "--precision", "q4"])
    };
    let paired = verify(r#"{"query": "Where is Paris?", "documents": ["A cat.", "Paris has many cafes."]}"#);
    assert!(paired["caveats"][0].is_null() && paired["rows"][0]["divergence"].as_f64() > Some(1e-6), "{paired}");
    assert!(verify(r#"{"query": "Where is Paris?"}"#)["caveats"][0].to_string().contains("`documents`"));
}
