use aloft_testkit::signal;
use serde_json::{Value, json};

use crate::process::{POOL, Serving, aloft, project};

const MORE_POOLS: &str = "[pools.small]\nprovider = 'process'\nmemory = '500 KiB'\nthreads = 1\nkernels = 'portable'\n\
    [pools.mine]\nprovider = 'manual'\n";

fn transcript(registry: &str, arguments: &[&str]) -> String {
    let output = aloft(project(registry).path(), arguments).output().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    format!("$ aloft {}\n{printed}[exit {}]\n", arguments.join(" "), output.status.code().unwrap())
}

#[test]
fn check_reports_the_fit_or_the_fault() {
    let valid = format!("{POOL}[models.chat]\nsource = '.'\n");
    insta::assert_snapshot!(
        [
            transcript(&valid, &["check"]),
            transcript(&valid, &["check", "--json"]),
            transcript(&format!("{valid}contxt = 64"), &["check", "--json"]),
            transcript(&valid.replace("64 MiB", "500 KiB"), &["check"]),
            transcript(&valid.replace("portable", "reference"), &["check"]),
            transcript(&valid.replace("'.'", "'org/never-fetched'"), &["check"]),
            transcript(&valid, &["check", "--config", "absent.toml"]),
            transcript(&format!("{valid}{MORE_POOLS}"), &["check"]),
        ]
        .join("\n")
    );
}

#[test]
fn commands_refuse_what_they_should_not_start_with() {
    let valid = format!("{POOL}[models.chat]\nsource = '.'\n");
    insta::assert_snapshot!(
        [
            transcript(&valid, &["serve", "--listen", "0.0.0.0:0"]),
            transcript(&valid, &["serve", "--model", "./absent"]),
            transcript(&format!("{valid}context = 513"), &["serve", "--listen", "0"]),
            transcript(&valid, &["status"]),
            transcript(&valid, &["worker", "--join", "ws://127.0.0.1:1", "--pool", "mine"]),
            transcript(&valid, &["keys", "create", "--pool", "local"]),
        ]
        .join("\n")
    );
}

#[test]
fn two_models_are_served_side_by_side_under_their_own_fingerprints() {
    let folder = project(&format!("{POOL}[models.a]\nsource = '.'\n[models.b]\nsource = '.'\nprecision = 'f32'\n"));
    let server = Serving::start(folder.path(), &[]);
    let ask = |model| {
        server.client.post("/v1/completions", &json!({ "model": model, "prompt": "hi", "ignore_eos": true })).ok()
    };
    let [a, b] =
        std::thread::scope(|scope| ["a", "b"].map(|model| scope.spawn(move || ask(model))).map(|t| t.join().unwrap()));
    let fingerprint = |reply: &Value| reply["system_fingerprint"].as_str().unwrap().to_owned();
    assert_eq!(fingerprint(&a).replace("_q8_portable", "_f32_portable"), fingerprint(&b));
    assert!(fingerprint(&a) != fingerprint(&b) && a["usage"]["cost"].as_f64() > Some(0.0));
}

#[test]
fn sigterm_lets_a_stream_finish_and_exits_cleanly() {
    let folder = project("not read");
    let mut server = Serving::start(folder.path(), &["--model", "."]);
    let request =
        json!({ "model": ".", "prompt": "hi", "max_tokens": 500, "n": 32, "ignore_eos": true, "stream": true });
    let stream = server.client.begin("/v1/completions", &request);
    assert!(signal(server.child.id(), "TERM"));
    assert_eq!(stream.finish().texts().len(), 32);
    assert!(server.child.wait().unwrap().success());
}
