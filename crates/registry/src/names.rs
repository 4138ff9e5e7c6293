//! `[models]`: every name that clients may ask for, and how the names refer to each other.

use std::collections::HashMap;
use std::path::Path;

use aloft_types::Pool;

use crate::adapters::adapter;
use crate::models::model;
use crate::sections::{ADAPTER, MAX_NAME_BYTES, MODEL, SPLIT, UPSTREAM_MODEL};
use crate::table::{Entry, Table};
use crate::upstreams::upstream;
use crate::values::{count, not_one_of, string, strings};
use crate::{Adapter, Model, Price, Problem, Upstream};

/// A name whose requests are dealt among models by weight.
#[derive(Debug, Clone, PartialEq)]
pub struct Split {
    pub name: String,
    pub aliases: Vec<String>,
    /// Models or upstreams. Not every weight is zero.
    pub shares: Vec<(String, usize)>,
}

#[derive(Default)]
pub struct Names {
    pub models: Vec<Model>,
    pub adapters: Vec<Adapter>,
    pub upstreams: Vec<Upstream>,
    pub splits: Vec<Split>,
}

pub fn names(tables: &Table<'_>, pools: &[Pool], base: &Path) -> Result<Names, Problem> {
    let has = |entry: &Entry<'_>, key: &str| entry.value.get_ref().get(key).is_some();
    let targets: Vec<&str> =
        tables.entries.iter().filter(|entry| !has(entry, "split")).map(|entry| entry.key).collect();
    let (mut names, mut owners) = (Names::default(), HashMap::new());
    let mut adapters = Vec::new();
    for entry in &tables.entries {
        let kind = [("upstream", UPSTREAM_MODEL), ("split", SPLIT), ("adapter", ADAPTER), ("base", ADAPTER)]
            .into_iter()
            .find(|(key, _)| has(entry, key));
        let table = kind.map_or(MODEL, |(_, section)| section).open(entry, "models")?;
        let aliases = table.get("aliases", strings)?.unwrap_or_default();
        for name in [entry.key.to_owned()].iter().chain(&aliases) {
            if name.trim().is_empty() || name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
                return Err(
                    entry.problem(format!("{name:?} must be from 1 to {MAX_NAME_BYTES} bytes of printable text"))
                );
            }
            if let Some(owner) = owners.insert(name.clone(), entry.key) {
                let problem = entry.problem(format!("the name `{name}` already belongs to the model `{owner}`"));
                return Err(problem.hint("give each name and alias once"));
            }
        }
        let fallback = table.get("fallback", |value| fallback(entry.key, string(value)?, tables, &targets))?;
        if let Some(split) = table.entry("split") {
            names.splits.push(Split { name: entry.key.into(), aliases, shares: shares(split, &targets)? });
        } else if has(entry, "upstream") {
            names.upstreams.push(Upstream { aliases, fallback, ..upstream(entry.key, &table)? });
        } else if has(entry, "adapter") || has(entry, "base") {
            adapters.push((entry, table, aliases, fallback));
        } else {
            names.models.push(Model { aliases, fallback, ..model(entry, &table, pools, base)? });
        }
    }
    // An adapter may come before its base.
    for (entry, table, aliases, fallback) in adapters {
        let own = adapter(entry, &table, &names.models, base)?;
        names.adapters.push(Adapter { settings: Model { aliases, fallback, ..own.settings }, ..own });
    }
    for model in names.models.iter_mut().chain(names.adapters.iter_mut().map(|adapter| &mut adapter.settings)) {
        let upstream = names.upstreams.iter().find(|upstream| model.fallback.as_ref() == Some(&upstream.name));
        if let Some(Price::Tokens(prices)) = upstream.and_then(|upstream| upstream.price) {
            model.fallback_prices = Some(prices);
        }
    }
    if targets.is_empty() {
        let hint = "add a line [models.chat], and under it: source = \"HuggingFaceTB/SmolLM2-360M-Instruct\"";
        return Err(Problem::new("names no model").hint(hint));
    }
    Ok(names)
}

fn fallback(owner: &str, name: String, tables: &Table<'_>, targets: &[&str]) -> Result<String, Problem> {
    let next = |name: &&str| Some(tables.entry(name)?.value.get_ref().get("fallback")?.get_ref().as_str()?.trim());
    if !targets.contains(&name.as_str()) {
        Err(not_one_of(&name, targets))
    } else if std::iter::successors(Some(name.as_str()), next).take(targets.len()).any(|later| later == owner) {
        Err(Problem::new(format!("leads back to `{owner}`")).hint("a chain of fallbacks must end"))
    } else {
        Ok(name)
    }
}

fn shares(split: &Entry<'_>, targets: &[&str]) -> Result<Vec<(String, usize)>, Problem> {
    let example = |problem: Problem| problem.hint("write it like: split = { stable = 90, canary = 10 }");
    let table = split.table("").map_err(example)?;
    let mut shares = Vec::new();
    for Entry { key, key_span, .. } in &table.entries {
        if !targets.contains(key) {
            let unknown = not_one_of(key, targets);
            return Err(Problem {
                message: format!("`{key}` is not a model with a `source` or an `upstream`"),
                ..unknown
            }
            .at(key_span.clone()));
        }
        shares.extend(table.get(key, count(0..=1_000_000))?.map(|weight| (key.to_string(), weight)));
    }
    if shares.iter().all(|(_, weight)| *weight == 0) {
        return Err(example(split.problem("this split gives no model any requests")));
    }
    Ok(shares)
}
