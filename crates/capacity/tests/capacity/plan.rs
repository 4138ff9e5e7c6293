use aloft_capacity::plan::{Plan, plan};

use crate::{WORKER, assert_near, scenario};

fn planned(text: &str) -> anyhow::Result<Plan> {
    plan(scenario(text), None, |profile, _| profile.gpu.as_ref().map_or(Ok(()), |gpu| Err(format!("no room on {gpu}"))))
}

fn held(plan: &Plan) -> Vec<(&str, usize)> {
    plan.best.pools.iter().map(|pool| (pool.name.as_str(), pool.min_machines)).collect()
}

#[test]
fn steady_load_is_owned_and_a_short_peak_is_rented() {
    let pools = format!(
        "[profiles.worker]\n{WORKER}[pools.own]\ntier = 'reserved'\npurchase_usd = 26280\n[pools.rent]\nhourly_usd = 2\n"
    );
    let steady = planned(&format!("[traffic]\nrate = 7\n{pools}")).unwrap();
    assert_eq!(held(&steady)[0], ("own", 2));
    assert_near(steady.best.monthly_usd, 2.0 * 730.0, 0.02);
    assert_near(steady.best.usd_per_million_tokens.unwrap(), 2.0 / (7.0 * 192.0 * 3_600.0) * 1e6, 0.03);
    assert_near(steady.own_or_rent[0].break_even_utilization, 0.5, 1e-9);

    let curve = [vec![0.15; 24], vec![0.2, 0.3, 0.4, 0.55, 0.7, 0.85, 1.0, 0.8, 0.6, 0.4, 0.3, 0.2]].concat();
    let peaked = planned(&format!("[traffic]\nrate = 20\ncurve = {curve:?}\ncurve_step = '10min'\n{pools}")).unwrap();
    assert!(
        peaked.best.meets_slo && held(&peaked)[0].1 <= 2 && peaked.best.pools[1].mean_machines > 0.2,
        "{peaked:#?}"
    );
    assert!(peaked.alternatives.iter().all(|other| !other.meets_slo || other.monthly_usd >= peaked.best.monthly_usd));
}

#[test]
fn the_cheapest_tokens_win_among_the_machines_that_fit_and_are_fast_enough() {
    let kind = |name: &str, worker: &str, usd: f64| {
        format!(
            "[profiles.{name}]\n{worker}\n[pools.{name}]\nprofile = '{name}'\ntier = 'reserved'\nhourly_usd = {usd}\n"
        )
    };
    let fast = WORKER.replace("[[1, 20], [16, 30]]", "[[1, 5], [16, 8]]").replace("0.6", "0.15");
    let unfit = [
        kind("full", &format!("{fast}gpu = 'T4'"), 0.1),
        kind("tight", &format!("{fast}kv_tokens = 100"), 0.1),
        kind("slow", &WORKER.replace("0.6", "20"), 0.1),
    ]
    .concat();
    let plan =
        planned(&format!("[traffic]\nrate = 14\n{unfit}{}{}", kind("cheap", WORKER, 1.0), kind("fast", &fast, 2.5)))
            .unwrap();
    assert_eq!(held(&plan), [("fast", 1)]);
    let error = planned(&unfit).unwrap_err().to_string();
    for (name, why) in [("full", "no room on T4"), ("tight", "holds 100 tokens"), ("slow", "too slow")] {
        assert!(plan.left_out[name].contains(why) && error.contains(why), "{error}");
    }
}
