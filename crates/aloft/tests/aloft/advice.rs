//! `aloft advise`, on ledgers that are seeded with known waste.

use std::time::Duration;

use aloft_ledger::{Labels, Ledger, Machine, Measures, RequestRow};
use aloft_types::HourlyRate;
use jiff::Timestamp;
use serde_json::Value;
use tempfile::TempDir;

use crate::process::{aloft, json_of, project, stdout};

const SECONDS: u64 = 4 * 3600;
const MONTH_HOURS: f64 = 730.0;
const MODEL: &str = "[models.m]\nsource = '.'\n";
const RENTED: &str = "[pools.gpu]\nprovider = 'process'\nhourly_usd = 2\n";
const HOSTED: &str = "[models.api]\nupstream = { url = 'http://127.0.0.1:1/v1', model = 'other' }\n";

/// Requests of 100 tokens in and 40 out, each of which takes a second of a machine that it has to itself.
#[derive(Clone, Copy)]
struct Traffic {
    model: &'static str,
    workload: &'static str,
    pool: &'static str,
    /// A second, at a time of the ledger.
    rate: fn(u64) -> f64,
}

const LIGHT: Traffic = Traffic { model: "m", workload: "default", pool: "gpu", rate: |_| 0.25 };

/// `machines` are a pool, and how many ran in it throughout at $2 an hour.
fn seeded(registry: &str, machines: &[(&str, usize)], traffic: &[Traffic]) -> TempDir {
    let (project, start) = (project(registry), Timestamp::now() - Duration::from_secs(SECONDS + 60));
    let machine = |pool: &str, number: usize| {
        let (id, rate) = (format!("{pool}-{number}"), HourlyRate::from_usd(2.0));
        (
            Machine { id, pool: pool.into(), tier: "reserved".into(), rate, started_at: start },
            start + Duration::from_secs(SECONDS),
        )
    };
    let seen =
        Vec::from_iter(machines.iter().flat_map(|&(pool, count)| (0..count).map(move |number| machine(pool, number))));
    let (mut random, mut rows) = (fastrand::Rng::with_seed(1), Vec::new());
    for Traffic { model, workload, pool, rate } in traffic {
        let is_hosted = !pool.starts_with("upstream:");
        let (tier, used_ns) = if is_hosted { ("reserved", 1_000_000_000) } else { ("per-token", 0) };
        for tenth in (0..(SECONDS - 2) * 10).filter(|tenth| random.f64() < rate(tenth / 10) / 10.0) {
            let [workload, model, pool, tier] = [*workload, model, pool, tier].map(String::from);
            rows.push(RequestRow {
                id: format!("{model} {workload} {tenth}"),
                ended_at: start + Duration::from_millis(tenth * 100 + 1_000),
                outcome: "ok".into(),
                cache: Some("miss".into()),
                first_token: Some(Duration::from_millis(100)),
                total: Duration::from_secs(1),
                labels: Labels { workload, model, pool, tier, owner: String::new() },
                measures: Measures {
                    requests: 1,
                    input_tokens: 100,
                    output_tokens: 40,
                    used_ns,
                    used_nano_usd: 555_550,
                    input_nano_usd: 55_555,
                    ..Measures::default()
                },
                ..RequestRow::default()
            });
        }
    }
    std::fs::create_dir(project.path().join(".aloft")).unwrap();
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let ledger = Ledger::open(&project.path().join(".aloft")).await.unwrap();
        ledger.write(&seen, &rows).await.unwrap();
        ledger.close().await;
    });
    project
}

/// Each item's edit must leave a registry that `check` accepts.
fn advice(project: &TempDir, options: &[&str]) -> Vec<Value> {
    let answer = json_of(project.path(), &[&["advise", "--min-history", "3h"], options].concat());
    let registry = std::fs::read_to_string(project.path().join("models.toml")).unwrap();
    for edit in answer["advice"].as_array().unwrap().iter().map(|item| item["edit"].as_str().unwrap()) {
        std::fs::write(project.path().join("edited.toml"), edited(&registry, edit)).unwrap();
        stdout(&mut aloft(project.path(), &["check", "--config", "edited.toml"]));
    }
    answer["advice"].as_array().unwrap().clone()
}

fn edited(registry: &str, edit: &str) -> String {
    let mut document: toml::Table = registry.parse().unwrap();
    for part in edit.split("\n\n") {
        let (section, tables) = part.parse::<toml::Table>().unwrap().into_iter().next().unwrap();
        let (name, values) = tables.as_table().unwrap().iter().next().unwrap();
        let section = document.entry(section).or_insert(toml::Table::new().into()).as_table_mut().unwrap();
        let table = section.entry(name).or_insert(toml::Table::new().into()).as_table_mut().unwrap();
        table.retain(|_, _| !part.contains("# the whole table"));
        table.extend(values.as_table().unwrap().clone());
    }
    document.to_string()
}

