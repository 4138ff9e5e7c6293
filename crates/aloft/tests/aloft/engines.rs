//! What `check`, `size` and `plan` say of managed engines. `tests/e2e` and `tests/engines` run the engines themselves.

use std::path::Path;

use aloft_testkit::tiny;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::process::{aloft, json_of, stdout};

const GIB: u64 = 1 << 30;
const H100: &str = "[pools.h100]\nprovider = 'manual'\nmemory = '72 GiB'\n";

/// Has `large`, `medium` and `small`, of an architecture that aloft does not know. Only their sizes are real.
fn project(registry: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    let hub = folder.path().join("hub");
    for (name, gibibytes) in [("large", 130), ("medium", 30), ("small", 8)] {
        let snapshot = hub.join(format!("models--org--{name}/snapshots/{}", "a".repeat(40)));
        std::fs::create_dir_all(&snapshot).unwrap();
        let config = json!({ "model_type": "novel", "architectures": ["NovelForCausalLM"], "quantization_config": {}, "text_config": {
            "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096,
            "max_position_embeddings": 32_768,
        }});
        tiny::write_json(&snapshot, "config.json", &config);
        std::fs::File::create(snapshot.join("model.safetensors")).unwrap().set_len(gibibytes * GIB).unwrap();
        let references = hub.join(format!("models--org--{name}/refs"));
        std::fs::create_dir(&references).unwrap();
        std::fs::write(references.join("main"), "a".repeat(40)).unwrap();
    }
    std::fs::write(folder.path().join("models.toml"), registry).unwrap();
    folder
}

fn model(name: &str, more: &str) -> String {
    format!("[models.{name}]\nsource = 'org/{name}'\nengine = 'vllm'\n{more}\n")
}

