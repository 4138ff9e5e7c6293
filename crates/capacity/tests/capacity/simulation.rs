use aloft_capacity::simulate::{Policy, Run, Setting};
use aloft_capacity::traffic::read_spot;

use crate::{WORKER, assert_near, from_file, scenario};

const ONE: &str = "[pools.one]\ntier = 'reserved'\nhourly_usd = 2\nmin_machines = 1\n";
const RENTED: &str =
    "[pools.spot]\ntier = 'spot'\nhourly_usd = 1\nidle_timeout = '2min'\n[pools.on-demand]\nhourly_usd = 3\n";

fn run(policy: Policy, text: &str, spot_trace: Option<&str>) -> Run {
    let spot_trace = spot_trace.map(|text| from_file(text, read_spot).unwrap());
    policy.run(&Setting::new(&scenario(text), spot_trace.as_deref()).unwrap()).unwrap()
}

fn fleet(head: &str) -> String {
    format!("{head}\n[profiles.worker]\n{WORKER}{ONE}{RENTED}")
}

#[test]
fn a_batch_of_one_with_a_fixed_service_time_waits_as_queueing_theory_says() {
    let worker = "step_ms = [[1, 10]]\nprompt_token_ms = 0.01\nbatch_sequences = 1\nbatch_tokens = 512";
    let run = run(
        Policy::Aloft,
        &format!("duration = '5h'\n[traffic]\nrate = 7\noutput_tokens = 10\n[profiles.worker]\n{worker}\n{ONE}"),
        None,
    );
    let (traffic, load) = (run.traffic.unwrap(), 0.7);
    // The mean wait in an M/D/1 queue.
    assert_near(traffic.latency_ms.unwrap().mean, 100.0 + 100.0 * load / (2.0 * (1.0 - load)), 0.04);
    assert_near(traffic.per_token_ms.unwrap().p50, 10.0, 0.01);
    assert_near(run.utilization, load, 0.02);
    assert_near(run.billed_usd, 10.0, 1e-9);
}

#[test]
fn a_shared_prefix_is_prefilled_once_and_a_small_cache_holds_requests_back() {
    let traffic = |traffic: &str, worker: &str| {
        let text =
            format!("duration = '10min'\n[traffic]\nrate = 2\n{traffic}\n[profiles.worker]\n{WORKER}{worker}\n{ONE}");
        run(Policy::Aloft, &text, None).traffic.unwrap()
    };
    let shared = traffic("shared_prefix = 1024", "");
    assert_eq!((shared.cached_tokens, shared.slo_attainment), ((shared.requests - 1) * 1_024, 1.0));
    assert!(traffic("", "kv_tokens = 400").slo_attainment < 0.5);
    assert_eq!(Vec::from_iter(traffic("", "kv_tokens = 100").errors.keys()), ["context_length_exceeded"]);
}

#[test]
#[ignore = "slow"]
fn aloft_meets_the_slo_for_less_than_the_others_and_more_than_the_bound() {
    let mut random = fastrand::Rng::with_seed(0);
    let curve: Vec<f64> =
        (0..36).map(|step| (1.0 - f64::from(step - 18).abs() / 22.0) * (0.7 + 0.3 * random.f64())).collect();
    let text = fleet(&format!("[traffic]\nrate = 40\ncurve = {curve:?}\ncurve_step = '10min'"));
    let runs =
        [Policy::Clairvoyant, Policy::Aloft, Policy::Threshold, Policy::Static].map(|policy| run(policy, &text, None));
    assert!(
        runs.iter().all(|run| run.meets_slo) && runs.is_sorted_by(|a, b| a.billed_usd < b.billed_usd),
        "{:?}",
        runs.map(|run| (run.billed_usd, run.slo_attainment))
    );
    assert!(runs[0].utilization > runs[1].utilization && runs[1].utilization > runs[3].utilization);
    assert_eq!((runs[3].launches, runs[3].pools["spot"].billed_usd), (0, 0.0));
}

#[test]
fn a_seed_gives_the_same_run_every_time() {
    let report = |seed| {
        serde_json::json!(run(
            Policy::Aloft,
            &fleet(&format!("duration = '1h'\nseed = {seed}\n[traffic]\nrate = 20")),
            None
        ))
    };
    assert!(report(1) == report(1) && report(1) != report(2));
}

#[test]
fn a_short_spot_trace_repeats_and_no_request_is_lost_with_a_machine() {
    for notice in ["15s", "0s"] {
        let text = fleet("duration = '2h'\n[traffic]\nrate = 12")
            .replace("tier = 'spot'", &format!("tier = 'spot'\nnotice = '{notice}'"));
        let trace = Some("0,add,a\n600000,remove,a\n1200000,add,a\n");
        let (aloft, bound) = (run(Policy::Aloft, &text, trace), run(Policy::Clairvoyant, &text, trace));
        assert_near(bound.pools["spot"].machine_hours, 1.0, 1e-9);
        assert!(
            aloft.pools["spot"].machine_hours <= 1.0
                && aloft.pools["on-demand"].machine_hours > bound.pools["on-demand"].machine_hours
        );
        assert!(aloft.preemptions >= 3 && !aloft.traffic.unwrap().errors.contains_key("unanswered"));
    }
}

