//! Changes to how a model or a workload is served.

use std::collections::BTreeMap;

use aloft_registry::{Model, Price, Registry, Split, Upstream};
use aloft_types::{Named, Precision, Priority};
use toml::{Table, Value};

use super::change::Change;
use super::replay::token_prices;
use super::search::{Adviser, Proposal, Trial, cheapest};
use crate::tables::dollars;

/// A model that keeps a machine busier than this would seldom be unloaded.
const QUIET_SHARE: f64 = 0.2;
/// A workload runs in bulk if this share of its requests comes in the busiest tenth of the hours.
const BULK_SHARE: f64 = 0.8;
const LEAST_BULK_REQUESTS: usize = 100;
/// With its scales.
const Q8_BITS: f64 = 8.5;

/// It leaves at least one, so that no request waits for a cold start.
pub fn fewer_replicas(adviser: &Adviser<'_>, current: &Trial, name: &str) -> Option<Proposal> {
    let least = hosted(&current.deployment.registry, name)?.replication.min;
    let mut counts =
        Vec::from_iter([least * 3 / 4, least / 2, least / 4, 1].into_iter().filter(|count| (1..least).contains(count)));
    counts.dedup();
    let attempt = |&count: &usize| {
        adviser.attempt_and_shrink(current, &Change::default().set("models", name, "min_replicas", count as i64))
    };
    let trials = counts.iter().map(attempt).chain([adviser.with_lower_schedule(current, "models", name)]);
    let (_, trial) = cheapest(trials.collect())?;
    let evidence = format!(
        "Its requests took the time of {:.1} machines on average.",
        adviser.busy_seconds(name) / adviser.replay.history.seconds
    );
    Some(Proposal::new("reserve_fewer", format!("Keep fewer replicas of `{name}` loaded."), evidence, trial))
}

/// All of a pool's quiet models together, since one that stays loaded keeps the machine.
pub fn scale_to_zero(adviser: &Adviser<'_>, current: &Trial, pool: &str) -> Option<Proposal> {
    let (pool, seconds) = (current.pool(pool)?, adviser.replay.history.seconds);
    let is_quiet = |model: &&Model| {
        model.replication.min > 0 && model.may_run_on(pool) && adviser.busy_seconds(&model.name) < seconds * QUIET_SHARE
    };
    let quiet =
        Vec::from_iter(current.deployment.registry.models.iter().filter(is_quiet).map(|model| model.name.clone()));
    if quiet.is_empty() || !pool.provider.rents() {
        return None;
    }
    let mut change =
        quiet.iter().fold(Change::default(), |change, model| change.set("models", model, "min_replicas", 0));
    let names = Vec::from_iter(quiet.iter().map(|model| format!("`{model}`"))).join(", ");
    let busy = quiet.iter().map(|model| adviser.busy_seconds(model)).sum::<f64>() / seconds * 100.0;
    change.cold_starts = quiet;
    let evidence = format!(
        "The requests of {names} took {busy:.1}% of one machine's time. A request that finds no replica will wait for a machine to boot."
    );
    let trial = adviser.attempt_and_shrink(current, &change)?;
    Some(Proposal::new("scale_to_zero", format!("Load {names} only on demand."), evidence, trial))
}

pub fn share_machine(adviser: &Adviser<'_>, current: &Trial, name: &str) -> Option<Proposal> {
    let (registry, history) = (&current.deployment.registry, adviser.replay.history);
    let own = hosted(registry, name)?.pools.as_ref()?;
    // The quieter model moves, and the busier keeps the machines that it was measured on.
    let is_host =
        |other: &&Model| other.name != name && adviser.busy_seconds(&other.name) >= adviser.busy_seconds(name);
    let elsewhere = |other: &'_ Model| {
        let pools = registry.pools.iter().filter(|pool| other.may_run_on(pool) && !own.contains(&pool.name));
        Some((other.name.clone(), Vec::from_iter(pools.map(|pool| pool.name.clone()))))
            .filter(|(_, pools)| !pools.is_empty())
    };
    let mut hosts = Vec::from_iter(registry.models.iter().filter(is_host).filter_map(elsewhere));
    hosts.sort_by(|a, b| a.1.cmp(&b.1));
    hosts.dedup_by(|a, b| a.1 == b.1);
    let attempt = |(_, pools): &(String, Vec<String>)| {
        adviser.attempt_and_shrink(current, &Change::default().set("models", name, "pools", pools.clone()))
    };
    let (index, trial) = cheapest(hosts.iter().map(attempt).collect())?;
    let busy = adviser.busy_seconds(name) / history.seconds * 100.0;
    let evidence = format!(
        "`{name}` has machines of its own, and took {busy:.1}% of one's time. Run `aloft check` after the edit, to see that both fit."
    );
    Some(Proposal::new(
        "share_machine",
        format!("Run `{name}` on the machines of `{}`.", hosts[index].0),
        evidence,
        trial,
    ))
}

