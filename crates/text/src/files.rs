//! The settings that shape a model's text, gathered from the several files that may hold them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use aloft_types::TokenId;
use serde_json::Value;

use crate::LoadError;

pub struct TextFiles {
    /// The chat template, and the file that it came from.
    pub template: Option<(PathBuf, String)>,
    /// By the names that templates use, such as `bos_token`.
    pub special_tokens: BTreeMap<String, String>,
    pub end_tokens: Vec<TokenId>,
}

impl TextFiles {
    pub fn read(folder: &Path) -> Result<Self, LoadError> {
        let config_path = folder.join("tokenizer_config.json");
        let config = read_optional_json(&config_path)?;

        let mut special_tokens = BTreeMap::new();
        for file in [&read_optional_json(&folder.join("special_tokens_map.json"))?, &config] {
            for (name, token) in file.as_object().into_iter().flatten().filter(|(name, _)| name.ends_with("_token")) {
                if let Some(text) = token.as_str().or(token["content"].as_str()) {
                    special_tokens.insert(name.clone(), text.to_owned());
                }
            }
        }

        let mut end_tokens = Vec::new();
        for name in ["config.json", "generation_config.json"] {
            let file = read_optional_json(&folder.join(name))?;
            let ids =
                file["eos_token_id"].as_array().map_or(std::slice::from_ref(&file["eos_token_id"]), Vec::as_slice);
            end_tokens.extend(ids.iter().filter_map(|id| TokenId::try_from(id.as_u64()?).ok()));
        }

        let own_file = folder.join("chat_template.jinja");
        let template = if own_file.exists() {
            Some((own_file.clone(), read(&own_file)?))
        } else {
            default_template(&config["chat_template"]).map(|source| (config_path, source.to_owned()))
        };
        Ok(Self { template, special_tokens, end_tokens })
    }
}

/// `chat_template` is one template, or a list of named ones.
fn default_template(templates: &Value) -> Option<&str> {
    let Some(named) = templates.as_array() else { return templates.as_str() };
    named.iter().find(|entry| entry["name"] == "default").or(named.first())?["template"].as_str()
}

pub fn read(path: &Path) -> Result<String, LoadError> {
    let text = std::fs::read_to_string(path).map_err(|error| LoadError::new(path, error))?;
    Ok(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text))
}

fn read_optional_json(path: &Path) -> Result<Value, LoadError> {
    if !path.exists() {
        return Ok(Value::Null);
    }
    serde_json::from_str(&read(path)?).map_err(|error| LoadError::new(path, error))
}
