//! The small files beside a model's weights.

use std::collections::BTreeMap;
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::error::{Error, unreadable};

/// The contents of the files that shape a model's text, by name.
pub type TextFiles = BTreeMap<&'static str, String>;

pub const CONFIG: &str = "config.json";
pub const TOKENIZER: &str = "tokenizer.json";

/// Files beside the config and the tokenizer that shape a model's text, where it has them.
pub const OPTIONAL_TEXT_FILES: [&str; 6] = [
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    LAST_TEXT_FILE,
];

/// Every version of aloft asks the hub for this one after the others.
pub const LAST_TEXT_FILE: &str = "chat_template.jinja";

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    let text = std::fs::read_to_string(path).map_err(|error| unreadable(path, &error))?;
    let mut json = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}'));
    serde_path_to_error::deserialize(&mut json).map_err(|error| Error::file(path, error))
}
