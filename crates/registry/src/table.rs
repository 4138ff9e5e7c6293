//! Walking TOML tables so that every problem knows its place.

use std::ops::Range;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::Problem;

/// How alike two words must be, from 0 to 1, for one to be offered for the other.
const LIKENESS: f64 = 0.8;

#[derive(Clone)]
pub struct Entry<'a> {
    pub key: &'a str,
    pub key_span: Range<usize>,
    pub value: &'a Spanned<DeValue<'a>>,
}

#[derive(Default)]
pub struct Table<'a> {
    /// In the file's order.
    pub entries: Vec<Entry<'a>>,
}

impl<'a> Entry<'a> {
    pub fn problem(&self, message: impl Into<String>) -> Problem {
        Problem::new(message).at(self.key_span.clone())
    }

    /// `header` is how the table would be opened, for the hint.
    pub fn table(&self, header: &str) -> Result<Table<'a>, Problem> {
        let table = self.value.get_ref().as_table().map(Table::new);
        table.ok_or_else(|| {
            self.problem(format!("`{}` must be a table", self.key)).hint(format!("write it as [{header}]"))
        })
    }
}

impl<'a> Table<'a> {
    pub fn new(table: &'a DeTable<'a>) -> Self {
        let entries = table.iter().map(|(key, value)| Entry { key: key.get_ref(), key_span: key.span(), value });
        let mut entries: Vec<_> = entries.collect();
        entries.sort_by_key(|entry| entry.key_span.start);
        Self { entries }
    }

    pub fn entry(&self, key: &str) -> Option<&Entry<'a>> {
        self.entries.iter().find(|entry| entry.key == key)
    }

    /// Empty where the file has none.
    pub fn table(&self, key: &str, header: &str) -> Result<Self, Problem> {
        self.entry(key).map_or(Ok(Self::default()), |entry| entry.table(header))
    }

    /// A problem from `read` completes a sentence that starts with the key.
    pub fn get<T>(
        &self,
        key: &str,
        read: impl FnOnce(&DeValue<'_>) -> Result<T, Problem>,
    ) -> Result<Option<T>, Problem> {
        let Some(Entry { value, .. }) = self.entry(key) else { return Ok(None) };
        read(value.get_ref()).map(Some).map_err(|mut problem| {
            problem.message = format!("`{key}` {}", problem.message);
            problem.at(value.span())
        })
    }
}

/// Offers the nearest of `choices`, or else all of them.
pub fn suggest(written: &str, choices: &[&str]) -> String {
    let written = written.to_lowercase();
    let ranked = choices.iter().map(|choice| (strsim::jaro_winkler(&written, choice), choice));
    match ranked.max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((likeness, choice)) if likeness >= LIKENESS => format!("did you mean `{choice}`?"),
        _ => format!("choose from: {}", choices.join(", ")),
    }
}
