//! The least that any policy could pay: it knows the demand, boots at once, runs every machine flat out, and buys
//! only the cheapest that are to be had at each moment.

use std::collections::HashSet;

use aloft_types::Tier;

use super::results::{Bill, Run};
use super::setting::Setting;

/// With `headroom`, it is an estimate of a real policy: machines that it keeps beyond a load of so many.
pub fn cheapest(setting: &Setting<'_>, headroom: impl Fn(f64) -> f64) -> Run {
    let (rates, period) = setting.traffic.rates(setting.duration);
    let rented = setting.cheapest_first(&[Tier::Spot, Tier::OnDemand]);
    let mut bills = vec![Bill::default(); setting.pools.len()];
    let mut market = setting.market.iter().peekable();
    let mut open = HashSet::new();
    let mut now = 0.0;
    let mut index = 0;
    let mut peak = 0;
    let mut unserved = 0.0;
    let unit = setting.pools.iter().map(|pool| pool.throughput).fold(0.0, f64::max);
    while now < setting.duration && index < rates.len() {
        while let Some(change) = market.next_if(|change| change.at <= now) {
            if change.opens {
                open.insert(change.place)
            } else {
                open.remove(&change.place)
            };
        }
        let period_end = (index + 1) as f64 * period;
        let until = period_end.min(market.peek().map_or(f64::INFINITY, |change| change.at)).min(setting.duration);
        let mut counts: Vec<usize> = setting.pools.iter().map(|pool| pool.offer.min_machines).collect();
        let mut spot = open.len();
        let mut short = rates[index] + headroom(rates[index] / unit) * unit - setting.kept_throughput();
        for &pool in &rented {
            let own = &setting.pools[pool];
            let is_spot = own.offer.tier == Tier::Spot;
            let room = own.offer.max_machines.min(if is_spot { spot } else { usize::MAX }).saturating_sub(counts[pool]);
            let more = ((short / own.throughput).ceil().max(0.0) as usize).min(room);
            counts[pool] += more;
            short -= more as f64 * own.throughput;
            spot = spot.saturating_sub(if is_spot { counts[pool] } else { 0 });
        }
        let capacity: f64 =
            counts.iter().zip(&setting.pools).map(|(&count, pool)| count as f64 * pool.throughput).sum();
        for ((bill, &count), pool) in bills.iter_mut().zip(&counts).zip(&setting.pools) {
            let seconds = count as f64 * (until - now);
            bill.add(seconds, seconds * (rates[index] / capacity).min(1.0), pool.offer.price());
        }
        unserved += short.max(0.0) * (until - now);
        peak = peak.max(counts.iter().sum());
        now = until;
        index += usize::from(until == period_end);
    }
    let slo_attainment = (1.0 - unserved / setting.expected_requests()).max(0.0);
    Run {
        slo_attainment,
        meets_slo: slo_attainment >= setting.objective.attainment,
        peak_machines: peak,
        ..Run::of(setting, bills)
    }
}
