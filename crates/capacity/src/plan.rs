//! The cheapest fleet that meets the SLO. Mixes are ranked by arithmetic, and the best are then simulated.

use std::collections::BTreeMap;

use aloft_types::Tier;
use anyhow::{Result, bail, ensure};
use serde::Serialize;

use crate::profile::Profile;
use crate::scenario::{SECONDS_PER_MONTH, Scenario};
use crate::simulate::setting::Pool;
use crate::simulate::{Run, Setting, both, bound, capacity, under_aloft};
use crate::traffic::SpotEvent;

/// Traffic that repeats is simulated for one whole period, and within these bounds.
const HORIZON: [f64; 2] = [6.0 * 3_600.0, 2.0 * 86_400.0];
/// The machines that the policy is expected to keep, for each root of a machine of load.
const SLACK: f64 = 0.7;

#[derive(Debug, Serialize)]
pub struct Plan {
    #[serde(flatten)]
    pub best: Mix,
    pub simulated_seconds: f64,
    /// The other mixes that were simulated.
    pub alternatives: Vec<Mix>,
    pub own_or_rent: Vec<Comparison>,
    /// Profiles that cannot serve this traffic, and why.
    pub left_out: BTreeMap<String, String>,
}

#[derive(Debug, Serialize)]
pub struct Mix {
    pub pools: Vec<Holding>,
    /// With its fallback's.
    pub monthly_usd: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fallback: Option<FallbackUse>,
    pub usd_per_million_tokens: Option<f64>,
    pub slo_attainment: f64,
    pub meets_slo: bool,
    pub utilization: f64,
}

#[derive(Debug, Serialize)]
pub struct FallbackUse {
    /// Of the requests.
    pub share: f64,
    pub monthly_usd: f64,
}

#[derive(Debug, Serialize)]
pub struct Holding {
    pub name: String,
    pub profile: String,
    pub tier: &'static str,
    pub hourly_usd: f64,
    pub min_machines: usize,
    pub max_machines: usize,
    pub idle_timeout_seconds: f64,
    pub mean_machines: f64,
    pub monthly_usd: f64,
    pub utilization: f64,
}

#[derive(Debug, Serialize)]
pub struct Comparison {
    pub own: String,
    pub rent: String,
    /// A machine that is needed for more of the time than this is cheaper owned. Over 1, it never is.
    pub break_even_utilization: f64,
    /// Of the owned pool, in the best mix.
    pub simulated_utilization: Option<f64>,
}

/// `fit` is given each profile and the longest request. It may lower the profile's `kv_tokens`, or say why the model does not fit.
pub fn plan(
    mut scenario: Scenario,
    spot_trace: Option<&[SpotEvent]>,
    fit: impl Fn(&mut Profile, usize) -> Result<(), String>,
) -> Result<Plan> {
    ensure!(
        scenario.models.is_empty(),
        "a plan cannot be made for a scenario with [models]: it ranks fleets by one model's request rate, and knows \
         nothing of shared memory or replicas\n  help: compare fleets with `aloft simulate`, or plan for each model alone"
    );
    let longest = Setting::longest_request(&scenario.traffic, scenario.seed);
    let mut left_out = BTreeMap::new();
    for (name, profile) in &mut scenario.profiles {
        let too_small = |held| format!("its KV cache holds {held} tokens, and the longest request has {longest}");
        let fits = fit(profile, longest).and_then(|()| {
            let held = profile.longest_sequence();
            if held < longest { Err(too_small(held)) } else { Ok(()) }
        });
        if let Err(problem) = fits {
            left_out.insert(name.clone(), problem);
        }
    }
    if scenario.traffic.replay.is_none() {
        let period = scenario.traffic.own_duration().unwrap_or(0.0);
        scenario.duration = Some(scenario.seconds().clamp(HORIZON[0], HORIZON[1]).max(period));
    }
    let mut setting = Setting::new(&scenario, spot_trace)?;
    let profile_of = |pool: &Pool<'_>| scenario.profile_name(pool.name).cloned().unwrap_or_default();
    let mut at_the_peak = BTreeMap::new();
    for pool in &setting.pools {
        let name = profile_of(pool);
        if !left_out.contains_key(&name) && !at_the_peak.contains_key(&name) {
            match capacity::machines_for(&setting, pool, setting.peak_rate()) {
                Some(machines) => _ = at_the_peak.insert(name, machines),
                None => _ = left_out.insert(name, "it is too slow for the SLO, however many there are".into()),
            }
        }
    }
    setting.pools.retain(|pool| at_the_peak.contains_key(&profile_of(pool)));
    if setting.pools.is_empty() {
        bail!(
            "no machine can serve this traffic:{}",
            left_out.iter().map(|(name, why)| format!("\n  `{name}`: {why}")).collect::<String>()
        );
    }

    let mut candidates = candidates(&setting, |pool| at_the_peak[&profile_of(pool)]);
    // Headroom may cost less than the fallback's tokens.
    let unbridged = candidates.first().filter(|_| setting.fallback.is_some());
    candidates.extend(unbridged.map(|first| Setting { fallback: None, ..first.clone() }));
    let simulate = |candidate: Option<&Setting<'_>>| {
        candidate.map(|candidate| mix(candidate, &under_aloft(candidate), &profile_of))
    };
    let mut mixes: Vec<Mix> =
        candidates.chunks(2).flat_map(|two| both(simulate, [two.first(), two.get(1)])).flatten().collect();
    let merit = |mix: &Mix| (!mix.meets_slo, if mix.meets_slo { mix.monthly_usd } else { -mix.slo_attainment });
    mixes.sort_by(|a, b| merit(a).partial_cmp(&merit(b)).unwrap_or(std::cmp::Ordering::Equal));
    mixes.dedup_by(|a, b| a.monthly_usd == b.monthly_usd);
    let best = mixes.remove(0);
    Ok(Plan {
        own_or_rent: comparisons(&setting, &best),
        simulated_seconds: setting.duration,
        best,
        alternatives: mixes,
        left_out,
    })
}