#[track_caller]
fn only(advice: Vec<Value>, kind: &str) -> Value {
    assert!(advice.len() == 1 && advice[0]["kind"] == kind, "{advice:#?}");
    advice[0].clone()
}

/// In machines at $2 an hour.
fn saved(item: &Value) -> f64 {
    (item["monthly_saving_usd"].as_f64().unwrap() / 2.0 / MONTH_HOURS * 100.0).round() / 100.0
}

#[test]
fn a_fleet_that_fits_gets_no_advice_and_nor_does_a_young_ledger() {
    let project = seeded(&format!("{MODEL}{RENTED}min_machines = 1\nmax_machines = 1"), &[("gpu", 1)], &[LIGHT]);
    assert_eq!(advice(&project, &[]), [Value::Null; 0]);
    assert!(stdout(&mut aloft(project.path(), &["advise"])).contains("too little history: the ledger covers 4 h"));
    assert_eq!(json_of(crate::process::project(MODEL).path(), &["advise"])["advice"], Value::Array(Vec::new()));
}

#[test]
fn machines_that_are_kept_for_nothing_are_found_whoever_starts_them() {
    let pools = [
        (
            "provider = 'process'\ntier = 'reserved'\nhourly_usd = 2\nmin_machines = 4\nmax_machines = 4",
            "reserve_fewer",
        ),
        ("provider = 'manual'\nhourly_usd = 2", "reserve_fewer"),
        ("provider = 'manual'\nhourly_usd = 1\npurchase_usd = 8760\nyears = 1", "rent"),
    ];
    for (pool, kind) in pools {
        let item = only(advice(&seeded(&format!("{MODEL}[pools.gpu]\n{pool}"), &[("gpu", 4)], &[LIGHT]), &[]), kind);
        assert!(saved(&item) == 3.0 && item["edit"].as_str().unwrap().contains("max_machines = 1\n"), "{item}");
    }
}

#[test]
fn steady_rent_is_moved_to_a_cheaper_tier() {
    let rented = format!("{MODEL}{RENTED}max_machines = 1\n");
    let cheaper = [
        ("[pools.own]\nprovider = 'manual'\nhourly_usd = 1", "reserve_more"),
        ("[pools.own]\nprovider = 'manual'\npurchase_usd = 8760\nyears = 1", "own"),
    ];
    for (pool, kind) in cheaper {
        assert_eq!(saved(&only(advice(&seeded(&format!("{rented}{pool}"), &[("gpu", 1)], &[LIGHT]), &[]), kind)), 0.5);
    }
    let project = seeded(&format!("{MODEL}min_replicas = 2\n{RENTED}max_machines = 3"), &[("gpu", 2)], &[LIGHT]);
    let advice = advice(&project, &["--spot-share", "0.25"]);
    assert!(advice[0]["kind"] == "use_spot" && saved(&advice[0]) > 0.3, "{advice:#?}");
}

#[test]
fn a_quiet_model_is_unloaded_sooner_or_at_all() {
    let rare = Traffic { rate: |second| if second < 600 { 0.02 } else { 0.0 }, ..LIGHT };
    let item = only(
        advice(&seeded(&format!("{MODEL}{RENTED}min_machines = 1"), &[("gpu", 1)], &[rare]), &[]),
        "scale_to_zero",
    );
    assert!(
        saved(&item) > 0.8 && item["edit"] == "[models.m]\nmin_replicas = 0\n\n[pools.gpu]\nmin_machines = 0\n",
        "{item}"
    );
    let lingering = format!("{MODEL}min_replicas = 0\nidle_timeout = '2h'\n{RENTED}idle_timeout = '2h'");
    assert!(saved(&only(advice(&seeded(&lingering, &[("gpu", 1)], &[rare]), &[]), "idle_timeout")) > 0.4);
}

#[test]
fn two_light_models_share_a_machine() {
    let registry = format!(
        "{MODEL}pools = ['gpu']\n[models.n]\nsource = '.'\npools = ['other']\n[pools.gpu]\nprovider = 'manual'\nhourly_usd = 2\n[pools.other]\nprovider = 'manual'\nhourly_usd = 2"
    );
    let traffic = [LIGHT, Traffic { model: "n", pool: "other", rate: |_| 0.01, ..LIGHT }];
    assert_eq!(
        saved(&only(advice(&seeded(&registry, &[("gpu", 1), ("other", 1)], &traffic), &[]), "share_machine")),
        1.0
    );
}

