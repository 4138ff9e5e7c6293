//! What can be seen of the GPU path with no GPU.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use aloft_testkit::{eventually, signal};
use serde_json::{Value, json};

use crate::process::{POOL, Serving, aloft, json_of, project, stdout};

/// `aloft gpu-check` of the tiny model on the CPU, with its files in `folder`.
fn gpu_check(folder: &Path, more: &[&str]) -> Command {
    let mut command = aloft(folder, &["gpu-check", "--device", "cpu", "--layers", "0", "--prompt-tokens", "20"]);
    command.args(more).env("TMPDIR", folder);
    command
}

/// The id of the process that a check is waiting for.
fn stage_of(check: &Child) -> String {
    fs::read_to_string(format!("/proc/{0}/task/{0}/children", check.id())).unwrap().trim().into()
}

fn names<'a>(list: &'a Value, key: &str) -> Vec<&'a str> {
    list.as_array().unwrap().iter().map(|item| item[key].as_str().unwrap()).collect()
}

#[test]
fn a_gpu_that_is_not_there_is_an_error_and_never_the_cpu() {
    let model = "[models.chat]\nsource = '.'\n";
    let on = |device: &str| format!("[pools.local]\ndevice = '{device}'\n{model}");
    for (registry, arguments, cause) in [
        (
            on("cuda:200"),
            &["serve", "--listen", "127.0.0.1:0"][..],
            "pool `local`: the device `cuda:200` cannot be used",
        ),
        (on("cpu"), &["serve", "--listen", "127.0.0.1:0", "--device", "cuda:200"], "`cuda:200` cannot be used"),
        (on("cpu"), &["gpu-check", "--device", "cuda:200"], "`cuda:200` cannot be used"),
        (on("gpu"), &["check"], "cuda:N for one of them"),
        (format!("{POOL}device = 'cuda'\n{model}"), &["check"], "is for the CPU, and this pool's device is cuda"),
        (
            format!("[pools.far]\nprovider = 'manual'\ndevice = 'cuda'\n{model}kv_precision = 'q8'"),
            &["check"],
            "16 bits",
        ),
        (
            format!("[pools.far]\nprovider = 'manual'\ndevice = 'metal'\n{model}"),
            &["check"],
            "only at `precision = \"f32\"`",
        ),
    ] {
        let output = aloft(project(&registry).path(), arguments).output().unwrap();
        let error = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && error.contains(cause), "{registry}\n{error}");
    }
}

