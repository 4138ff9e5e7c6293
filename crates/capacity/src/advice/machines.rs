//! Changes to one pool.

use std::time::Duration;

use aloft_types::{Named, Pool, Provider, Span, Tier, WhenIdle};
use toml::Value;

use super::change::Change;
use super::search::{Adviser, Proposal, Trial, cheapest};
use crate::tables::figure;

const IDLE_TIMEOUTS: [u64; 5] = [30, 60, 120, 300, 900];
/// What an EC2 spot machine is taken to cost, as a share of on-demand. The edit makes that its ceiling.
const EC2_SPOT_SHARE: f64 = 0.5;

pub fn keep_fewer(adviser: &Adviser<'_>, current: &Trial, name: &str) -> Option<Proposal> {
    let pool = current.pool(name).filter(|pool| pool.provider != Provider::Embedded)?;
    let kept = adviser.replay.kept_machines(&current.deployment, pool);
    let (count, trial) = adviser.best_size(current, &current.unchanged(), pool, 0..=kept)?;
    let (kind, summary) = match pool.provider {
        _ if pool.is_bought => (
            "rent",
            format!("Own {count} of the {kept} machines in `{name}`, and sell the rest or do not replace them."),
        ),
        Provider::Manual => {
            ("reserve_fewer", format!("Keep {count} of the {kept} machines in `{name}`, and drain the rest."))
        }
        _ => ("reserve_fewer", format!("Keep {} running in `{name}`, in place of {kept}.", machines(count))),
    };
    Some(Proposal::new(kind, summary, usage(adviser, pool), trial))
}

pub fn keep_more(adviser: &Adviser<'_>, current: &Trial, name: &str) -> Option<Proposal> {
    let pool = current.pool(name).filter(|pool| {
        pool.tier == Tier::Reserved && pool.provider != Provider::Embedded && !adviser.has_resized(current, pool)
    })?;
    let (price, kept) = (adviser.replay.hourly_usd(pool), adviser.replay.kept_machines(&current.deployment, pool));
    let is_dearer = |other: &&Pool| other.provider.rents() && adviser.replay.hourly_usd(other) > price;
    let dearer = current
        .deployment
        .registry
        .pools
        .iter()
        .filter(is_dearer)
        .map(|other| (other, current.outcome.mean_machines.get(&other.name).copied().unwrap_or(0.0)));
    let (rented, mean) = dearer.max_by(|a, b| a.1.total_cmp(&b.1)).filter(|&(_, mean)| mean > 0.0 && price > 0.0)?;
    let (count, trial) =
        adviser.best_size(current, &current.unchanged(), pool, kept..=kept + current.outcome.peak_machines)?;
    let (kind, verb) = if pool.is_bought { ("own", "Buy") } else { ("reserve_more", "Reserve") };
    let evidence = format!(
        "`{}` rents {mean:.1} machines on average at ${} an hour, and one in `{name}` costs ${}.",
        rented.name,
        figure(adviser.replay.hourly_usd(rented)),
        figure(price)
    );
    Some(Proposal::new(
        kind,
        format!("{verb} {} more in `{name}`, for {count} in all.", machines(count - kept)),
        evidence,
        trial,
    ))
}

pub fn end_idle_machines(adviser: &Adviser<'_>, current: &Trial, name: &str) -> Option<Proposal> {
    let pool = current.pool(name).filter(|pool| pool.provider.rents() && pool.when_idle == WhenIdle::Notify)?;
    let trial = adviser.attempt(current, &Change::default().set("pools", name, "when_idle", WhenIdle::End.name()))?;
    Some(Proposal::new(
        "idle_timeout",
        format!("End the idle machines of `{name}`, in place of only reporting them."),
        usage(adviser, pool),
        trial,
    ))
}

pub fn lower_schedule(adviser: &Adviser<'_>, current: &Trial, name: &str) -> Option<Proposal> {
    let trial = adviser.with_lower_schedule(current, "pools", name)?;
    Some(Proposal::new(
        "reserve_fewer",
        format!("Lower the scheduled minimums of `{name}`."),
        usage(adviser, current.pool(name)?),
        trial,
    ))
}