#[test]
fn a_nightly_job_that_sizes_the_fleet_moves_to_batch() {
    let registry = format!("{MODEL}[workloads.nightly]\n[pools.gpu]\nprovider = 'manual'\nhourly_usd = 2");
    let nightly =
        Traffic { workload: "nightly", rate: |second| if (600..1_200).contains(&second) { 2.0 } else { 0.0 }, ..LIGHT };
    let advice = advice(&seeded(&registry, &[("gpu", 3)], &[LIGHT, nightly]), &[]);
    assert!(saved(&advice[0]) == 2.0 && only(advice, "batch")["workload"] == "nightly");
}

#[test]
fn a_lower_precision_comes_with_the_command_that_checks_it() {
    let registry = format!("{MODEL}precision = 'f32'\n[pools.gpu]\nprovider = 'manual'\nhourly_usd = 2");
    let item = only(advice(&seeded(&registry, &[("gpu", 2)], &[Traffic { rate: |_| 1.0, ..LIGHT }]), &[]), "precision");
    assert!(saved(&item) == 1.0 && item["verify"].as_str().unwrap().starts_with("aloft verify m --precision q8"));
}

#[test]
fn tokens_are_bought_or_made_whichever_is_cheaper() {
    let prices = |usd: u32| format!("{HOSTED}input_usd_per_million = {usd}\noutput_usd_per_million = {usd}\n");
    let pool = "[pools.gpu]\nprovider = 'manual'\nhourly_usd = 2\n";
    let cheap = seeded(&format!("{MODEL}fallback = 'api'\n{}{pool}", prices(1)), &[("gpu", 1)], &[LIGHT]);
    assert_eq!(saved(&only(advice(&cheap, &[]), "pay_per_token")), 0.94);

    let split = format!("{MODEL}{}[models.chat]\nsplit = {{ m = 1, api = 1 }}\n{pool}", prices(100));
    let half = Traffic { rate: |_| 0.1, ..LIGHT };
    let dear = seeded(&split, &[("gpu", 1)], &[half, Traffic { model: "api", pool: "upstream:api", ..half }]);
    assert_eq!(
        only(advice(&dear, &[]), "self_host")["edit"],
        "[models.api]  # the whole table\nsplit = { m = 1 }\n\n[models.chat]\nsplit = { m = 2 }\n"
    );
}

#[test]
fn bursts_go_to_a_fallback_in_place_of_spare_machines() {
    let api = HOSTED.replace("'other'", "'tiny'");
    let registry = format!(
        "[models.m]\nsource = './tiny'\n{api}input_usd_per_million = 2\noutput_usd_per_million = 2\n{RENTED}max_machines = 8"
    );
    let project = seeded(
        &registry,
        &[("gpu", 3)],
        &[Traffic { rate: |second| if second % 600 < 10 { 9.0 } else { 0.4 }, ..LIGHT }],
    );
    std::os::unix::fs::symlink(".", project.path().join("tiny")).unwrap();
    let advice = advice(&project, &[]);
    assert!(
        advice.iter().any(|item| item["kind"] == "bridge" && item["edit"] == "[models.m]\nfallback = \"api\"\n"),
        "{advice:#?}"
    );
}

#[test]
fn whatever_setting_keeps_idle_machines_is_the_one_that_is_changed() {
    for (model, pool, edit) in [
        ("min_replicas = 4\n", "", "min_replicas = 1"),
        ("", "schedule = { Mon-Sun = 4 }", "Mon-Sun = 1"),
        ("", "when_idle = 'notify'", "when_idle = \"end\""),
    ] {
        let advice =
            advice(&seeded(&format!("{MODEL}{model}{RENTED}max_machines = 4\n{pool}"), &[("gpu", 4)], &[LIGHT]), &[]);
        assert!(
            advice.len() == 1 && saved(&advice[0]) == 3.0 && advice[0]["edit"].as_str().unwrap().contains(edit),
            "{advice:#?}"
        );
    }
}

#[test]
fn a_renamed_models_load_still_counts_or_there_is_no_advice() {
    let (pool, busy) = ("[pools.gpu]\nprovider = 'manual'\nhourly_usd = 2", [Traffic { rate: |_| 1.0, ..LIGHT }]);
    let waiting = "[models.new]\nsource = '.'\npools = ['empty']\n[pools.empty]\nprovider = 'manual'";
    let aliased =
        seeded(&format!("[models.n]\nsource = '.'\naliases = ['m']\n{pool}\n{waiting}"), &[("gpu", 4)], &busy);
    assert_eq!(saved(&only(advice(&aliased, &[]), "reserve_fewer")), 2.0);
    let renamed = seeded(&format!("[models.n]\nsource = '.'\n{pool}"), &[("gpu", 4)], &busy);
    let answer = json_of(renamed.path(), &["advise", "--min-history", "3h"]);
    assert!(
        answer["advice"][0].is_null() && answer["notes"][0].as_str().unwrap().contains("`m` are not replayed"),
        "{answer}"
    );
}
