//! Limits how many different tags and users the sums keep. One that is past a limit is *folded*: its cost stays in the
//! sums, under JSON's `null` in place of its value.
//!
//! Each limit is for one workload and one UTC day. The counts are in memory, so they start again with the process.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, Hash};

use serde_json::json;
use serde_json::value::RawValue;

const MAX_TAG_KEYS: usize = 100;
/// Of one tag, of users, or of combinations.
const MAX_VALUES: usize = 10_000;
/// Of one tag, in combinations. It is lower so that a tag that is unique to each request does not use them all up.
const MAX_COMBINED_VALUES: usize = 1_000;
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
    pub fn counts(&mut self, day: i64, workload: &str) -> &mut Counts {
        self.0.entry(day).or_default().entry(workload.to_owned()).or_default()
    }

    pub fn forget_old_days(&mut self) {
        while self.0.len() > DAYS_COUNTED {
            self.0.pop_first();
        }
    }
}

impl Counts {
    pub fn fold<'a>(&mut self, tags: &'a str, user: Option<&str>) -> Kept<'a> {
        let mut kept = self.fold_tags(tags);
        if !tags.is_empty() && self.combinations.rank(&kept.tags).is_none() {
            kept.tags = FOLDED_TAGS.into();
        }
        if let Some(user) = user {
            let value = |rank: Option<usize>| rank.map_or(FOLDED_VALUE.to_owned(), |_| json!(user).to_string());
            kept.user = value(self.combinations_with_user.rank((user, &kept.tags)));
            if !kept.fields.is_empty() {
                kept.fields.push((USER.into(), value(self.users.rank(user)).into()));
            }
        }
        kept
    }

    fn fold_tags<'a>(&mut self, tags: &'a str) -> Kept<'a> {
        let mut fields = vec![(ALL_REQUESTS.to_owned(), Cow::Borrowed(""))];
        if tags.is_empty() {
            return Kept { tags: tags.into(), user: String::new(), fields };
        }
        let given: BTreeMap<String, &RawValue> = serde_json::from_str(tags).unwrap_or_default();
        let mut combined = BTreeMap::new();
        for (key, &value) in &given {
            if !self.tags.contains_key(key) && self.tags.len() < MAX_TAG_KEYS {
                self.tags.insert(key.clone(), Values::default());
            }
            let Some(values) = self.tags.get_mut(key) else {
                combined.insert(FOLDED_KEY, None);
                continue;
            };
            let rank = values.rank(value.get());
            fields.push((tag_field(key), rank.map_or(FOLDED_VALUE, |_| value.get()).into()));
            combined.insert(key, rank.is_some_and(|rank| rank < MAX_COMBINED_VALUES).then_some(value));
        }
        if combined.contains_key(FOLDED_KEY) {
            fields.clear();
        }
        let tags = match combined.values().all(Option::is_some) {
            true => tags.into(),
            false => serde_json::to_string(&combined).map_or(FOLDED_TAGS.into(), Cow::Owned),
        };
        Kept { tags, user: String::new(), fields }
    }
}

impl Values {
    /// How many others came before `value` first did. `None` if that is too many.
    fn rank(&mut self, value: impl Hash) -> Option<usize> {
        let (hash, count) = (self.0.hasher().hash_one(value) as u32, self.0.len());
        let rank = if count < MAX_VALUES { *self.0.entry(hash).or_insert(count as u16) } else { *self.0.get(&hash)? };
        Some(rank.into())
    }
}