#[test]
fn the_gpu_check_runs_to_its_end_with_the_cpu_as_its_device() {
    let folder = tempfile::tempdir().unwrap();
    let check = |more| {
        stdout(gpu_check(folder.path(), &["--sequences", "1,64", "--python", "absent"]).args::<&[&str], _>(more))
    };
    let report: Value = serde_json::from_str(&check(&["--json"])).unwrap();
    let (logits, speeds) = (report["logits"].as_array().unwrap(), report["speeds"].as_array().unwrap());
    assert_eq!((&report["ok"], logits.len(), speeds.len()), (&Value::Bool(true), 6, 6));
    assert_eq!(names(&report["served"], "request")[..2], ["chat", "stream"]);
    let stages = names(&report["stages"], "name");
    assert_eq!(
        [stages[0], stages[stages.len() - 2], stages[stages.len() - 1]],
        ["device", "serving at q8", "transformers"]
    );
    for figures in speeds.iter().flat_map(|row| [&row["prefill"], &row["decode"]]) {
        assert!(
            ["tokens_per_second", "bandwidth_share", "arithmetic_share"]
                .iter()
                .all(|name| figures[name].as_f64() > Some(0.0))
        );
    }
    let rate = |row: usize| speeds[row]["decode"]["tokens_per_second"].as_f64().unwrap();
    let (gain, target) = (rate(1) / rate(0), &report["targets"][1]);
    assert_eq!((&target["measured"], &target["met"]), (&gain.into(), &(gain >= 30.0).into()));
    let text = check(&["--precision", "q8"]);
    assert!(
        text.contains("transformers was not timed: cannot run absent") && text.ends_with("Every comparison passed.\n"),
        "{text}"
    );
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn a_stage_that_crashes_or_hangs_hides_no_other() {
    let folder = tempfile::tempdir().unwrap();
    // It stands for a Python that prints one result, and never ends.
    let python = folder.path().join("python");
    fs::write(&python, "#!/bin/sh\necho '{\"transformers\": {\"version\": \"9\"}}'\nexec sleep 600").unwrap();
    fs::set_permissions(&python, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let arguments = [
        "--only",
        "speeds,serve,transformers",
        "--precision",
        "q8",
        "--time-limit",
        "30s",
        "--json",
        "--python",
        "./python",
    ];
    let mut check = gpu_check(folder.path(), &arguments);
    // So many that the stage is still at them when its first result has been read.
    check.args(["--sequences", &format!("1{}", ",256".repeat(200))]);
    let mut check = check.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();

    let mut progress = BufReader::new(check.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(progress.any(|line| line.contains("speeds: precision q8, sequences 1, fits true")));
    assert!(signal(stage_of(&check), "KILL"));
    assert!(progress.any(|line| line.contains("served: precision q8, request chat, ok")));
    progress.for_each(drop);

    let output = check.wait_with_output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(
        (output.status.code(), &report["ok"], &report["speeds"][0]["sequences"]),
        (Some(1), &json!(false), &json!(1))
    );
    assert_eq!(report["problems"], json!(["in speeds at q8: its process ended with signal: 9 (SIGKILL)"]));
    assert_eq!(report["transformers"]["version"], "9");
    assert!(report["transformers"]["problem"].as_str().unwrap().starts_with("the --time-limit stopped it"));
}

#[test]
fn a_check_that_is_stopped_or_killed_leaves_no_process_behind() {
    for (name, code) in [("TERM", Some(130)), ("KILL", None)] {
        let folder = tempfile::tempdir().unwrap();
        let mut check = gpu_check(folder.path(), &["--only", "speeds", "--json", "--sequences"]);
        check.arg(format!("1{}", ",256".repeat(2_000)));
        let mut check = check.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut progress = BufReader::new(check.stderr.take().unwrap()).lines().map(Result::unwrap);
        assert!(progress.any(|line| line.contains("speeds: ")));
        let stage = format!("/proc/{}/cwd", stage_of(&check));

        assert!(signal(check.id(), name));
        let output = check.wait_with_output().unwrap();
        eventually(|| fs::read_link(&stage).err());
        assert_eq!(output.status.code(), code);
        if code.is_some() {
            assert_eq!(serde_json::from_slice::<Value>(&output.stdout).unwrap()["speeds"][0]["sequences"], 1);
            assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
        }
    }
}

#[test]
fn the_model_that_the_check_keeps_can_be_served_and_never_replaces_other_files() {
    let folder = tempfile::tempdir().unwrap();
    let keep = |name| gpu_check(folder.path(), &["--only", "kernels", "--keep-model", name]);
    (0..2).for_each(|_| drop(stdout(&mut keep("model"))));
    // As a check that was stopped while it wrote would have left it.
    fs::rename(folder.path().join("model/config.json"), folder.path().join("model/model-99.safetensors")).unwrap();
    assert!(stdout(&mut keep("model")).ends_with("Nothing was compared.\n"));
    assert!(!folder.path().join("model/model-99.safetensors").exists());
    let refusal = keep(".").output().unwrap();
    assert!(!refusal.status.success() && String::from_utf8(refusal.stdout).unwrap().contains("has other files in it"));

    assert_eq!(json_of(folder.path(), &["size", "./model"])["precisions"][0]["context"], 32_768);
    let server = Serving::start(folder.path(), &["--model", "./model"]);
    let messages = json!([{ "role": "user", "content": "héllo" }]);
    let reply = server
        .client
        .post("/v1/chat/completions", &json!({ "model": "./model", "messages": messages, "max_tokens": 3 }));
    // A token for each byte, and three special ones.
    assert_eq!(reply.ok()["usage"]["prompt_tokens"], "user\nhéllo\nassistant\n".len() + 3);
}

#[test]
fn batch_limits_follow_the_device_of_each_pool() {
    let pool = |name: &str, device: &str, memory: &str| {
        format!("[pools.{name}]\nprovider = 'manual'\ndevice = '{device}'\nmemory = '{memory}'\n")
    };
    let pools = [pool("a", "cpu", "70 GiB"), pool("b", "cuda", "70 GiB"), pool("c", "cuda", "20 GiB")].concat();
    let report = json_of(project(&format!("{pools}[models.chat]\nsource = '.'")).path(), &["check"]);
    let limits = report["models"][0]["pools"]
        .as_array()
        .unwrap()
        .iter()
        .map(|fit| json!([fit["batch_tokens"], fit["batch_sequences"]]));
    assert_eq!(Value::from_iter(limits), json!([[256, 64], [8_192, 512], [2_048, 256]]));
}

/// The real CUDA build takes twenty minutes, so `tests/cuda build` tries that. Here a small program stands for it.
#[test]
fn the_pack_runs_any_command_and_finds_its_libraries_in_pips_wheels() {
    let folder = tempfile::tempdir().unwrap();
    let shell = |script: &str| {
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).current_dir(folder.path()).env("XDG_CACHE_HOME", folder.path().join("a cache"));
        shell.env("PACK", concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/gpu-pack/pack"));
        shell
    };
    stdout(&mut shell(
        r#"lib="site packages/nvidia/cu13/lib" && mkdir -p "$lib"
        echo 'int answer() { return 7; }' | g++ -x c++ - -shared -o "$lib/libaloft_test.so.13" -Wl,-soname,libaloft_test.so.13
        echo '#include <stdio.h>
            int answer();
            int main(int count, char** words) { for (int at = 1; at < count; at++) printf("<%s>", words[at]); return answer(); }' |
            g++ -x c++ - -x none "$lib/libaloft_test.so.13" -o program
        "$PACK" program pack && rm program"#,
    ));
    for (arguments, expected) in [
        ("", "<gpu-check>"),
        ("--json --layers 2", "<gpu-check><--json><--layers><2>"),
        ("serve --model 'a b'", "<serve><--model><a b>"),
        ("loadtest", "<loadtest>"),
    ] {
        let output = shell(&format!(r#"PYTHONPATH="$PWD/site packages" ./pack {arguments}"#)).output().unwrap();
        assert_eq!((String::from_utf8(output.stdout).unwrap(), output.status.code()), (expected.into(), Some(7)));
    }
    stdout(&mut shell(
        "./pack kernels sources && test -x sources/build -a -f sources/harness/main.cu && ! ./pack kernels sources && ! ./pack kernels -h",
    ));
    let cut_short = shell("head -c -100 pack >short && XDG_CACHE_HOME=$PWD/other sh short").output().unwrap();
    assert!(String::from_utf8(cut_short.stderr).unwrap().contains("is the file whole"));
}
