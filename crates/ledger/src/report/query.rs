//! What a report is asked for.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use aloft_types::Period;
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Query {
    pub by: Vec<Dimension>,
    /// `None` is from the ledger's beginning.
    pub since: Option<Timestamp>,
    /// Not included.
    pub until: Timestamp,
    /// No end was asked for, so requests that end while the report starts may be counted too.
    pub ends_now: bool,
    /// How many rows may have a tag's value. The cheapest of any more are folded.
    pub max_tagged_rows: usize,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Dimension {
    Workload,
    Owner,
    Model,
    Pool,
    Tier,
    Day,
    /// All of a request's tags together, so that each request is still in one row.
    Tags,
    Tag(String),
}

const NAMED: [(&str, Dimension); 7] = [
    ("workload", Dimension::Workload),
    ("owner", Dimension::Owner),
    ("model", Dimension::Model),
    ("pool", Dimension::Pool),
    ("tier", Dimension::Tier),
    ("day", Dimension::Day),
    ("tag", Dimension::Tags),
];

impl Dimension {
    pub fn is_tag(&self) -> bool {
        matches!(self, Self::Tags | Self::Tag(_))
    }
}

impl Query {
    pub const MAX_TAGGED_ROWS: usize = 10_000;

    /// Reads the options as the command line and the admin API take them.
    pub fn parse(by: Option<&str>, since: Option<&str>, until: Option<&str>, now: Timestamp) -> Result<Self, String> {
        let mut dimensions = Vec::new();
        for dimension in by.unwrap_or("workload").split(',').map(str::parse) {
            let dimension = dimension?;
            if !dimensions.contains(&dimension) {
                dimensions.push(dimension);
            }
        }
        let since = since.map(|text| parse_time(text, now)).transpose()?;
        let ends_now = until.is_none();
        let until = until.map_or(Ok(now), |text| parse_time(text, now))?;
        match since {
            Some(since) if since >= until => {
                Err(format!("the period starts at {since:.0}, which is not before its end at {until:.0}"))
            }
            _ => Ok(Self { by: dimensions, since, until, ends_now, max_tagged_rows: Self::MAX_TAGGED_ROWS }),
        }
    }
}

/// A time with no offset is in UTC, whatever the machine's own zone.
fn parse_time(text: &str, now: Timestamp) -> Result<Timestamp, String> {
    let before = |period: Period| period.around(period.around(now).start - Duration::from_secs(1)).start;
    let time = match &*text.trim().to_lowercase() {
        "now" => Some(now),
        "today" => Some(Period::Day.around(now).start),
        "month" => Some(Period::Month.around(now).start),
        "yesterday" => Some(before(Period::Day)),
        "last-month" => Some(before(Period::Month)),
        // Months to some, and minutes to others.
        _ if text.trim().ends_with('M') => None,
        text => {
            let ago = || now.checked_sub(humantime::parse_duration(text).ok()?).ok();
            let in_utc =
                || Offset::UTC.to_timestamp(text.parse::<DateTime>().or(format!("{text}-01").parse()).ok()?).ok();
            text.parse().ok().or_else(in_utc).or_else(ago)
        }
    };
    time.ok_or_else(|| {
        format!("{text:?} is not a time; write one like 7d, 30min, today, month, last-month, 2026-12-01 or 2026-12-01T09:00+09:00")
    })
}

impl FromStr for Dimension {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let named = NAMED.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(text)).map(|(_, dimension)| dimension);
        let tag = text.strip_prefix("tag:").filter(|key| !key.is_empty()).map(|key| Self::Tag(key.to_owned()));
        named.or(tag).ok_or_else(|| {
            format!("cannot group by {text:?}; choose from {} and tag:KEY", NAMED.map(|(name, _)| name).join(", "))
        })
    }
}

impl fmt::Display for Dimension {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tag(key) => write!(f, "tag:{key}"),
            _ => NAMED.iter().filter(|(_, dimension)| dimension == self).try_for_each(|(name, _)| f.write_str(name)),
        }
    }
}