pub fn move_to_batch(adviser: &Adviser<'_>, current: &Trial, name: &str) -> Option<Proposal> {
    let history = adviser.replay.history;
    current
        .deployment
        .registry
        .workloads
        .iter()
        .find(|own| &*own.name == name && own.priority == Priority::Interactive)?;
    let mut by_hour = BTreeMap::<u64, usize>::new();
    for request in history.requests.iter().filter(|request| &*request.workload == name) {
        *by_hour.entry((request.due / 3_600.0) as u64).or_default() += 1;
    }
    let mut counts = Vec::from_iter(by_hour.into_values());
    counts.sort_unstable_by(|a, b| b.cmp(a));
    let (requests, hours) = (counts.iter().sum::<usize>(), (history.seconds / 36_000.0).ceil() as usize);
    let share = counts.iter().take(hours).sum::<usize>() as f64 / requests.max(1) as f64;
    if share < BULK_SHARE || requests < LEAST_BULK_REQUESTS || requests == history.requests.len() {
        return None;
    }
    let trial = adviser.attempt_and_shrink(
        current,
        &Change::default().set("workloads", name, "priority", Priority::Background.name()),
    )?;
    let summary = format!("Send the requests of `{name}` through the Batch API, if they can wait.");
    let evidence = format!(
        "{:.0}% of its {requests} requests came in the busiest tenth of the hours, and the fleet has idle time enough for all of them.",
        share * 100.0
    );
    Some(Proposal { workload: Some(name.into()), ..Proposal::new("batch", summary, evidence, trial) })
}

pub fn bridge(adviser: &Adviser<'_>, current: &Trial, name: &str) -> Option<Proposal> {
    let registry = &current.deployment.registry;
    let model = hosted(registry, name).filter(|model| model.fallback.is_none())?;
    let upstream = &registry.upstreams.iter().find(|upstream| stands_in(registry, model, upstream))?.name;
    let trial = adviser.attempt(current, &Change::default().set("models", name, "fallback", &**upstream))?;
    let summary = format!("Send the overflow of `{name}` to `{upstream}` while machines boot.");
    let evidence = "The fleet keeps spare machines for bursts, and with a fallback it keeps fewer. The fallback's tokens are counted.".into();
    Some(Proposal {
        verify: Some(verify(name, "--against", upstream)),
        ..Proposal::new("bridge", summary, evidence, trial)
    })
}

pub fn lower_precision(adviser: &Adviser<'_>, current: &Trial, name: &str) -> Option<Proposal> {
    let model = hosted(&current.deployment.registry, name).filter(|model| model.engine.is_none())?;
    let bits = match model.precision {
        Precision::F32 => 32.0,
        Precision::Bf16 => 16.0,
        _ => return None,
    };
    let mut change = Change::default().set("models", name, "precision", Precision::Q8.name());
    change.effects.weights.insert(name.into(), Q8_BITS / bits);
    let summary = format!("Serve `{name}` at q8, in place of {}.", model.precision.name());
    let evidence = format!(
        "Each step would read {:.0}% of the bytes. The speed that this gives is an estimate, which `aloft verify` measures.",
        Q8_BITS / bits * 100.0
    );
    let proposal = Proposal::new("precision", summary, evidence, adviser.attempt_and_shrink(current, &change)?);
    Some(Proposal { verify: Some(verify(name, "--precision", Precision::Q8.name())), ..proposal })
}

pub fn pay_per_token(adviser: &Adviser<'_>, current: &Trial, name: &str) -> Option<Proposal> {
    let registry = &current.deployment.registry;
    let model = hosted(registry, name)?;
    let upstream = &registry.upstreams.iter().find(|upstream| stands_in(registry, model, upstream))?.name;
    let change = redirect(current, name, upstream);
    let evidence = format!(
        "Its requests in this period would have cost {} there. The upstream's latency is not simulated.",
        token_bill(adviser, registry, name, upstream)
    );
    let summary = format!("Pay `{upstream}` by the token, in place of hosting `{name}`.");
    let proposal = Proposal::new("pay_per_token", summary, evidence, adviser.attempt_and_shrink(current, &change)?);
    Some(Proposal { verify: Some(verify(name, "--against", upstream)), ..proposal })
}

