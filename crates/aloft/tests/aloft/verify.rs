use aloft_testkit::reference::{self, EMBEDDER, RERANKER, SMALL};
use aloft_testkit::upstream::{FakeUpstream, completion};
use serde_json::{Value, json};

use crate::process::{POOL, Serving, aloft, json_of, project};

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
    let other = aloft_testkit::tiny::folder(&json!({}), 5);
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

#[test]
fn a_served_model_agrees_with_the_same_weights_on_either_side() {
    let served =
        project(&format!("{POOL}[models.m]\nsource = '.'\nprecision = 'f32'\n[models.both]\nsplit = {{ m = 1 }}"));
    let gateway = Serving::start(served.path(), &[]);
    let far = format!(
        "upstream = {{ url = 'http://{}', model = 'm' }}\ninput_usd_per_million = 2\noutput_usd_per_million = 2",
        gateway.client.address
    );
    let asking = project(&format!("{POOL}[models.m]\nsource = '.'\nprecision = 'f32'\n[models.far]\n{far}"));
    for (folder, model, other, backends) in [
        (&asking, "m", "far", ["local", "upstream"]),
        (&asking, "far", "m", ["upstream", "local"]),
        (&served, "m", "both", ["local", "gateway"]),
    ] {
        let report =
            json_of(folder.path(), &["verify", model, "--against", other, "--max-tokens", "4", "--min-top1", "1"]);
        let (reference, row) = (&report["reference"], &report["rows"][0]);
        assert_eq!([&reference["backend"], &row["backend"]], backends);
        assert!(row["same_answers"] == 1.0 && row["divergence"].as_f64().unwrap() < 1e-3, "{report}");
        assert!(row["usd_per_million_tokens"].as_f64() > Some(0.0) && row["tokens_per_second"].as_f64() > Some(0.0));
        assert!(other != "far" || (row["usd_per_million_tokens"] == 2.0 && row["precision"].is_null()), "{report}");
    }
    gateway.stop();
    let stopped = aloft(served.path(), &["verify", "both"]).output().unwrap();
    assert!(String::from_utf8_lossy(&stopped.stderr).contains("through the gateway, and none is running"));
}

#[test]
fn two_upstreams_are_compared_by_what_they_give_and_the_report_says_what_they_do_not() {
    let upstream = FakeUpstream::scripted(|exchange| match (exchange.path, exchange.body["model"].as_str().unwrap()) {
        ("/v1/embeddings", "north") => exchange.json(200, &json!({ "data": [{ "embedding": [0, 1] }] })),
        ("/v1/embeddings", _) => exchange.json(200, &json!({ "data": [{ "embedding": [0.8, 0.6] }] })),
        (_, "north" | "east") => exchange.refuse(404, "Not Found"),
        _ if exchange.body["logprobs"] == true => exchange.refuse(400, "logprobs are not supported"),
        (_, model) => exchange.json(200, &completion(json!({ "content": model }), "stop")),
    });
    let models =
        ["paris", "rome", "north", "east"].map(|name| format!("[models.{name}]\nupstream = '{}'\n", upstream.url));
    let project = project(&models.concat());
    std::fs::write(project.path().join("prompts.csv"), PROMPTS).unwrap();
    let arguments = ["verify", "rome", "--against", "paris", "--prompts", "prompts.csv"];
    let report = json_of(project.path(), &arguments);
    let row = &report["rows"][0];
    assert!(row["accuracy"] == 0.5 && row["same_answers"] == 0.0 && row["divergence"].is_null(), "{report}");
    assert!(report["caveats"].to_string().contains("neither model gives logprobs"), "{report}");

    let report = json_of(project.path(), &["verify", "north", "--against", "east"]);
    assert!((report["rows"][0]["divergence"].as_f64().unwrap() - 0.4).abs() < 1e-6, "{report}");
    for (arguments, complaint) in [
        (&["rome", "--against", "paris", "--min-top1", "0.9"][..], "top-1 agreement cannot be measured"),
        (&["rome", "--prompts", "prompts.csv", "--min-accuracy", "0.5"], "rome fails: its accuracy is 0"),
        (&["rome", "--against", "north"], "same kind of work"),
        (&["rome", "--precision", "q4"], "`rome` is not one"),
    ] {
        let output = aloft(project.path(), &["verify"]).args(arguments).output().unwrap();
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains(complaint), "{output:?}");
    }
}