/// The models that load on demand there have timeouts of their own, which hold its machines too.
pub fn idle_timeout(adviser: &Adviser<'_>, current: &Trial, name: &str) -> Option<Proposal> {
    let pool = current.pool(name).filter(|pool| pool.provider.rents() && pool.max_machines > pool.min_machines)?;
    let on_demand = Vec::from_iter(
        current.deployment.registry.models.iter().filter(|model| model.replication.min == 0 && model.may_run_on(pool)),
    );
    let longest = on_demand.iter().map(|model| model.replication.idle_timeout).fold(pool.idle_timeout, Duration::max);
    let boot = adviser.replay.history.pool(name).boot.unwrap_or(0.0);
    let mut timeouts = Vec::from(IDLE_TIMEOUTS.map(Duration::from_secs));
    timeouts.retain(|timeout| timeout.as_secs_f64() >= boot * 2.0 && *timeout != longest);
    let change = |timeout: &Duration| {
        let text = Span(*timeout).to_string();
        let longer = on_demand.iter().filter(|model| model.replication.idle_timeout > *timeout);
        let is_the_pools = pool.idle_timeout > *timeout || pool.idle_timeout == longest;
        let of_pool =
            if is_the_pools { Change::default().set("pools", name, "idle_timeout", &*text) } else { Change::default() };
        longer.fold(of_pool, |change, model| change.set("models", &model.name, "idle_timeout", &*text))
    };
    let (index, trial) = cheapest(adviser.attempt_all(current, &Vec::from_iter(timeouts.iter().map(change))))?;
    let summary =
        format!("Let idle capacity in `{name}` go after {}, in place of {}.", Span(timeouts[index]), Span(longest));
    Some(Proposal::new("idle_timeout", summary, usage(adviser, pool), trial))
}

pub fn use_spot(adviser: &Adviser<'_>, current: &Trial, name: &str) -> Option<Proposal> {
    let pool = current.pool(name).filter(|pool| pool.provider.rents() && pool.tier == Tier::OnDemand)?;
    let mean = current.outcome.mean_machines.get(name).copied().filter(|&mean| mean > 0.0)?;
    let (registry, price) = (&current.deployment.registry, adviser.replay.hourly_usd(pool));
    let known = registry.pools.iter().find(|other| other.tier == Tier::Spot && other.provider.rents());
    let (spot, change, price_of_spot) = match known {
        Some(spot) => {
            let change = Change::default().set(
                "pools",
                &spot.name,
                "max_machines",
                spot.max_machines.max(pool.max_machines) as i64,
            );
            (
                spot.name.clone(),
                change,
                format!("one in `{}` costs ${}", spot.name, figure(adviser.replay.hourly_usd(spot))),
            )
        }
        None => {
            let share = adviser.spot_share.or(matches!(pool.provider, Provider::Ec2(_)).then_some(EC2_SPOT_SHARE))?;
            let (spot, ceiling) = (format!("{name}-spot"), (price * share * 1e4).round() / 1e4);
            (
                spot.clone(),
                spot_pool(current, name, &spot, ceiling),
                format!("a spot machine is assumed to cost ${}", figure(ceiling)),
            )
        }
    };
    let pinned = registry.models.iter().filter_map(|model| Some((&model.name, model.pools.as_ref()?)));
    let barred = pinned.filter(|(_, pools)| pools.contains(&pool.name) && !pools.contains(&spot));
    let change = barred.fold(change, |change, (model, pools)| {
        change.set("models", model, "pools", [&pools[..], std::slice::from_ref(&spot)].concat())
    });
    let evidence = format!(
        "`{name}` rents {mean:.1} machines on average at ${} an hour, and {price_of_spot}. The replay preempts spot machines at random.",
        figure(price)
    );
    let trial = adviser.attempt_and_shrink(current, &change)?;
    Some(Proposal::new(
        "use_spot",
        format!("Rent spot machines in `{spot}` before those of `{name}`."),
        evidence,
        trial,
    ))
}

/// A copy of the on-demand pool `name`.
fn spot_pool(current: &Trial, name: &str, spot: &str, hourly_usd: f64) -> Change {
    let mut table = current.deployment.table("pools", name);
    table.retain(|key, _| !["min_machines", "schedule", "time_zone"].contains(&key));
    if let Some(types) = table.get_mut("ec2").and_then(|ec2| ec2.get_mut("instance_types"))
        && let Value::Table(priced) = types
    {
        *types = Vec::from_iter(priced.keys().cloned()).into();
    }
    Change::default().replace("pools", spot, table).set("pools", spot, "tier", "spot").set(
        "pools",
        spot,
        "hourly_usd",
        hourly_usd,
    )
}

fn usage(adviser: &Adviser<'_>, pool: &Pool) -> String {
    let (history, past) = (adviser.replay.history, adviser.replay.history.pool(&pool.name));
    let (mean, busy) =
        (past.machine_seconds / history.seconds, past.used_seconds / past.machine_seconds.max(1.0) * 100.0);
    format!("`{}` had {mean:.1} machines on average, and they were in use for {busy:.0}% of their time.", pool.name)
}

fn machines(count: usize) -> String {
    format!("{count} machine{}", if count == 1 { "" } else { "s" })
}
