//! A `[models.NAME]` that is a LoRA adapter on another model.

use std::path::Path;

use aloft_types::{EngineKind, Named, Source};

use crate::models::with_request_settings;
use crate::source::{at_revision, parse_source};
use crate::table::{Entry, Table};
use crate::values::{boolean, not_one_of, string};
use crate::{Model, Problem};

#[derive(Debug, Clone, PartialEq)]
pub struct Adapter {
    /// Its base's, but for its own name and for how requests are read.
    pub settings: Model,
    /// The name of one of the registry's `models`.
    pub base: String,
    pub source: Source,
    /// Whether it is refused if its config names another base.
    pub checks_base: bool,
}

pub fn adapter(entry: &Entry<'_>, table: &Table<'_>, models: &[Model], folder: &Path) -> Result<Adapter, Problem> {
    let base = table.get("base", |value| {
        let name = string(value)?;
        let Some(base) = models.iter().find(|model| model.name == name || model.aliases.contains(&name)) else {
            return Err(not_one_of(&name, &Vec::from_iter(models.iter().map(|model| &*model.name))));
        };
        match base.engine.as_ref().map(|engine| engine.settings.kind).filter(|&kind| kind != EngineKind::Vllm) {
            Some(kind) => Err(Problem::new(format!("runs on {}, to which aloft gives no adapters", kind.name()))
                .hint("use aloft's own engine for it, or engine = \"vllm\"")),
            None => Ok(base),
        }
    })?;
    let source = table.get("adapter", |value| match parse_source(&string(value)?, folder) {
        Ok(source) if source.default_precision() != aloft_types::Precision::Stored => Ok(source),
        Ok(_) => Err(Problem::new("is a GGUF file").hint(PEFT_HINT)),
        Err(problem) => Err(problem.hint(PEFT_HINT)),
    })?;
    let (Some(base), Some(source)) = (base, source) else {
        let problem = entry.problem(format!("the model `{}` needs both `base` and `adapter`", entry.key));
        return Err(problem.hint("`base` names a model in this file, and `adapter` a PEFT folder or a hub id"));
    };
    let mut inherited = Model { name: entry.key.into(), ..base.clone() };
    // The base's fallback is no fine-tune, so it is not inherited, and nor is the short wait that goes with it.
    if base.fallback.is_some() {
        inherited.queue_timeout = Model::new(String::new(), source.clone()).queue_timeout;
    }
    Ok(Adapter {
        settings: with_request_settings(inherited, table, folder)?,
        base: base.name.clone(),
        source: table.get("revision", |value| at_revision(source.clone(), string(value)?))?.unwrap_or(source),
        checks_base: table.get("check_base", boolean)?.unwrap_or(true),
    })
}

const PEFT_HINT: &str = "name a hub id, or the folder that holds adapter_config.json, like \"./my-lora\"";