/// With spot and without, each as the estimate likes it best and with more kept running; and a fleet for the peak.
fn candidates<'a>(setting: &Setting<'a>, at_the_peak: impl Fn(&Pool<'a>) -> usize) -> Vec<Setting<'a>> {
    let choices = |tier| setting.cheapest_first(&[tier]).into_iter().map(Some).chain([None]).collect::<Vec<_>>();
    let cheapest = |spots: &[Option<usize>]| {
        let pairs =
            spots.iter().flat_map(|&spot| choices(Tier::OnDemand).into_iter().map(move |on_demand| [spot, on_demand]));
        pairs.map(|rented| reserve(renting_only(setting, &rented))).min_by(|a, b| estimate(a).total_cmp(&estimate(b)))
    };
    let steady = (0..setting.pools.len()).filter(|&pool| setting.pools[pool].offer.tier != Tier::Spot);
    let cost_at_peak = |&pool: &usize| {
        (
            at_the_peak(&setting.pools[pool]) > setting.pools[pool].offer.max_machines,
            at_the_peak(&setting.pools[pool]) as f64 * setting.pools[pool].offer.price(),
        )
    };
    let base = steady.reduce(|best, other| if cost_at_peak(&other) < cost_at_peak(&best) { other } else { best });
    let raised = |candidate: &Setting<'a>, share: f64| {
        let (mut raised, index) = (candidate.clone(), base?);
        let (pool, kept) = (&setting.pools[index], candidate.kept_throughput());
        let more = ((at_the_peak(pool) as f64 - kept / pool.throughput) * share - 1e-9).ceil().max(0.0) as usize;
        let offer = &mut raised.pools[index].offer;
        (offer.min_machines, offer.max_machines) =
            ((offer.min_machines + more).min(pool.offer.max_machines), pool.offer.max_machines);
        Some(raised)
    };
    let elastic: Vec<_> = [cheapest(&choices(Tier::Spot)), cheapest(&[None])].into_iter().flatten().collect();
    let safer = elastic
        .iter()
        .flat_map(|candidate| [raised(candidate, 0.15), raised(candidate, 0.5)])
        .chain([raised(&renting_only(setting, &[]), 1.0)]);
    let mut candidates: Vec<Setting<'a>> = Vec::new();
    let counts = |candidate: &Setting<'_>| {
        candidate.pools.iter().map(|pool| (pool.offer.min_machines, pool.most())).collect::<Vec<_>>()
    };
    for candidate in elastic.iter().cloned().chain(safer.flatten()) {
        if candidates.iter().all(|known| counts(known) != counts(&candidate)) {
            candidates.push(candidate);
        }
    }
    candidates
}

