//! Who is billed, and what they are allowed.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::Offset;
use serde::{Deserialize, Serialize};

use crate::{Named, NanoUsd};

#[derive(Debug, Clone, PartialEq)]
pub struct Workload {
    pub name: Arc<str>,
    pub owner: Option<String>,
    pub priority: Priority,
    pub budget: Option<Budget>,
    pub requests_per_minute: Option<u64>,
    pub tokens_per_minute: Option<u64>,
    /// In place of the model's own.
    pub queue_timeout: Option<Duration>,
    /// The models and splits that it may ask for, by their own names. `None` for all.
    pub models: Option<Vec<String>>,
}

impl Workload {
    /// Every request belongs to this one until there are keys.
    pub const DEFAULT: &str = "default";

    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            owner: None,
            priority: Priority::default(),
            budget: None,
            requests_per_minute: None,
            tokens_per_minute: None,
            queue_timeout: None,
            models: None,
        }
    }
}

/// Ordered as served: the most urgent is the least.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Priority {
    Critical,
    #[default]
    Interactive,
    Background,
}

impl Named for Priority {
    const ALL: &[Self] = &[Self::Critical, Self::Interactive, Self::Background];

    fn name(self) -> &'static str {
        match self {
            Self::Critical => "critical",
            Self::Interactive => "interactive",
            Self::Background => "background",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Budget {
    pub limit: NanoUsd,
    pub per: Period,
    pub action: BudgetAction,
    pub counts: CostKind,
}

impl Budget {
    pub fn blocking(limit: NanoUsd, per: Period) -> Self {
        Self { limit, per, action: BudgetAction::Block, counts: CostKind::Used }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CostKind {
    Used,
    /// With a share of the idle cost, as it is charged back.
    Allocated,
}

impl Named for CostKind {
    const ALL: &[Self] = &[Self::Used, Self::Allocated];

    fn name(self) -> &'static str {
        match self {
            Self::Used => "used",
            Self::Allocated => "allocated",
        }
    }
}

/// What happens once a budget is spent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BudgetAction {
    Block,
    Warn,
}

impl Named for BudgetAction {
    const ALL: &[Self] = &[Self::Block, Self::Warn];

    fn name(self) -> &'static str {
        match self {
            Self::Block => "block",
            Self::Warn => "warn",
        }
    }
}

/// A calendar day or month, in UTC wherever the gateway runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Period {
    Day,
    Month,
}

impl Named for Period {
    const ALL: &[Self] = &[Self::Day, Self::Month];

    fn name(self) -> &'static str {
        match self {
            Self::Day => "day",
            Self::Month => "month",
        }
    }
}

impl Period {
    pub fn around(self, time: Timestamp) -> Range<Timestamp> {
        let date = Offset::UTC.to_datetime(time).date();
        let (first, last) = match self {
            Self::Day => (date, date),
            Self::Month => (date.first_of_month(), date.last_of_month()),
        };
        let midnight = |date: Date| Offset::UTC.to_timestamp(date.into());
        midnight(first).unwrap_or(Timestamp::MIN)..last.tomorrow().and_then(midnight).unwrap_or(Timestamp::MAX)
    }
}

/// Labels that a client puts on a request, to find its cost by.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Tags(BTreeMap<String, String>);

impl Tags {
    const MAX_TAGS: usize = 32;
    const MAX_KEY_CHARACTERS: usize = 64;
    const MAX_VALUE_CHARACTERS: usize = 512;

    /// An error completes a sentence that starts with where the tag came from.
    pub fn insert(&mut self, key: &str, value: &str) -> Result<(), String> {
        if !(1..=Self::MAX_KEY_CHARACTERS).contains(&key.chars().count()) {
            return Err(format!("must have keys of 1 to {} characters", Self::MAX_KEY_CHARACTERS));
        }
        if value.chars().count() > Self::MAX_VALUE_CHARACTERS {
            return Err(format!("must have values of at most {} characters", Self::MAX_VALUE_CHARACTERS));
        }
        if self.0.len() == Self::MAX_TAGS && !self.0.contains_key(key) {
            return Err(format!("takes the request past its limit of {} tags", Self::MAX_TAGS));
        }
        self.0.insert(key.to_owned(), value.to_owned());
        Ok(())
    }

    /// A JSON object with sorted keys, so that equal tags are equal text. Empty where there are none.
    pub fn encode(&self) -> String {
        if self.0.is_empty() { String::new() } else { serde_json::json!(self.0).to_string() }
    }

    pub fn decode(text: &str) -> Self {
        Self(serde_json::from_str(text).unwrap_or_default())
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }
}
