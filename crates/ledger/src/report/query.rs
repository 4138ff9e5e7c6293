//! What a report is asked for.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;
use std::time::Duration;

use aloft_types::Period;
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Query {
    pub by: Vec<Dimension>,
    /// A request is counted if, for each of these dimensions, it has one of the values given for it.
    pub filters: Vec<(Dimension, String)>,
    /// No correction is applied.
    pub is_original: bool,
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
    Month,
    /// An API key's id.
    Key,
    /// The client's name for its own user.
    User,
    /// All of a request's tags together, so that each request is still in one row.
    Tags,
    Tag(String),
}

const NAMED: [(&str, Dimension); 10] = [
    ("workload", Dimension::Workload),
    ("owner", Dimension::Owner),
    ("model", Dimension::Model),
    ("pool", Dimension::Pool),
    ("tier", Dimension::Tier),
    ("day", Dimension::Day),
    ("month", Dimension::Month),
    ("key", Dimension::Key),
    ("user", Dimension::User),
    ("tag", Dimension::Tags),
];

impl Dimension {
    /// Clients choose its values, so there may be too many to keep or to list.
    pub fn may_fold(&self) -> bool {
        matches!(self, Self::Tags | Self::Tag(_) | Self::User)
    }

    /// Whether machines' idle time has it too.
    pub fn is_of_machines(&self) -> bool {
        matches!(self, Self::Pool | Self::Tier | Self::Day | Self::Month)
    }
}

impl Query {
    pub const MAX_TAGGED_ROWS: usize = 10_000;

    pub fn over(by: &[Dimension], period: Range<Timestamp>) -> Self {
        Self {
            by: by.into(),
            filters: Vec::new(),
            is_original: false,
            since: Some(period.start),
            until: period.end,
            ends_now: false,
            max_tagged_rows: Self::MAX_TAGGED_ROWS,
        }
    }

    /// Adds a filter such as `workload=search`.
    pub fn filter(&mut self, text: &str) -> Result<(), String> {
        let (dimension, value) =
            text.split_once('=').ok_or_else(|| format!("{text:?} is not a filter; write one like workload=search"))?;
        let dimension = dimension.parse().map_err(|problem: String| problem.replace("group by", "filter by"))?;
        self.filters.push((dimension, value.trim().into()));
        Ok(())
    }

    /// Makes the period one calendar month: `2026-11`, `last` or `this`. One that is under way ends now.
    pub fn in_month(self, text: Option<&str>, now: Timestamp) -> Result<Self, String> {
        let Some(text) = text else { return Ok(self) };
        if self.since.is_some() || !self.ends_now {
            return Err("give either a month, or `since` and `until`".into());
        }
        let start = match &*text.trim().to_lowercase() {
            "this" | "month" => parse_time("month", now).ok(),
            "last" | "last-month" => parse_time("last-month", now).ok(),
            month => format!("{month}-01T00:00Z").parse().ok().filter(|&start| start < now),
        };
        let start = start
            .ok_or_else(|| format!("{text:?} is not a month that has begun; write one like 2026-11, last or this"))?;
        let end = Period::Month.around(start).end;
        Ok(Self { since: Some(start), until: end.min(now), ends_now: end > now, ..self })
    }

    pub fn period(&self) -> Range<Timestamp> {
        self.since.unwrap_or(Timestamp::UNIX_EPOCH)..self.until
    }

    /// Those that it groups by, and then any others that it filters by.
    pub(super) fn dimensions(&self) -> Vec<Dimension> {
        let mut all = self.by.clone();
        for (dimension, _) in &self.filters {
            if !all.contains(dimension) {
                all.push(dimension.clone());
            }
        }
        all
    }

    /// `keys` are for [`Self::dimensions`]. An empty value stands for having none.
    pub(super) fn admits(&self, dimensions: &[Dimension], keys: &[Option<String>]) -> bool {
        dimensions.iter().zip(keys).all(|(dimension, key)| {
            let mut wanted = self.filters.iter().filter(|(own, _)| own == dimension).peekable();
            wanted.peek().is_none() || wanted.any(|(_, value)| value == key.as_deref().unwrap_or_default())
        })
    }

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
            _ => Ok(Self { since, ends_now, ..Self::over(&dimensions, until..until) }),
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
