use std::path::Path;

use aloft_capacity::plan::plan;
use aloft_capacity::simulate::{Policy, Run, Setting};
use aloft_capacity::{MAX_MODELS, Scenario, Summary};
use serde_json::json;

use crate::{WORKER, assert_near, from_file, scenario};

const ONE: &str = "[pools.one]\ntier = 'reserved'\nhourly_usd = 1\nmin_machines = 1\nmemory = '10 GiB'\n";
const RENTED: &str = "[pools.rented]\nhourly_usd = 2\nboot = '30s'\nidle_timeout = '1min'\nmemory = '10 GiB'\n";
const ON_DEMAND: &str = "min_replicas = 0\nload_time = '2s'";

fn text(rate: f64, tables: &str) -> String {
    format!("duration = '10min'\n[traffic]\nrate = {rate}\n[profiles.worker]\n{WORKER}kv_tokens = 8000\n{tables}")
}

fn model(name: &str, gib: f64, keys: &str) -> String {
    format!("[models.{name}]\nweights = '{gib} GiB'\n{keys}\n")
}

fn run(rate: f64, tables: &str) -> Run {
    Policy::Aloft.run(&Setting::new(&scenario(&text(rate, tables)), None).unwrap()).unwrap()
}

fn traffic<'a>(run: &'a Run, model: &str) -> &'a Summary {
    run.models[model].traffic.as_ref().unwrap()
}

#[test]
fn one_named_model_runs_as_a_scenario_with_none_does() {
    let pools = format!("{ONE}{RENTED}").replace("memory = '10 GiB'\n", "");
    let mut named = run(8.0, &format!("{pools}[models.only]"));
    assert_eq!(std::mem::take(&mut named.models).len(), 1);
    assert_eq!(json!(named), json!(run(8.0, &pools)));
    assert!(json!(named).get("models").is_none());
}

#[test]
fn idle_models_that_load_on_demand_change_nothing() {
    let busy = format!("{ONE}{RENTED}{}", model("busy", 4.0, "load_time = '5s'"));
    let idle = |name: String| model(&name, 4.0, &format!("share = 0\n{ON_DEMAND}"));
    let idle: String = (0..5).flat_map(|number| [format!("a{number}"), format!("z{number}")]).map(idle).collect();
    let mut beside = run(12.0, &format!("{busy}{idle}"));
    assert!(beside.peak_machines > 1 && beside.models["a0"].traffic.is_none() && beside.models["z0"].loads == 0);
    beside.models.retain(|name, _| name == "busy");
    assert_eq!(json!(beside), json!(run(12.0, &busy)));
}

#[test]
fn an_idle_model_that_is_kept_loaded_takes_kv_cache() {
    let with = |keys: &str| run(3.0, &format!("{ONE}{}{}", model("busy", 4.0, ""), model("idle", 5.5, keys)));
    assert!(with("share = 0\nmin_replicas = 0").meets_slo);
    assert!(with("share = 0").slo_attainment < 0.5);
}

#[test]
fn models_on_one_machine_divide_the_traffic_and_slow_each_other() {
    let together = run(2.0, &format!("{ONE}{}{}", model("a", 2.0, "share = 3"), model("b", 2.0, "")));
    let alone = run(0.5, &format!("{ONE}{}", model("b", 2.0, "")));
    assert_near(traffic(&together, "a").requests as f64 / traffic(&together, "b").requests as f64, 3.0, 0.2);
    let per_token = |run: &Run| traffic(run, "b").per_token_ms.unwrap().p50;
    assert_near(per_token(&together) / per_token(&alone), 2.3, 0.2);
    assert_eq!(together.traffic.unwrap().failed, 0);
}

#[test]
fn models_that_do_not_fit_together_take_turns_or_rent_a_machine() {
    let models = model("a", 6.0, ON_DEMAND) + &model("b", 6.0, ON_DEMAND);
    let turns = run(1.0, &format!("{ONE}{models}"));
    let rented = run(1.0, &format!("{ONE}{RENTED}{models}"));
    for name in ["a", "b"] {
        assert!(turns.models[name].loads > 5 && turns.models[name].meets_slo == Some(false), "{turns:#?}");
        assert_eq!(traffic(&turns, name).failed, 0);
        assert_eq!(rented.models[name].meets_slo, Some(true), "{:#?}", rented.models);
    }
    assert_eq!([turns.peak_machines, rented.peak_machines], [1, 2]);
}

#[test]
fn a_request_waits_for_its_model_to_load_with_the_models_own_profile() {
    let slow = format!("[profiles.slow]\n{}", WORKER.replace("[[1, 20], [16, 30]]", "[[1, 50], [16, 60]]"));
    let keys = "min_replicas = 0\nidle_timeout = '1s'\nload_time = '7s'\nprofile = { one = 'slow' }";
    let run = run(0.02, &format!("{ONE}{slow}{}", model("rare", 4.0, keys)));
    assert_near(traffic(&run, "rare").first_token_ms.unwrap().max, 7_100.0, 0.03);
    assert_near(traffic(&run, "rare").per_token_ms.unwrap().p50, 50.0, 0.05);
}

