//! Gathers cells into a report's rows, and folds the cheapest rows when too many have a tag's value.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::cells::{Cell, CellTags};
use super::figures::Figures;
use super::query::{Dimension, Query};
use crate::folding::{FOLDED_KEY, FOLDED_VALUE};
use crate::time::{MICROS_PER_DAY, timestamp};

/// What a row has in place of a tag that is not shown.
pub const FOLDED: &str = "(folded)";

/// A row counts once more towards the limit for each of these in its keys, since clients choose how long those are.
const BYTES_PER_ROW: usize = 1024;

type Keys = Vec<Option<String>>;

pub struct Rows<'a> {
    query: &'a Query,
    dimensions: Vec<Dimension>,
    /// Whether each row's cells come together, so that a row is whole when the next begins.
    pub come_in_order: bool,
    /// The rows that are never folded, since they show no tag's value.
    untagged: BTreeMap<Keys, Figures>,
    /// The others, until they are whole.
    unfinished: BTreeMap<Keys, Figures>,
    /// The dearest of those that are whole, cheapest first. The number keeps each apart.
    dearest: BTreeMap<(u64, u64, Reverse<usize>), (Keys, Figures)>,
    finished: usize,
    dearest_size: usize,
}

impl<'a> Rows<'a> {
    pub fn new(query: &'a Query) -> Self {
        let (untagged, unfinished, dearest) = Default::default();
        Self {
            query,
            dimensions: query.dimensions(),
            come_in_order: false,
            untagged,
            unfinished,
            dearest,
            finished: 0,
            dearest_size: 0,
        }
    }

    /// Returns whether the cell passes the query's filters.
    pub fn add(&mut self, cell: &Cell, figures: Figures) -> bool {
        let mut keys = keys(cell, &self.dimensions);
        if !self.query.admits(&self.dimensions, &keys) {
            return false;
        }
        keys.truncate(self.query.by.len());
        let shows_a_tag =
            |(by, key): (&Dimension, &Option<String>)| by.may_fold() && key.as_ref().is_some_and(|key| key != FOLDED);
        if !self.query.by.iter().zip(&keys).any(shows_a_tag) {
            *self.untagged.entry(keys).or_default() += figures;
            return true;
        }
        if self.come_in_order && !self.unfinished.contains_key(&keys) {
            self.keep_dearest();
        }
        *self.unfinished.entry(keys).or_default() += figures;
        true
    }

    pub fn finish(mut self) -> BTreeMap<Keys, Figures> {
        self.keep_dearest();
        for (keys, figures) in self.dearest.into_values() {
            *self.untagged.entry(keys).or_default() += figures;
        }
        self.untagged
    }

    /// Takes the unfinished rows to be whole.
    fn keep_dearest(&mut self) {
        while let Some((keys, figures)) = self.unfinished.pop_first() {
            self.dearest_size += size(&keys);
            self.finished += 1;
            // Where there is no price, tokens decide.
            self.dearest.insert((figures.allocated.0, figures.tokens(), Reverse(self.finished)), (keys, figures));
        }
        while self.dearest_size > self.query.max_tagged_rows
            && let Some((_, (mut keys, figures))) = self.dearest.pop_first()
        {
            self.dearest_size -= size(&keys);
            for (_, key) in self.query.by.iter().zip(&mut keys).filter(|(by, _)| by.may_fold()) {
                *key = Some(FOLDED.into());
            }
            *self.untagged.entry(keys).or_default() += figures;
        }
    }
}

fn size(keys: &Keys) -> usize {
    1 + keys.iter().flatten().map(String::len).sum::<usize>() / BYTES_PER_ROW
}

fn keys(cell: &Cell, by: &[Dimension]) -> Keys {
    let (all, mut chosen): (BTreeMap<String, Option<String>>, _) = match &cell.tags {
        CellTags::All(tags) => (serde_json::from_str(tags).unwrap_or_default(), None),
        CellTags::Chosen(values) => (BTreeMap::new(), Some(values.iter())),
    };
    let key = |dimension: &Dimension| match dimension {
        Dimension::Workload => cell.labels.workload.clone(),
        Dimension::Owner => cell.labels.owner.clone(),
        Dimension::Model => cell.labels.model.clone(),
        Dimension::Pool => cell.labels.pool.clone(),
        Dimension::Tier => cell.labels.tier.clone(),
        Dimension::Day => timestamp(cell.day * MICROS_PER_DAY).strftime("%F").to_string(),
        Dimension::Month => timestamp(cell.day * MICROS_PER_DAY).strftime("%Y-%m").to_string(),
        Dimension::Key => cell.key_id.clone(),
        Dimension::User if cell.user == FOLDED_VALUE => FOLDED.into(),
        Dimension::User => cell
            .user
            .strip_prefix('=')
            .map_or_else(|| serde_json::from_str(&cell.user).unwrap_or_default(), String::from),
        Dimension::Tags => all.iter().map(|(key, value)| pair(key, value.as_deref())).collect::<Vec<_>>().join(","),
        Dimension::Tag(key) => match chosen.as_mut().and_then(Iterator::next) {
            Some(value) if value == FOLDED_VALUE => FOLDED.into(),
            Some(value) => serde_json::from_str(value).unwrap_or_default(),
            None => match all.get(key).or(all.get(FOLDED_KEY)) {
                Some(value) => value.as_deref().unwrap_or(FOLDED).into(),
                None => String::new(),
            },
        },
    };
    by.iter().map(key).map(|key| Some(key).filter(|key| !key.is_empty())).collect()
}

fn pair(key: &str, value: Option<&str>) -> String {
    if key == FOLDED_KEY { FOLDED.into() } else { format!("{}={}", quoted(key), value.map_or(FOLDED.into(), quoted)) }
}

/// Keeps one tag that spells out two from being taken for them.
fn quoted(text: &str) -> String {
    if text.contains([',', '=', '"']) { format!("{text:?}") } else { text.to_owned() }
}
