//! Limits how many different tags and users the sums keep, and the room that they take. One that is past a limit is *folded*: its cost stays in the
//! sums, under JSON's `null` in place of its value.
//!
//! Each limit is for one workload and one UTC day. The counts are in memory, so they start again with the process.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::hash::BuildHasher;

use serde_json::json;
use serde_json::value::RawValue;

use crate::RequestRow;
use crate::time::MICROS_PER_DAY;

const MAX_TAG_KEYS: usize = 100;
/// Of one tag, of users, or of combinations.
const MAX_VALUES: usize = 10_000;
/// Of one tag, in combinations. It is lower so that a tag that is unique to each request does not use them all up.
const MAX_COMBINED_VALUES: usize = 1_000;
/// Of all the values and combinations that the sums keep. Each counts for a row's other columns too.
const MAX_SUMS_BYTES: usize = 64 << 20;
const ROW_BYTES: usize = 256;
/// These are kept even past that, so that a tag with few values is never folded.
const LEAST_VALUES: usize = 100;
/// A request's own row may always have this many bytes of tags. Longer ones draw on the day's allowance.
const USUAL_TAG_BYTES: usize = 1 << 10;
const MAX_LONG_TAG_BYTES: usize = 256 << 20;
/// The latest, and one before it for rows that come late.
const DAYS_COUNTED: usize = 2;

pub const FOLDED_VALUE: &str = "null";
/// In a combination, this key stands for tags whose keys were folded too. No client's key is empty.
pub const FOLDED_KEY: &str = "";
const FOLDED_TAGS: &str = r#"{"":null}"#;
/// The field under which `hourly_by_field` counts every request that it has.
pub const ALL_REQUESTS: &str = "";
const USER: &str = "user";

/// By day, and then by workload.
#[derive(Default)]
pub struct Folding(BTreeMap<i64, HashMap<String, Counts>>);

#[derive(Default)]
pub struct Counts {
    tags: HashMap<String, Values>,
    users: Values,
    combinations: Values,
    /// Apart from `combinations`, so that many users do not cause any tag to be folded.
    combinations_with_user: Values,
    sums_bytes: usize,
    long_tag_bytes: usize,
}

/// The order in which each value first came, by its hash. A collision only lets one more value in.
#[derive(Default)]
struct Values(HashMap<u32, u16>);

/// What the sums keep of a request's tags and user. Every value is JSON.
pub struct Kept<'a> {
    /// For `hourly_by_tags`.
    pub tags: Cow<'a, str>,
    pub user: String,
    /// For `hourly_by_field`, which cannot tell a folded key from an absent one. So a request with a folded key has
    /// no fields at all, and reports find it in `hourly_by_tags`.
    pub fields: Vec<(String, Cow<'a, str>)>,
}

/// A tag's name in `hourly_by_field`.
pub fn tag_field(key: &str) -> String {
    json!(key).to_string()
}

impl Folding {
    pub fn counts(&mut self, row: &RequestRow) -> &mut Counts {
        let day = row.ended_at.as_microsecond().div_euclid(MICROS_PER_DAY);
        self.0.entry(day).or_default().entry(row.labels.workload.clone()).or_default()
    }

    pub fn forget_old_days(&mut self) {
        while self.0.len() > DAYS_COUNTED {
            self.0.pop_first();
        }
    }
}