#[test]
fn each_model_has_its_own_queue_and_its_own_limits() {
    let errors = |run: &Run, name: &str| Vec::from_iter(traffic(run, name).errors.keys().cloned());
    let flooded =
        |keys: &str| run(20.0, &format!("{ONE}{}{}", model("flood", 1.0, keys), model("quiet", 1.0, "share = 0.01")));
    let full = flooded("max_queue = 4");
    assert_eq!(errors(&full, "flood"), ["queue_full"]);
    assert_eq!(traffic(&full, "quiet").failed, 0);
    let impatient = flooded("queue_timeout = '3s'");
    assert!(errors(&impatient, "flood").contains(&"queue_timeout".into()));
    assert!(traffic(&impatient, "flood").first_token_ms.unwrap().max < 3_500.0);

    let crowded_out = model("waits", 6.0, "min_replicas = 0\nqueue_timeout = '5s'");
    assert_eq!(errors(&run(1.0, &format!("{ONE}{}{crowded_out}", model("kept", 6.0, ""))), "waits"), ["no_worker"]);
    let capped = run(20.0, &format!("{ONE}{RENTED}{}", model("capped", 4.0, "max_replicas = 2")));
    assert_eq!(capped.models["capped"].peak_replicas, 2);
}

#[test]
fn two_hundred_models_run_to_the_end_on_machines_that_are_preempted() {
    let keys = |rank: u32| format!("share = {}\nidle_timeout = '30s'\n{ON_DEMAND}", 1.0 / f64::from(rank));
    let models: String = (1..=200).map(|rank| model(&format!("m{rank}"), 1.0, &keys(rank))).collect();
    let run = run(2.0, &format!("{ONE}{RENTED}tier = 'spot'\nmean_lifetime = '10min'\n{models}"));
    let all = run.traffic.as_ref().unwrap();
    let each = run.models.values().filter_map(|model| model.traffic.as_ref());
    assert_eq!(each.map(|traffic| traffic.requests).sum::<u64>(), all.requests);
    assert!(run.models.len() == 200 && run.preemptions > 0 && all.failed == 0, "{all:?}");
}

#[test]
fn what_counts_machines_by_request_rate_refuses_models() {
    let example = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../loadtest/many-models.toml");
    let example = Scenario::read(&example).unwrap();
    let setting = Setting::new(&example, None).unwrap();
    for policy in [Policy::Static, Policy::Threshold, Policy::Clairvoyant] {
        assert!(policy.run(&setting).unwrap_err().to_string().contains("[models]"));
    }
    assert!(plan(example.clone(), None, |_, _| Ok(())).unwrap_err().to_string().contains("[models]"));
}

#[test]
fn a_bad_model_names_its_fault() {
    let with = |keys: &str| format!("{ONE}{}", model("m", 4.0, keys));
    let too_many: String = (0..=MAX_MODELS).map(|number| model(&format!("m{number}"), 1.0, "")).collect();
    for (tables, fault) in [
        (with("share = -1"), "[models.m]: `share` must be"),
        (with("share = nan"), "[models.m]: `share` must be"),
        (with("share = 0"), "every model's `share` is zero"),
        (with("shar = 1"), "unknown field `shar`"),
        (with("min_replicas = 2"), "[models.m]: `min_replicas` is 2"),
        (with("max_replicas = 0"), "`max_replicas` must be from 1"),
        (with("idle_timeout = '1min'"), "set `min_replicas = 0`"),
        (with("queue_timeout = '0s'"), "`queue_timeout` must be"),
        (with("profile = 'absent'"), "`absent` is neither"),
        (with("profile = { absent = 'worker' }"), "not one of the [pools]"),
        (with("profile = 3"), "must be a profile's name"),
        (with("").replace("min_machines = 1", ""), "have no machines"),
        (with("").replace("memory = '10 GiB'", ""), "[pools.one] needs `memory`"),
        (format!("{ONE}[models.m]"), "[models.m] needs `weights`"),
        (format!("{ONE}{}", model("m", 10.0, "")), "no room for a KV cache"),
        (ONE.into(), "is for [models] to share"),
        (format!("{ONE}{too_many}"), "may have 500 [models]"),
    ] {
        let error = match from_file(text(1.0, &tables), Scenario::read) {
            Ok(scenario) => format!("{:#}", Setting::new(&scenario, None).err().expect(fault)),
            Err(error) => error,
        };
        assert!(error.contains(fault), "{error}");
    }
}
