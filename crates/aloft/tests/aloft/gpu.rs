//! What can be seen of the GPU path with no card.

use serde_json::Value;

use crate::process::{POOL, aloft, project, stdout};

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
    let check = |more: &[&str]| {
        let arguments = [
            "gpu-check",
            "--device",
            "cpu",
            "--layers",
            "0",
            "--sequences",
            "1,64",
            "--python",
            "absent",
            "--prompt-tokens",
            "20",
        ];
        stdout(aloft(folder.path(), &[&arguments, more].concat()).env("TMPDIR", folder.path()))
    };
    let report: Value = serde_json::from_str(&check(&["--json"])).unwrap();
    let (logits, speeds) = (report["logits"].as_array().unwrap(), report["speeds"].as_array().unwrap());
    assert_eq!((&report["ok"], logits.len(), speeds.len()), (&Value::Bool(true), 3, 6));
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
