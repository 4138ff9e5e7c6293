//! A fleet that would take too long to simulate whole is simulated as one of several equal parts.
//!
//! A part has its share of the requests, of each pool and of the spot market. It needs more headroom for its size than
//! the whole would, so its bill errs high.

use super::results::Run;
use super::setting::Setting;
use super::spot::Change;
use crate::latency::Summary;

/// A run's work is its requests times this plus its machines, since routing looks at each machine.
const WORK_PER_REQUEST: f64 = 80.0;
/// About 40 s of one core.
const MAX_WORK: f64 = 9e8;
/// At the peak. A smaller part would behave too differently from the whole.
const LEAST_MACHINES: f64 = 48.0;

/// Runs `simulate` on the whole of `setting`, or on a part whose figures are then multiplied.
pub fn run(setting: &Setting<'_>, simulate: impl Fn(&Setting<'_>) -> Run) -> Run {
    match parts(setting) {
        1 => simulate(setting),
        parts => multiplied(simulate(&part(setting, parts)), parts),
    }
}

/// Several models are never divided, since each needs whole replicas.
fn parts(setting: &Setting<'_>) -> usize {
    if setting.is_exact || setting.has_named_models {
        return 1;
    }
    let throughput = setting.pools.iter().map(|pool| pool.throughput).fold(0.0, f64::max);
    let available: usize = setting.pools.iter().map(|pool| pool.most()).sum();
    let machines = (setting.peak_rate() / throughput).min(available as f64);
    let requests = setting.expected_requests();
    let work = |parts: usize| requests / parts as f64 * (WORK_PER_REQUEST + machines / parts as f64);
    let most = ((machines / LEAST_MACHINES) as usize).max(1);
    (1..most).find(|&parts| work(parts) <= MAX_WORK).unwrap_or(most)
}

fn part<'a>(whole: &Setting<'a>, parts: usize) -> Setting<'a> {
    let mut part = whole.clone();
    part.traffic.rate /= parts as f64;
    part.traffic.start_rate /= parts as f64;
    part.traffic.replay = whole.traffic.replay.as_ref().map(|specs| specs.iter().step_by(parts).cloned().collect());
    for offer in part.pools.iter_mut().map(|pool| &mut pool.offer) {
        let scheduled = offer.schedule.minimums.iter_mut().map(|(_, minimum)| minimum);
        for count in scheduled.chain([&mut offer.min_machines, &mut offer.max_machines]) {
            *count = (*count + parts / 2) / parts;
        }
    }
    let own = whole.market.iter().filter(|change| change.place % parts == 0);
    part.market = own.map(|change| Change { place: change.place / parts, ..*change }).collect();
    part
}

fn multiplied(mut run: Run, parts: usize) -> Run {
    run.parts = Some(parts);
    let mut amounts = vec![&mut run.billed_usd];
    let mut machines = vec![&mut run.peak_machines, &mut run.launches, &mut run.preemptions];
    let mut counts = Vec::new();
    for bill in run.pools.values_mut() {
        amounts.extend([&mut bill.machine_hours, &mut bill.billed_usd, &mut bill.used_usd]);
    }
    for sample in &mut run.timeline {
        counts.extend([&mut sample.requests, &mut sample.misses]);
        machines.extend([&mut sample.reserved, &mut sample.spot, &mut sample.on_demand]);
    }
    if let Some(fallback) = &mut run.fallback {
        counts.push(&mut fallback.requests);
        amounts.push(&mut fallback.billed_usd);
    }
    if let Some(Summary {
        requests,
        failed,
        within_slo,
        offered_per_second,
        requests_per_second,
        goodput_per_second,
        input_tokens,
        cached_tokens,
        output_tokens,
        input_tokens_per_second,
        output_tokens_per_second,
        errors,
        ..
    }) = &mut run.traffic
    {
        counts.extend([requests, failed, within_slo, input_tokens, cached_tokens, output_tokens]);
        counts.extend(errors.values_mut());
        amounts.extend([offered_per_second, requests_per_second, goodput_per_second]);
        amounts.extend([input_tokens_per_second, output_tokens_per_second]);
    }
    amounts.into_iter().for_each(|amount| *amount *= parts as f64);
    machines.into_iter().for_each(|count| *count *= parts);
    counts.into_iter().for_each(|count| *count *= parts as u64);
    run
}
