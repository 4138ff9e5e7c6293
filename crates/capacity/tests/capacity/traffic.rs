use aloft_capacity::Scenario;
use aloft_capacity::traffic::{RequestSpec, read_requests};

use crate::{assert_near, from_file, scenario};

fn schedule(traffic: &str, seed: u64) -> Vec<RequestSpec> {
    scenario(&format!("[traffic]\n{traffic}")).traffic.schedule(seed, 10_000.0).collect()
}

#[test]
fn arrivals_have_the_rate_and_the_spread_that_were_asked_for() {
    for (traffic, spread) in [("rate = 10", 1.0), ("rate = 10\narrivals = 'bursty'\nburstiness = 3", 3.0)] {
        let gaps: Vec<f64> = schedule(traffic, 0).windows(2).map(|two| two[1].due - two[0].due).collect();
        assert_near(gaps.len() as f64, 100_000.0, 0.03);
        let variance = gaps.iter().map(|gap| (gap - 0.1).powi(2)).sum::<f64>() / gaps.len() as f64;
        assert_near(variance.sqrt() / 0.1, spread, 0.05);
    }
    let first_half =
        |specs: Vec<RequestSpec>| specs.iter().filter(|spec| spec.due < 5_000.0).count() as f64 / specs.len() as f64;
    assert_near(first_half(schedule("rate = 10\narrivals = 'ramp'", 0)), 0.25, 0.03);
    assert_near(first_half(schedule("rate = 10\ncurve = [1, 0, 0.25, 0]\ncurve_step = '2500s'", 0)), 0.8, 0.03);
    assert!(schedule("", 1) == schedule("", 1) && schedule("", 1) != schedule("", 2));
}

#[test]
fn lengths_have_their_median_and_mean() {
    let mut lengths: Vec<usize> = schedule("rate = 5\ninput_tokens = { median = 100, mean = 150, max = 9999 }", 0)
        .iter()
        .map(|spec| spec.input_tokens)
        .collect();
    lengths.sort_unstable();
    assert_near(lengths[lengths.len() / 2] as f64, 100.0, 0.03);
    assert_near(lengths.iter().sum::<usize>() as f64 / lengths.len() as f64, 150.0, 0.03);
}

#[test]
fn a_replay_is_scaled_in_time_and_length_and_keeps_its_prefixes() {
    let line = |at| {
        format!("{{\"timestamp\": {at}, \"input_length\": 1000, \"output_length\": 2, \"hash_ids\": [7, {at}]}}\n")
    };
    let mut traffic = scenario("[traffic]\nspeed = 4\nlength_scale = 0.125").traffic;
    traffic.replay = Some(from_file(line(0) + &line(8_000) + &line(40_000), read_requests).unwrap().into());
    let [_, spec] = &traffic.schedule(0, 10.0).collect::<Vec<_>>()[..] else { panic!() };
    let prefix = spec.prefix.as_ref().unwrap();
    assert_eq!(
        (spec.due, spec.input_tokens, spec.output_tokens, prefix.block_tokens, &*prefix.blocks),
        (2.0, 125, 1, 64, &[7, 8_000][..])
    );
}

#[test]
fn the_ready_scenarios_read_and_a_bad_one_names_its_fault() {
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../loadtest"))
        .unwrap()
        .map(|file| file.unwrap().path());
    let ready = files.filter(|path| path.extension().is_some_and(|extension| extension == "toml"));
    assert_eq!(ready.map(|path| Scenario::read(&path).unwrap()).collect::<Vec<_>>().len(), 6);
    for (text, fault) in [
        ("[traffic]\nrat = 1", "unknown field `rat`"),
        ("[traffic]\nrate = nan", "`rate`"),
        ("[traffic]\ncurve = [0, 0]", "zero throughout"),
        ("[traffic]\ninput_tokens = { median = 9, mean = 3, max = 99 }", "mean"),
        ("[slo]\nattainment = 99", "`attainment`"),
        ("[pools.a]\ntier = 'spot'", "[pools.a]: it has no `hourly_usd`"),
        ("[pools.a]\nhourly_usd = 1\nprofile = 'absent.toml'", "absent.toml"),
    ] {
        let error = from_file(text, Scenario::read).unwrap_err();
        assert!(error.contains(fault), "{error}");
    }
}
