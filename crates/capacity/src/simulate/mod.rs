//! Replaying traffic on a simulated fleet, under aloft's own policy and under others.

pub(crate) mod bound;
pub(crate) mod capacity;
mod cloud;
pub(crate) mod setting;
mod spot;
mod threshold;
mod worker;
mod world;

use std::collections::BTreeMap;

use aloft_types::{Named, Tier};
use serde::Serialize;

pub use setting::Setting;

use crate::latency::Summary;
use setting::Pool;
use threshold::Threshold;
use world::{Scaler, World};

/// The threshold's target is sought from this share of a machine's throughput up to all of it.
const LOWEST_TARGET: f64 = 0.1;
/// Each tries two targets, and leaves a third of the range.
const SEARCH_ROUNDS: usize = 3;
/// Each has a tenth more machines than the last.
const STATIC_TRIES: usize = 6;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Policy {
    Aloft,
    Static,
    Threshold,
    Clairvoyant,
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct Run {
    pub billed_usd: f64,
    pub slo_attainment: f64,
    pub meets_slo: bool,
    /// The share of the bill that the same requests would have taken on machines that were always full.
    pub utilization: f64,
    pub peak_machines: usize,
    pub launches: usize,
    pub preemptions: usize,
    /// The threshold's, in requests a second for each machine.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<f64>,
    pub pools: BTreeMap<String, Bill>,
    /// `None` for a bound, which is computed and not simulated.
    pub traffic: Option<Summary>,
    #[serde(skip)]
    pub timeline: Vec<Sample>,
}

#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct Bill {
    pub machine_hours: f64,
    pub billed_usd: f64,
    pub used_usd: f64,
}

/// The counts of requests run from the start.
#[derive(Debug, Clone, Copy)]
pub struct Sample {
    pub seconds: f64,
    pub requests: u64,
    pub misses: u64,
    pub reserved: usize,
    pub spot: usize,
    pub on_demand: usize,
}

impl Named for Policy {
    const ALL: &[Self] = &[Self::Aloft, Self::Static, Self::Threshold, Self::Clairvoyant];

    fn name(self) -> &'static str {
        match self {
            Self::Aloft => "aloft",
            Self::Static => "static",
            Self::Threshold => "threshold",
            Self::Clairvoyant => "clairvoyant",
        }
    }
}

impl Policy {
    pub fn run(self, setting: &Setting<'_>) -> Run {
        match self {
            Self::Aloft => World::new(setting, Scaler::Aloft).run(false).unwrap_or_default(),
            Self::Static => fixed_for_the_peak(setting).unwrap_or_default(),
            Self::Threshold => cheapest_threshold(setting),
            Self::Clairvoyant => bound::cheapest(setting, |_| 0.0),
        }
    }
}

impl Bill {
    fn add(&mut self, seconds: f64, used_seconds: f64, hourly_usd: f64) {
        self.machine_hours += seconds / 3_600.0;
        self.billed_usd += seconds / 3_600.0 * hourly_usd;
        self.used_usd += used_seconds.min(seconds) / 3_600.0 * hourly_usd;
    }
}

impl Run {
    fn of(setting: &Setting<'_>, bills: Vec<Bill>) -> Self {
        let (billed_usd, used_usd) =
            bills.iter().fold((0.0, 0.0), |sums, bill| (sums.0 + bill.billed_usd, sums.1 + bill.used_usd));
        let pools = setting.pools.iter().map(|pool| pool.name.to_owned()).zip(bills).collect();
        Self {
            billed_usd,
            utilization: if billed_usd > 0.0 { used_usd / billed_usd } else { 0.0 },
            pools,
            ..Self::default()
        }
    }
}

/// Beside the reserved machines, as many on-demand ones as the peak needs, for the whole time.
fn fixed_for_the_peak(setting: &Setting<'_>) -> Option<Run> {
    let (mut fixed, rented) = (setting.clone(), setting.cheapest_first(&[Tier::OnDemand]));
    for Pool { offer, .. } in fixed.pools.iter_mut().filter(|pool| pool.offer.tier != Tier::Reserved) {
        (offer.tier, offer.min_machines) = (Tier::Reserved, 0);
    }
    let Some(&index) = rented.first() else { return World::new(&fixed, Scaler::Aloft).run(false) };
    let (pool, peak, kept) = (&setting.pools[index], setting.peak_rate(), fixed.kept_throughput());
    let mut needed =
        capacity::machines_for(setting, pool, peak).unwrap_or((2.0 * peak / pool.throughput).ceil() as usize);
    // The peak is a minute's, and bursts within it may need more.
    (1..=STATIC_TRIES).find_map(|attempt| {
        let more = (needed as f64 - kept / pool.throughput - 1e-9).ceil().max(0.0) as usize;
        fixed.pools[index].offer.min_machines = more.min(pool.offer.max_machines);
        needed += needed.div_ceil(10);
        World::new(&fixed, Scaler::Aloft)
            .run(attempt < STATIC_TRIES)
            .filter(|run| run.meets_slo || attempt == STATIC_TRIES)
    })
}

/// At the highest target that meets the SLO, or at the lowest if none does.
fn cheapest_threshold(setting: &Setting<'_>) -> Run {
    let most = setting
        .cheapest_first(&[Tier::Spot, Tier::OnDemand])
        .first()
        .map_or(1.0, |&pool| setting.pools[pool].throughput);
    let at = |share: f64, gives_up| {
        let run = World::new(setting, Scaler::Threshold(Threshold::new(share * most))).run(gives_up);
        run.map(|run| Run { target: Some(share * most), ..run })
    };
    let (mut passing, mut failing, mut best) = (LOWEST_TARGET, 1.0, None);
    for _ in 0..SEARCH_ROUNDS {
        let shares = [1.0, 2.0].map(|thirds| passing + (failing - passing) * thirds / 3.0);
        for (share, run) in shares.into_iter().zip(both(|share| at(share, true).filter(|run| run.meets_slo), shares)) {
            match run {
                Some(run) if share < failing => (passing, best) = (share, Some(run)),
                _ => failing = failing.min(share),
            }
        }
    }
    best.or_else(|| at(LOWEST_TARGET, false)).unwrap_or_default()
}

/// On two threads.
pub(crate) fn both<T: Send, R: Send>(work: impl Fn(T) -> R + Sync, [one, other]: [T; 2]) -> [R; 2] {
    std::thread::scope(|scope| {
        let first = scope.spawn(|| work(one));
        let second = work(other);
        [first.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), second]
    })
}