#[test]
fn machines_are_kept_for_bursts_that_recur() {
    // Two bursts that are 20 minutes apart are never both in the 30 minutes that are remembered when the third comes.
    for (minutes, attainment) in [(9, 0.93), (20, 0.9)] {
        let curve = format!("curve = [{}1]\ncurve_step = '1min'", "0.05, ".repeat(minutes - 1));
        let run = run(Policy::Aloft, &fleet(&format!("duration = '6h'\n[traffic]\nrate = 30\n{curve}")), None);
        assert!(run.slo_attainment > attainment && run.launches < 80, "{} {}", run.slo_attainment, run.launches);
    }
}

#[test]
fn while_machines_boot_an_overload_makes_only_the_excess_late() {
    let run =
        run(Policy::Aloft, &fleet("[traffic]\nrate = 70\ncurve = [0.6, 0.6, 0.6, 0.6, 1]\ncurve_step = '2min'"), None);
    let in_the_step = 1.0 / 3.4;
    assert!(!run.meets_slo && 1.0 - run.slo_attainment < in_the_step / 2.0, "{}", run.slo_attainment);
}

#[test]
#[ignore = "slow"]
fn a_thousand_workers_can_be_simulated() {
    let pool = "[pools.many]\ntier = 'reserved'\nhourly_usd = 1\nmin_machines = 1000\n";
    let run = run(
        Policy::Aloft,
        &format!("duration = '10s'\n[traffic]\nrate = 4000\n[profiles.worker]\n{WORKER}{pool}"),
        None,
    );
    assert!(run.meets_slo && run.peak_machines == 1_000);
}

#[test]
fn a_step_in_the_load_rents_at_most_half_as_many_again_as_it_needs_and_no_request_waits_for_the_boot() {
    for seed in 0..3 {
        let text = fleet(&format!("seed = {seed}\n[traffic]\nrate = 120\ncurve = [0.03, 1]\ncurve_step = '8min'"));
        let (run, bound) = (run(Policy::Aloft, &text, None), run(Policy::Clairvoyant, &text, None));
        assert!(run.peak_machines * 2 <= bound.peak_machines * 3, "{} {}", run.peak_machines, bound.peak_machines);
        assert!(run.traffic.unwrap().first_token_ms.unwrap().max < 45_000.0);
    }
}

#[test]
fn a_fallback_takes_the_overflow_in_time_and_is_in_the_bill() {
    let traffic = "[traffic]\nrate = 40\ncurve = [0.1, 1]\ncurve_step = '10min'";
    let alone = run(Policy::Aloft, &fleet(traffic), None);
    let prices = "[fallback]\ninput_usd_per_million = 1\noutput_usd_per_million = 2";
    let bridged = run(Policy::Aloft, &fleet(&format!("{traffic}\n{prices}")), None);
    assert!(alone.slo_attainment < 0.9 && alone.fallback.is_none() && bridged.meets_slo, "{}", bridged.slo_attainment);
    let fallback = bridged.fallback.unwrap();
    assert_near(fallback.billed_usd, fallback.requests as f64 * (128.0 + 2.0 * 64.0) / 1e6, 1e-6);
    assert_near(
        bridged.billed_usd,
        bridged.pools.values().map(|bill| bill.billed_usd).sum::<f64>() + fallback.billed_usd,
        1e-9,
    );
}

#[test]
fn a_schedule_has_machines_ready_for_a_rise() {
    let text = fleet("[traffic]\nrate = 40\ncurve = [0.1, 1]\ncurve_step = '10min'");
    let scheduled = text.replace("tier = 'spot'", "tier = 'spot'\nschedule = { 'Mon 00:09-00:30' = 10 }");
    assert!(!run(Policy::Aloft, &text, None).meets_slo && run(Policy::Aloft, &scheduled, None).slo_attainment > 0.98);
}

#[test]
#[ignore = "slow"]
fn a_large_fleet_is_simulated_in_part_and_reported_whole() {
    let pool = "[pools.many]\ntier = 'reserved'\nhourly_usd = 1\nmin_machines = 1000\n";
    let text = format!("duration = '5min'\n[traffic]\nrate = 4000\n[profiles.worker]\n{WORKER}{pool}");
    let run = run(Policy::Aloft, &text, None);
    assert!(run.parts.is_some() && run.meets_slo && run.peak_machines == 1_000);
    assert_near(run.billed_usd, 1_000.0 / 12.0, 1e-9);
    assert_near(run.traffic.unwrap().requests as f64, 4_000.0 * 300.0, 0.01);
}