pub fn self_host(adviser: &Adviser<'_>, current: &Trial, name: &str) -> Option<Proposal> {
    let model = twin(adviser, &current.deployment.registry, name)?;
    let change = redirect(current, name, &model.name);
    let bill = token_bill(adviser, &current.deployment.registry, name, name);
    let evidence = format!(
        "Its tokens cost {bill} in this period. They are replayed at the speed that `{}` has shown.",
        model.name
    );
    let summary = format!("Serve the requests of `{name}` with your own `{}`.", model.name);
    let proposal = Proposal::new("self_host", summary, evidence, adviser.attempt(current, &change)?);
    Some(Proposal { verify: Some(verify(name, "--against", &model.name)), ..proposal })
}

/// What the advice says nothing about, and why.
pub fn not_covered(adviser: &Adviser<'_>, registry: &Registry) -> Vec<String> {
    let note = |Upstream { name, price, .. }: &Upstream| {
        match (*price)? {
        Price::Hourly(_) => Some(format!("The servers of `{name}` are not replayed, since aloft does not run them. `aloft cost` has their utilization.")),
        Price::Tokens(_) => (twin(adviser, registry, name).is_none() && adviser.replay.history.requests.iter().any(|own| *own.model == **name)).then(|| {
            let bill = token_bill(adviser, registry, name, name);
            format!("`{name}` cost {bill} in tokens. To learn whether hosting it is cheaper, give a model of your own a small share of it in a `split`.")
        }),
    }
    };
    registry.upstreams.iter().filter_map(note).collect()
}

fn hosted<'a>(registry: &'a Registry, name: &str) -> Option<&'a Model> {
    registry.models.iter().find(|model| model.name == name)
}

/// A hosted model that could answer for an upstream, and whose speed is known.
fn twin<'a>(adviser: &Adviser<'_>, registry: &'a Registry, upstream: &str) -> Option<&'a Model> {
    let upstream = registry.upstreams.iter().find(|own| own.name == upstream)?;
    registry
        .models
        .iter()
        .find(|model| stands_in(registry, model, upstream) && adviser.replay.knows_speed_of(&model.name))
}

/// The upstream is paid by the token, and the registry gives some sign that it does the model's job.
fn stands_in(registry: &Registry, model: &Model, upstream: &Upstream) -> bool {
    let last_part = |name: &str| name.rsplit('/').next().unwrap_or_default().to_lowercase();
    let are_arms =
        splits_with(registry, &model.name).any(|split| split.shares.iter().any(|(arm, _)| *arm == upstream.name));
    let falls_back = model.fallback.as_ref() == Some(&upstream.name) || upstream.fallback.as_ref() == Some(&model.name);
    token_prices(registry, &upstream.name).is_some()
        && (are_arms || falls_back || last_part(&model.source.to_string()) == last_part(&upstream.model))
}

fn splits_with<'a>(registry: &'a Registry, name: &'a str) -> impl Iterator<Item = &'a Split> {
    registry.splits.iter().filter(move |split| split.shares.iter().any(|(arm, _)| arm == name))
}

/// `from` becomes a split with the one arm `to`, which also takes its share of any other split.
fn redirect(current: &Trial, from: &str, to: &str) -> Change {
    let mut table = current.deployment.table("models", from);
    table.retain(|key, _| key == "aliases");
    table.insert("split".into(), Table::from_iter([(to.to_owned(), Value::from(1))]).into());
    let mut change = Change::default().replace("models", from, table);
    let mut target = current.deployment.table("models", to);
    if target.remove("fallback").is_some_and(|fallback| fallback.as_str() == Some(from)) {
        change = change.replace("models", to, target);
    }
    splits_with(&current.deployment.registry, from).fold(change, |change, split| {
        let mut weights = BTreeMap::<&str, i64>::new();
        for (arm, weight) in &split.shares {
            *weights.entry(if arm == from { to } else { arm }).or_default() += *weight as i64;
        }
        change.set("models", &split.name, "split", weights)
    })
}

/// What the requests for `model` cost at the prices of `upstream`.
fn token_bill(adviser: &Adviser<'_>, registry: &Registry, model: &str, upstream: &str) -> String {
    let requests = adviser.replay.history.requests.iter().filter(|own| &*own.model == model);
    let bill = token_prices(registry, upstream).map(|prices| {
        requests.map(|own| prices.cost(own.input_tokens, own.cached_tokens, own.output_tokens).usd()).sum()
    });
    dollars(bill.unwrap_or(0.0))
}

/// Names are quoted for a shell where they need it.
fn verify(model: &str, flag: &str, value: &str) -> String {
    let [model, value] = [model, value].map(|word| shlex::try_quote(word).unwrap_or_default());
    format!("aloft verify {model} {flag} {value} --prompts YOUR_PROMPTS.jsonl")
}