/// Whether it succeeded, and its output.
fn run(folder: &Path, arguments: &str) -> (bool, String) {
    let arguments: Vec<&str> = arguments.split(' ').collect();
    let output = aloft(folder, &arguments).env("HF_HUB_CACHE", folder.join("hub")).output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn report(folder: &Path, arguments: &str) -> Value {
    let output = run(folder, &format!("{arguments} --json")).1;
    serde_json::Deserializer::from_str(&output).into_iter().next().unwrap().unwrap()
}

/// Of each model on its first pool, in whole GiB.
fn shares(registry: &str) -> Vec<u64> {
    let report = report(project(registry).path(), "check");
    let share = |model: &Value| {
        let parts = ["weights_bytes", "scratch_bytes", "kv_cache_bytes"].map(|key| model["pools"][0][key].as_u64());
        (parts.into_iter().sum::<Option<u64>>().unwrap() as f64 / GIB as f64).round() as u64
    };
    report["models"].as_array().unwrap_or_else(|| panic!("{report}")).iter().map(share).collect()
}

#[test]
fn engines_divide_a_device_by_their_least_needs() {
    let (medium, small) = (model("medium", ""), model("small", ""));
    assert_eq!(shares(&format!("{H100}{medium}")), [72]);
    assert_eq!(shares(&format!("{H100}{medium}{small}")), [54, 18]);
    assert_eq!(shares(&format!("{H100}{}", model("medium", "kv_cache = '4 GiB'"))), [36]);
    // Those that load on demand take turns, and those that do not fit together take whole parts of a device.
    let on_demand = ["medium", "small"].map(|name| model(name, "min_replicas = 0")).concat();
    assert_eq!(shares(&format!("{H100}{on_demand}")), [72, 23]);
    assert_eq!(shares(&format!("{H100}{medium}{}", model("large", "gpus = 2"))), [36, 72]);
}

#[test]
fn a_model_that_does_not_fit_is_told_how_many_gpus_would_hold_it() {
    let project = project(&format!("{H100}{}", model("large", "")));
    let (is_valid, complaint) = run(project.path(), "check");
    assert!(!is_valid && complaint.contains("`gpus = 2` for `large`"), "{complaint}");
    let pool_has_two = format!("{H100}[pools.h100.models.large]\ngpus = 2\n{}", model("large", ""));
    assert_eq!(shares(&pool_has_two), [72]);

    let sized = report(project.path(), "size org/large --engine vllm --gpu H100 --concurrency 16");
    assert_eq!((&sized["fits"], &sized["fewest_gpus"]), (&json!(false), &json!(4)), "{sized}");
    assert_eq!(sized["asked"]["kv_cache_bytes"], 64 * GIB);
    assert!(run(project.path(), "size large --gpus 2 --gpu H100").0);
}

#[test]
fn a_plan_checks_an_engines_memory() {
    let project = project(&model("small", ""));
    let scenario = |gpus| {
        format!(
            "[model]\nsource = 'org/large'\nengine = 'vllm'\ngpus = {gpus}\n[pools.p]\nhourly_usd = 1\n[profiles.p]\n\
             step_ms = [[1, 20], [16, 30]]\nprompt_token_ms = 0.1\nbatch_sequences = 16\nbatch_tokens = 512\ngpu = 'H100'\n"
        )
    };
    for (gpus, fits) in [(1, false), (2, true)] {
        std::fs::write(project.path().join("s.toml"), scenario(gpus)).unwrap();
        let (is_planned, output) = run(project.path(), "plan s.toml --duration 1min");
        assert!(is_planned == fits && output.contains("more than it has") != fits, "{output}");
    }
}

#[test]
fn check_warns_of_what_would_do_nothing() {
    let registry = "[pools.local]\nkernels = 'portable'\nmemory = '3 GiB'\n[models.m]\nsource = '.'\ntool_format = 'hermes'\n\
        truncate = true\n\
                    background_slowdown = 2\n\
                    engine = { kind = 'vllm', command = 'no-such-program', args = ['--tensor_parallel_size=2', '--reasoning-parser', 'x'] }";
    let project = crate::process::project(registry);
    let warnings = json_of(project.path(), &["check"])["models"][0]["warnings"].to_string();
    for expected in [
        "use `gpus`",
        "`tool_format` does nothing",
        "`truncate` does nothing",
        "`background_slowdown` does nothing",
        "--tool-call-parser",
        "`kernels`",
        "not installed here",
    ] {
        assert!(warnings.contains(expected), "{expected}: {warnings}");
    }
    assert!(stdout(&mut aloft(project.path(), &["check"])).contains("  warning: `tool_format`"));
}

#[test]
fn a_mistake_in_an_engines_settings_is_named() {
    for (settings, expected) in [
        ("engine = 'vlm'", "did you mean `vllm`"),
        ("engine = { args = [] }", "has no `kind`"),
        ("engine = { kind = 'vllm', args = '--seed 1' }", "give each word its own item"),
        ("engine = { kind = 'vllm', args = ['--seed 1'] }", "a flag and its value together"),
        ("engine = { kind = 'vllm', command = [] }", "names no program"),
        ("engine = { kind = 'aloft', args = ['-x'] }", "not for aloft's own engine"),
        ("engine = 'vllm'\nprecision = 'q4'", "cannot be q4 with vllm"),
        ("engine = 'llama-server'", "only GGUF"),
        ("gpus = 2", "must be 1 for aloft's own engine"),
        ("engine = 'vllm'\ngpus = 2\n[pools.p]\ndevice = 'cpu'", "needs 2 GPUs, and the pool `p` has 0"),
        ("engine = 'vllm'\n[pools.p.models.n]\ngpus = 1", "no model `n` with an `engine`"),
        ("engine = 'vllm'\n[pools.p.models.m]\nengine = { kind = 'sglang' }", "must be the model's own"),
        ("", "set `engine = \"vllm\"`"),
    ] {
        let project = project(&format!("[models.m]\nsource = 'org/small'\n{settings}"));
        let (is_valid, complaint) = run(project.path(), "check");
        assert!(!is_valid && complaint.contains(expected), "{settings}: {complaint}");
    }
}