impl Counts {
    /// What a request's own row keeps: all its tags, or past the allowance only the shortest.
    pub fn fold_row<'a>(&mut self, tags: &'a str) -> Cow<'a, str> {
        self.long_tag_bytes += tags.len().saturating_sub(USUAL_TAG_BYTES);
        if tags.len() <= USUAL_TAG_BYTES || self.long_tag_bytes <= MAX_LONG_TAG_BYTES {
            return tags.into();
        }
        let size = |(key, value): &(String, &RawValue)| key.len() + value.get().len() + r#""":,"#.len();
        let mut given: Vec<_> = parse(tags).into_iter().collect();
        given.sort_by_key(size);
        let (mut kept, mut bytes) = (BTreeMap::from([(FOLDED_KEY, None)]), FOLDED_TAGS.len());
        for tag @ (key, value) in &given {
            bytes += size(tag);
            if bytes <= USUAL_TAG_BYTES {
                kept.insert(key, Some(*value));
            }
        }
        encode(&kept)
    }

    pub fn fold<'a>(&mut self, tags: &'a str, user: Option<&str>) -> Kept<'a> {
        let mut kept = self.fold_tags(tags);
        if !tags.is_empty() && self.combinations.rank(&[&kept.tags], &mut self.sums_bytes).is_none() {
            kept.tags = FOLDED_TAGS.into();
        }
        if let Some(user) = user {
            let value = |rank: Option<usize>| rank.map_or(FOLDED_VALUE.to_owned(), |_| json!(user).to_string());
            kept.user = value(self.combinations_with_user.rank(&[user, &kept.tags], &mut self.sums_bytes));
            if !kept.fields.is_empty() {
                kept.fields.push((USER.into(), value(self.users.rank(&[user], &mut self.sums_bytes)).into()));
            }
        }
        kept
    }

    fn fold_tags<'a>(&mut self, tags: &'a str) -> Kept<'a> {
        let mut fields = vec![(ALL_REQUESTS.to_owned(), Cow::Borrowed(""))];
        if tags.is_empty() {
            return Kept { tags: tags.into(), user: String::new(), fields };
        }
        let given = parse(tags);
        let mut combined = BTreeMap::new();
        for (key, &value) in &given {
            if !self.tags.contains_key(key) && self.tags.len() < MAX_TAG_KEYS {
                self.tags.insert(key.clone(), Values::default());
            }
            let Some(values) = self.tags.get_mut(key) else {
                combined.insert(FOLDED_KEY, None);
                continue;
            };
            let rank = values.rank(&[value.get()], &mut self.sums_bytes);
            fields.push((tag_field(key), rank.map_or(FOLDED_VALUE, |_| value.get()).into()));
            combined.insert(key, rank.is_some_and(|rank| rank < MAX_COMBINED_VALUES).then_some(value));
        }
        if combined.contains_key(FOLDED_KEY) {
            fields.clear();
        }
        let tags = if combined.values().all(Option::is_some) { tags.into() } else { encode(&combined) };
        Kept { tags, user: String::new(), fields }
    }
}

impl Values {
    /// How many others came before `value` first did. `None` if that is too many, or the sums have taken their `bytes`.
    fn rank(&mut self, value: &[&str], bytes: &mut usize) -> Option<usize> {
        let (hash, count) = (self.0.hasher().hash_one(value) as u32, self.0.len());
        if let Some(&rank) = self.0.get(&hash) {
            return Some(rank.into());
        } else if count == MAX_VALUES || (count >= LEAST_VALUES && *bytes >= MAX_SUMS_BYTES) {
            return None;
        }
        *bytes += ROW_BYTES + value.iter().map(|part| part.len()).sum::<usize>();
        self.0.insert(hash, count as u16);
        Some(count)
    }
}

fn parse(tags: &str) -> BTreeMap<String, &RawValue> {
    serde_json::from_str(tags).unwrap_or_default()
}

fn encode(tags: &BTreeMap<&str, Option<&RawValue>>) -> Cow<'static, str> {
    serde_json::to_string(tags).map_or(FOLDED_TAGS.into(), Cow::Owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tags(number: usize) -> String {
        json!({ "a": format!("{number:0600}"), "b": format!("{number:0700}"), "run": (number % 3).to_string() })
            .to_string()
    }

    #[test]
    fn past_their_bytes_the_sums_keep_known_values_and_each_tags_first_few() {
        let mut counts = Counts { sums_bytes: MAX_SUMS_BYTES, ..Counts::default() };
        let mut folded_keys = |number| {
            let tags = tags(number);
            let fields = counts.fold(&tags, None).fields.into_iter();
            fields.filter(|(_, value)| value == FOLDED_VALUE).map(|(field, _)| field).collect::<String>()
        };
        assert!((0..LEAST_VALUES).all(|number| folded_keys(number).is_empty()));
        assert_eq!([LEAST_VALUES, 7].map(folded_keys), [r#""a""b""#, ""]);
    }

    #[test]
    fn past_its_allowance_a_row_keeps_its_shortest_tags() {
        let (mut counts, tags) = (Counts { long_tag_bytes: MAX_LONG_TAG_BYTES - 400, ..Counts::default() }, tags(1));
        assert_eq!(counts.fold_row(&tags), tags);
        assert_eq!(counts.fold_row(&tags), json!({ "": null, "a": format!("{:0600}", 1), "run": "1" }).to_string());
        assert_eq!(counts.fold_row(r#"{"short":"1"}"#), r#"{"short":"1"}"#);
    }
}
