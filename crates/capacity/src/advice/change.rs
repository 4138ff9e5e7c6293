//! An edit of `models.toml`, and the deployment that comes of it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use aloft_registry::Registry;
use anyhow::Result;
use toml::{Table, Value};

#[derive(Clone)]
pub struct Deployment {
    pub registry: Registry,
    pub effects: Effects,
    document: Table,
    path: PathBuf,
}

#[derive(Clone, Default)]
pub struct Change {
    /// By section and name.
    tables: BTreeMap<(&'static str, String), TableEdit>,
    pub effects: Effects,
    /// The models that it has load on demand. Their cold starts are its known price.
    pub cold_starts: Vec<String>,
}

/// What a replay must know of a change, and cannot read in the file.
#[derive(Clone, Default)]
pub struct Effects {
    /// For each pool whose machines the operator starts.
    pub machines: BTreeMap<String, usize>,
    /// The size of a model's weights, as a share of what it was.
    pub weights: BTreeMap<String, f64>,
}

#[derive(Clone, Default)]
struct TableEdit {
    values: Table,
    is_whole: bool,
}

impl Deployment {
    pub fn read(text: &str, path: &Path) -> Result<Self> {
        let registry = Registry::parse(text, path)?;
        Ok(Self {
            registry,
            effects: Effects::default(),
            document: text.trim_start_matches('\u{feff}').parse()?,
            path: path.into(),
        })
    }

    /// `None` if the registry would refuse the edited file.
    pub fn with(&self, change: &Change) -> Option<Self> {
        let mut document = self.document.clone();
        for ((section, name), TableEdit { values, is_whole }) in &change.tables {
            let section = document.entry(*section).or_insert(Table::new().into()).as_table_mut()?;
            let table = section.entry(name).or_insert(Table::new().into()).as_table_mut()?;
            if *is_whole {
                table.clear();
            }
            table.extend(values.clone());
        }
        let registry = Registry::parse(&document.to_string(), &self.path).ok()?;
        Some(Self { registry, effects: self.effects.and(&change.effects), document, path: self.path.clone() })
    }

    /// As it is written.
    pub fn table(&self, section: &str, name: &str) -> Table {
        self.document.get(section).and_then(|tables| tables.get(name)?.as_table().cloned()).unwrap_or_default()
    }
}

impl Change {
    #[must_use]
    pub fn set(mut self, section: &'static str, name: &str, key: &str, value: impl Into<Value>) -> Self {
        self.tables.entry((section, name.into())).or_default().values.insert(key.into(), value.into());
        self
    }

    #[must_use]
    pub fn replace(mut self, section: &'static str, name: &str, values: Table) -> Self {
        self.tables.insert((section, name.into()), TableEdit { values, is_whole: true });
        self
    }

    pub fn to_toml(&self) -> String {
        let text = |((section, name), TableEdit { values, is_whole }): (&(&str, String), &TableEdit)| {
            let key = |key: &str| {
                let is_bare = key.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_".contains(letter));
                if is_bare { key.to_owned() } else { Value::from(key).to_string() }
            };
            let lines: String = values.iter().map(|(name, value)| format!("{} = {value}\n", key(name))).collect();
            format!("[{section}.{}]{}\n{lines}", key(name), if *is_whole { "  # the whole table" } else { "" })
        };
        Vec::from_iter(self.tables.iter().map(text)).join("\n")
    }
}

impl Effects {
    fn and(&self, later: &Self) -> Self {
        let mut all = self.clone();
        all.machines.extend(later.machines.clone());
        all.weights.extend(later.weights.clone());
        all
    }
}
