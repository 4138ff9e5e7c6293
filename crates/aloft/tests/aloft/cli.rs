use aloft_testkit::{signal, tiny};
use serde_json::{Value, json};

use crate::process::{POOL, Serving, aloft, project};

const MORE_POOLS: &str = "[pools.small]\nprovider = 'process'\nmemory = '500 KiB'\nthreads = 1\nkernels = 'portable'\n\
    [pools.mine]\nprovider = 'manual'\n";

fn transcript(registry: &str, arguments: &[&str]) -> String {
    transcript_in(project(registry).path(), arguments)
}

fn transcript_in(folder: &std::path::Path, arguments: &[&str]) -> String {
    let output = aloft(folder, arguments).output().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    format!("$ aloft {}\n{printed}[exit {}]\n", arguments.join(" "), output.status.code().unwrap())
}

#[test]
fn bash_completes_commands_and_their_options() {
    let script = crate::process::stdout(&mut aloft(std::path::Path::new("."), &["completions", "bash"]));
    for (words, expected) in [("aloft se", "serve\n"), ("aloft serve --req", "--require-keys\n")] {
        let complete = r#"COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _aloft aloft "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "$COMPREPLY""#;
        let mut bash = std::process::Command::new("bash");
        assert_eq!(
            crate::process::stdout(bash.args(["-c", &format!("{script}\nCOMP_WORDS=({words}); {complete}")])),
            expected
        );
    }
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
            transcript(&format!("{valid}pools = ['local', 'small']\n{MORE_POOLS}"), &["check"]),
            transcript(
                &format!(
                    "{valid}[models.far]\nupstream = 'http://host'\n[models.both]\nsplit = {{ chat = 9, far = 1 }}"
                ),
                &["check"]
            ),
        ]
        .join("\n")
    );
}

#[test]
fn check_warns_of_unknown_keys_and_of_what_a_gpu_runs_slowly_or_not_at_all() {
    for (fixture, expected) in [
        ("qwen2", "`my_key`"),
        ("gpt_oss-gguf", "its attention and routing of experts will take the plain path"),
        ("gemma4_text-gguf", "it will not load in the pool `gpus`"),
    ] {
        let project = project("[pools.gpus]\nprovider = 'manual'\ndevice = 'cuda:0'\n[models.m]\nsource = '.'");
        let [config, weights] = ["config.json", "model.safetensors"];
        let own = aloft_testkit::fixture("models").join(fixture);
        let changed = tiny::merged(aloft_testkit::read_json(&own.join(config)), &json!({ "my_key": 1 }));
        tiny::write_json(project.path(), config, &changed);
        std::fs::copy(own.join(weights), project.path().join(weights)).unwrap();
        let warnings = crate::process::json_of(project.path(), &["check"])["models"][0]["warnings"].to_string();
        assert!(warnings.contains(expected), "{warnings}");
    }
}

#[test]
fn size_gives_each_precision_and_the_nearest_settings_that_fit() {
    let llama_8b = tiny::config(&json!({
        "vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131_072,
    }));
    let folder = tempfile::tempdir().unwrap();
    tiny::write_json(folder.path(), "config.json", &llama_8b);
    let size =
        |arguments: &str| transcript_in(folder.path(), &format!("size . {arguments}").split(' ').collect::<Vec<_>>());
    let options = [
        "--context 8192 --concurrency 16 --gpu l4",
        "--context 4096 --memory 16GB",
        "--memory 1GiB",
        "--context 200000",
        "--gpu A100",
    ];
    insta::assert_snapshot!(options.map(size).join("\n"));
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