fn renting_only<'a>(setting: &Setting<'a>, rented: &[Option<usize>]) -> Setting<'a> {
    let mut narrowed = setting.clone();
    for (index, pool) in narrowed.pools.iter_mut().enumerate() {
        if pool.offer.tier != Tier::Reserved && !rented.contains(&Some(index)) {
            pool.offer.max_machines = pool.offer.min_machines;
        }
    }
    narrowed
}

/// Adds reserved machines, of whichever kind saves the most for its price, for as long as one saves anything.
fn reserve(mut setting: Setting<'_>) -> Setting<'_> {
    let reserved = setting.cheapest_first(&[Tier::Reserved]);
    loop {
        let before = estimate(&setting);
        let saving = |pool: usize| {
            let offer = setting.pools[pool].offer.clone();
            setting.pools[pool].offer.min_machines += 1;
            let after = if offer.min_machines < offer.max_machines { estimate(&setting) } else { before };
            setting.pools[pool].offer.min_machines -= 1;
            (pool, (before - after) / offer.price())
        };
        let best = reserved.iter().copied().map(saving).max_by(|a, b| a.1.total_cmp(&b.1));
        let Some((pool, _)) = best.filter(|(_, saving)| *saving > 0.0) else { return setting };
        setting.pools[pool].offer.min_machines += 1;
    }
}

/// A bill, in which demand that would go unserved costs far more than any machine.
fn estimate(setting: &Setting<'_>) -> f64 {
    let run = bound::cheapest(setting, |load| SLACK * load.sqrt());
    run.billed_usd + (1.0 - run.slo_attainment) * 1e12
}

fn mix(setting: &Setting<'_>, run: &Run, profile_of: &impl Fn(&Pool<'_>) -> String) -> Mix {
    let monthly = |usd: f64| usd * SECONDS_PER_MONTH / setting.duration;
    let holding = |pool: &Pool<'_>| {
        let (bill, offer) = (run.pools[pool.name], &pool.offer);
        let enough = (setting.peak_rate() / pool.throughput * 1.5).ceil() as usize + 2;
        Holding {
            name: pool.name.into(),
            profile: profile_of(pool),
            tier: aloft_types::Named::name(offer.tier),
            hourly_usd: offer.price(),
            min_machines: offer.min_machines,
            max_machines: pool.most().min(enough.max(run.peak_machines)).max(offer.min_machines),
            idle_timeout_seconds: offer.idle_timeout,
            mean_machines: bill.machine_hours * 3_600.0 / setting.duration,
            monthly_usd: monthly(bill.billed_usd),
            utilization: if bill.billed_usd > 0.0 { bill.used_usd / bill.billed_usd } else { 0.0 },
        }
    };
    Mix {
        pools: setting.pools.iter().filter(|pool| pool.most() > 0).map(holding).collect(),
        monthly_usd: monthly(run.billed_usd),
        fallback: run
            .fallback
            .map(|bill| FallbackUse { share: run.fallback_share(), monthly_usd: monthly(bill.billed_usd) }),
        usd_per_million_tokens: run.traffic.as_ref().and_then(|traffic| traffic.usd_per_million_tokens),
        slo_attainment: run.slo_attainment,
        meets_slo: run.meets_slo,
        utilization: run.utilization,
    }
}

/// Each reserved pool against each rented one, request for request.
fn comparisons(setting: &Setting<'_>, best: &Mix) -> Vec<Comparison> {
    let rented = setting.cheapest_first(&[Tier::OnDemand, Tier::Spot]);
    let pairs = setting
        .cheapest_first(&[Tier::Reserved])
        .into_iter()
        .flat_map(|own| rented.iter().map(move |&rent| (own, rent)));
    let compare = |(own, rent): (usize, usize)| {
        let (own, rent) = (&setting.pools[own], &setting.pools[rent]);
        let simulated_utilization =
            best.pools.iter().find(|holding| holding.name == own.name).map(|holding| holding.utilization);
        Comparison {
            own: own.name.into(),
            rent: rent.name.into(),
            break_even_utilization: own.request_price() / rent.request_price(),
            simulated_utilization,
        }
    };
    pairs.map(compare).collect()
}
