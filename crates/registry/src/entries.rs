//! A file's keys and values, for saying what an edit has changed without giving a secret away.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use toml::de::{DeTable, DeValue};

/// The keys whose text is shown. Any other's might hold a password.
const PLAIN_KEYS: [&str; 34] = [
    "source",
    "revision",
    "base",
    "adapter",
    "draft",
    "precision",
    "kv_precision",
    "aliases",
    "pools",
    "models",
    "fallback",
    "owner",
    "priority",
    "per",
    "action",
    "counts",
    "provider",
    "tier",
    "when_idle",
    "device",
    "memory",
    "kv_cache",
    "idle_timeout",
    "queue_timeout",
    "boot_timeout",
    "max_lifetime",
    "first_token",
    "per_token",
    "speculation",
    "time_zone",
    "review",
    "retention",
    "kind",
    "hourly_usd",
];
/// Under these, an operator chooses the keys, and even a number may be a secret.
const PRIVATE_TABLES: [&str; 4] = ["env", "headers", "query", "tags"];

/// By the path of each key.
#[derive(Debug, Clone, Default)]
pub struct Entries(BTreeMap<Vec<String>, Shown>);

#[derive(Debug, Clone, PartialEq)]
enum Shown {
    Plain(String),
    Hidden { hash: u64 },
}

/// What has changed in one table, such as `models.chat`.
pub struct TableChanges {
    pub table: Vec<String>,
    pub changes: Vec<String>,
}

/// Two files that mean the same are equal, however they are written.
impl PartialEq for Entries {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Entries {
    pub(crate) fn of(document: &DeTable<'_>) -> Self {
        let mut entries = Self::default();
        entries.add(&[], document);
        entries
    }

    pub fn has_table(&self, name: &str) -> bool {
        self.0.keys().any(|path| path[0] == name)
    }

    pub fn changes_from(&self, old: &Self) -> Vec<TableChanges> {
        let mut tables = BTreeMap::<_, Vec<String>>::new();
        for path in old.0.keys().chain(self.0.keys()).collect::<BTreeSet<_>>() {
            let is_named = ["models", "pools", "workloads"].contains(&&*path[0]);
            let (table, key) = path.split_at(path.len().min(1 + usize::from(is_named)));
            let key = key.join(".");
            let change = match (old.0.get(path), self.0.get(path)) {
                (before, after) if before == after => continue,
                (None, _) if key.is_empty() => "added".into(),
                (_, None) if key.is_empty() => "removed".into(),
                (Some(Shown::Plain(before)), Some(Shown::Plain(after))) => format!("{key} = {after} (was {before})"),
                (_, Some(Shown::Plain(after))) => format!("{key} = {after}"),
                (Some(Shown::Plain(before)), None) => format!("{key} unset (was {before})"),
                (_, None) => format!("{key} unset"),
                (_, Some(Shown::Hidden { .. })) => format!("{key} changed"),
            };
            tables.entry(table.to_vec()).or_default().push(change);
        }
        tables.into_iter().map(|(table, changes)| TableChanges { table, changes }).collect()
    }

    fn add(&mut self, parent: &[String], table: &DeTable<'_>) {
        for (key, value) in table {
            let path = [parent, &[key.get_ref().to_string()]].concat();
            if let Some(table) = value.get_ref().as_table() {
                self.add(&path, table);
                if path.len() == 2 && ["models", "pools", "workloads"].contains(&&*path[0]) {
                    self.0.insert(path, Shown::Hidden { hash: 0 });
                }
                continue;
            }
            let text = written(value.get_ref());
            let is_text = matches!(value.get_ref(), DeValue::String(_) | DeValue::Array(_));
            let is_private = parent.iter().skip(2).any(|table| PRIVATE_TABLES.contains(&&**table));
            let is_plain = !is_private && (!is_text || PLAIN_KEYS.contains(&&**key.get_ref()));
            let mut hasher = DefaultHasher::new();
            text.hash(&mut hasher);
            self.0.insert(path, if is_plain { Shown::Plain(text) } else { Shown::Hidden { hash: hasher.finish() } });
        }
    }
}

fn written(value: &DeValue<'_>) -> String {
    match value {
        DeValue::String(text) => format!("{text:?}"),
        DeValue::Integer(number) => number.to_string(),
        DeValue::Float(number) => number.to_string(),
        DeValue::Boolean(flag) => flag.to_string(),
        DeValue::Datetime(time) => time.to_string(),
        DeValue::Array(items) => {
            format!("[{}]", Vec::from_iter(items.iter().map(|item| written(item.get_ref()))).join(", "))
        }
        DeValue::Table(_) => "{…}".into(),
    }
}
