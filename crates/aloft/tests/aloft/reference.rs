//! Real models, through the real server, against transformers.

use aloft_testkit::reference::{self, DEFAULT, SMALL};
use serde_json::json;
use tempfile::TempDir;

use crate::process::Serving;

fn serve(repo: &str, precision: &str) -> (Serving, TempDir) {
    reference::checkpoint(repo);
    let folder = TempDir::new().unwrap();
    (Serving::start(folder.path(), &["--model", repo, "--precision", precision]), folder)
}

fn mean_logprob_error(server: &Serving, repo: &str) -> f64 {
    let mut errors = Vec::new();
    for case in reference::cases(repo) {
        let request = json!({ "model": repo, "prompt": case.scored_ids, "echo": true, "logprobs": 0, "max_tokens": 0 });
        let reply = server.client.post("/v1/completions", &request).ok();
        let logprobs = reply["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap();
        assert_eq!(logprobs.len(), case.scored_logprobs.len());
        errors.extend(
            logprobs
                .iter()
                .zip(case.scored_logprobs)
                .skip(1)
                .map(|(ours, theirs)| (ours.as_f64().unwrap() - theirs.unwrap()).abs()),
        );
    }
    let mean = errors.iter().sum::<f64>() / errors.len() as f64;
    println!("{repo}: mean logprob error {mean:.6}");
    mean
}

#[test]
#[ignore = "needs real weights"]
fn f32_gives_the_same_greedy_text() {
    for repo in [SMALL, DEFAULT] {
        let (server, _folder) = serve(repo, "f32");
        for case in reference::cases(repo) {
            let request = json!({ "model": repo, "messages": case.messages, "temperature": 0, "max_tokens": 24 });
            let reply = server.client.post("/v1/chat/completions", &request);
            assert_eq!(reply.texts(), [case.greedy_text]);
            let usage = reply.ok()["usage"].take();
            assert_eq!(
                [&usage["prompt_tokens"], &usage["completion_tokens"]],
                [case.prompt_ids.len(), case.greedy_ids.len()]
            );
        }
        assert!(mean_logprob_error(&server, repo) < 0.001);
    }
}

#[test]
#[ignore = "needs real weights"]
fn each_precision_keeps_its_logprob_error_within_bounds() {
    for (repo, precision, most) in
        [(SMALL, "q8", 0.075), (DEFAULT, "q8", 0.075), (DEFAULT, "q4", 0.40), (SMALL, "bf16", 0.003)]
    {
        assert!(mean_logprob_error(&serve(repo, precision).0, repo) <= most, "{repo} at {precision}");
    }
}
