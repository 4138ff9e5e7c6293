//! The ways of deciding how many machines to have.

use aloft_types::{Named, Tier};
use anyhow::{Result, ensure};

use super::results::Run;
use super::setting::Setting;
use super::threshold::Threshold;
use super::world::{Scaler, World};
use super::{bound, capacity, sampling};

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
    /// Whether it would give a true answer for this scenario.
    pub fn check(self, setting: &Setting<'_>) -> Result<()> {
        ensure!(
            self == Self::Aloft || !setting.has_named_models,
            "the `{}` policy cannot run a scenario with [models]: it counts machines by one model's request rate, and \
             knows nothing of memory or replicas\n  help: use `--policy aloft`; a reserved pool makes a fixed fleet",
            self.name()
        );
        Ok(())
    }

    pub fn run(self, setting: &Setting<'_>) -> Result<Run> {
        self.check(setting)?;
        Ok(match self {
            Self::Aloft => sampling::run(setting, under_aloft),
            Self::Static => sampling::run(setting, fixed_for_the_peak),
            Self::Threshold => sampling::run(setting, cheapest_threshold),
            Self::Clairvoyant => bound::cheapest(setting, |_| 0.0),
        })
    }
}

pub(crate) fn under_aloft(setting: &Setting<'_>) -> Run {
    World::new(setting, Scaler::Aloft).run(false).unwrap_or_default()
}

/// Beside the reserved machines, as many on-demand ones as the peak needs, for the whole time.
fn fixed_for_the_peak(setting: &Setting<'_>) -> Run {
    let mut fixed = setting.clone();
    for pool in fixed.pools.iter_mut().filter(|pool| pool.offer.tier != Tier::Reserved) {
        pool.offer.tier = Tier::Reserved;
        pool.offer.min_machines = 0;
    }
    let Some(&index) = setting.cheapest_first(&[Tier::OnDemand]).first() else { return under_aloft(&fixed) };
    let pool = &setting.pools[index];
    let peak = setting.peak_rate();
    let kept = fixed.kept_throughput();
    let mut needed =
        capacity::machines_for(setting, pool, peak).unwrap_or((2.0 * peak / pool.throughput).ceil() as usize);
    // The peak is a minute's, and bursts within it may need more.
    for attempt in 1..=STATIC_TRIES {
        let more = (needed as f64 - kept / pool.throughput - 1e-9).ceil().max(0.0) as usize;
        fixed.pools[index].offer.min_machines = more.min(pool.offer.max_machines);
        if attempt < STATIC_TRIES
            && let Some(run) = World::new(&fixed, Scaler::Aloft).run(true)
            && run.meets_slo
        {
            return run;
        }
        needed += needed.div_ceil(10);
    }
    under_aloft(&fixed)
}

/// At the highest target that meets the SLO, or at the lowest if none does.
fn cheapest_threshold(setting: &Setting<'_>) -> Run {
    let rented = setting.cheapest_first(&[Tier::Spot, Tier::OnDemand]);
    let most = rented.first().map_or(1.0, |&pool| setting.pools[pool].throughput);
    let at = |share: f64, gives_up| {
        let run = World::new(setting, Scaler::Threshold(Threshold::new(share * most))).run(gives_up);
        run.map(|run| Run { target: Some(share * most), ..run })
    };
    let mut passing = LOWEST_TARGET;
    let mut failing = 1.0;
    let mut best = None;
    for _ in 0..SEARCH_ROUNDS {
        let shares = [1.0, 2.0].map(|thirds| passing + (failing - passing) * thirds / 3.0);
        let runs = both(|share| at(share, true).filter(|run| run.meets_slo), shares);
        for (share, run) in shares.into_iter().zip(runs) {
            if run.is_some() && share < failing {
                passing = share;
                best = run;
            } else {
                failing = failing.min(share);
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
