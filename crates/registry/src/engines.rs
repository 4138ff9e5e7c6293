//! A model's `engine` and `gpus`, and what `[pools.NAME.models.NAME]` changes of them.

use std::collections::BTreeMap;
use std::path::Path;

use aloft_types::{EngineKind, EngineSettings, Named};
use toml::de::DeValue;

use crate::Problem;
use crate::sections::{ENGINE, POOL_MODEL};
use crate::source::resolve_path;
use crate::table::Table;
use crate::values::{count, duration, not_one_of, string};

const MAX_GPUS: usize = 64;
const OWN_ENGINE: &str = "aloft";

/// A managed engine's settings.
#[derive(Debug, Clone, PartialEq)]
pub struct Engine {
    pub settings: EngineSettings,
    /// The whole of them again, for each pool that changes any.
    pub by_pool: BTreeMap<String, EngineSettings>,
}

impl Engine {
    pub fn new(kind: EngineKind) -> Self {
        Self { settings: EngineSettings::new(kind), by_pool: BTreeMap::new() }
    }

    pub fn in_pool(&self, pool: &str) -> &EngineSettings {
        self.by_pool.get(pool).unwrap_or(&self.settings)
    }

    /// Whether any of these flags is passed in any pool.
    pub fn has_flag(&self, flags: &[&str]) -> bool {
        self.by_pool.values().chain([&self.settings]).any(|settings| settings.has_flag(flags))
    }
}

/// `None` for aloft's own engine.
pub fn engine(model: &Table<'_>, base: &Path) -> Result<Option<Engine>, Problem> {
    let named = match model.entry("engine").map(|entry| (entry, entry.table(""))) {
        Some((entry, Ok(table))) => {
            ENGINE.check(&table)?;
            let no_kind = || entry.problem("this engine has no `kind`").hint("add kind = \"vllm\"");
            let named = table.get("kind", kind)?.ok_or_else(no_kind)?;
            if let Some(other) = table.entries.iter().find(|entry| named.is_none() && entry.key != "kind") {
                return Err(other.problem(format!("`{}` is not for aloft's own engine", other.key)));
            }
            named
        }
        _ => model.get("engine", kind)?.flatten(),
    };
    let Some(kind) = named else {
        model.get("gpus", |value| match count(1..=MAX_GPUS)(value)? {
            1 => Ok(()),
            _ => Err(Problem::new("must be 1 for aloft's own engine, which runs a copy of the model on each GPU")
                .hint("set engine = \"vllm\" to split a model over several")),
        })?;
        return Ok(None);
    };
    Ok(Some(Engine { settings: amend(EngineSettings::new(kind), model, base)?, by_pool: BTreeMap::new() }))
}

/// One `[pools.NAME.models.NAME]`, on top of the model's own settings.
pub fn in_pool(own: &EngineSettings, table: &Table<'_>, base: &Path) -> Result<EngineSettings, Problem> {
    POOL_MODEL.check(table)?;
    let example = |problem: Problem| problem.hint("write it like: engine = { args = [\"--enforce-eager\"] }");
    let engine = table.table("engine", "").map_err(example)?;
    ENGINE.check(&engine)?;
    engine.get("kind", |value| match kind(value)? {
        Some(kind) if kind == own.kind => Ok(()),
        _ => Err(Problem::new(format!("must be the model's own, which is {}", own.kind.name()))
            .hint("a request moves between a model's pools, so they all run one kind of engine")),
    })?;
    amend(own.clone(), table, base)
}

/// `owner` is the table that has `engine` and `gpus`. Its `args` and `env` add to those that there are.
fn amend(mut settings: EngineSettings, owner: &Table<'_>, base: &Path) -> Result<EngineSettings, Problem> {
    let table = owner.table("engine", "").unwrap_or_default();
    settings.gpus = owner.get("gpus", count(1..=MAX_GPUS))?.unwrap_or(settings.gpus);
    settings.command = table.get("command", |value| command(value, base))?.unwrap_or(settings.command);
    settings.args.extend(table.get("args", words)?.unwrap_or_default());
    settings.start_timeout = table.get("start_timeout", duration)?.unwrap_or(settings.start_timeout);
    settings.stall_timeout = table.get("stall_timeout", duration)?.or(settings.stall_timeout);

    let env = table.table("env", "").map_err(|problem| problem.hint("write it like: env = { NAME = \"value\" }"))?;
    for entry in &env.entries {
        if entry.key.is_empty() || entry.key.contains(['=', '\0']) {
            return Err(entry.problem("this is not the name of an environment variable"));
        }
        settings.env.extend(env.get(entry.key, word)?.map(|value| (entry.key.to_owned(), value)));
    }
    Ok(settings)
}

fn kind(value: &DeValue<'_>) -> Result<Option<EngineKind>, Problem> {
    let text = string(value)?;
    match EngineKind::from_name(&text) {
        None if !text.eq_ignore_ascii_case(OWN_ENGINE) => {
            Err(not_one_of(&text, &[&[OWN_ENGINE], &EngineKind::names()[..]].concat()))
        }
        kind => Ok(kind),
    }
}

/// A program that is named by a relative path is found from the file's folder.
fn command(value: &DeValue<'_>, base: &Path) -> Result<Vec<String>, Problem> {
    let mut words = words(value)?;
    let program = words.first_mut().filter(|program| !program.is_empty()).ok_or(Problem::new("names no program"))?;
    if program.contains('/') {
        let path = resolve_path(program, base);
        *program = std::path::absolute(&path).unwrap_or(path).to_string_lossy().into();
    }
    Ok(words)
}

/// No shell reads them, so each flag and each value is an item of its own.
fn words(value: &DeValue<'_>) -> Result<Vec<String>, Problem> {
    let as_list = |problem: Problem| problem.hint("give each word its own item, like [\"--seed\", \"1\"]");
    let Some(items) = value.as_array() else {
        let only = string(value).map_err(as_list)?;
        let is_one_word = !only.contains(char::is_whitespace);
        return if is_one_word { Ok(vec![only]) } else { Err(as_list(Problem::new("must be a list"))) };
    };
    let item = |value: &DeValue<'_>| match word(value)? {
        text if text.starts_with('-') && text.split('=').next().is_some_and(|flag| flag.contains(' ')) => {
            Err(as_list(Problem::new(format!("has a flag and its value together in {text:?}"))))
        }
        text => Ok(text),
    };
    items.iter().map(|each| item(each.get_ref()).map_err(|problem| problem.at(each.span()))).collect()
}

fn word(value: &DeValue<'_>) -> Result<String, Problem> {
    match value {
        DeValue::String(text) if !text.contains('\0') => Ok(text.to_string()),
        DeValue::Integer(number) => Ok(number.to_string()),
        DeValue::Float(number) => Ok(number.to_string()),
        _ => Err(Problem::new("must be text with no NUL character, or a number")),
    }
}
