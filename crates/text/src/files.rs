//! The settings that shape a model's text, gathered from the several files that may hold them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use aloft_types::TokenId;
use serde_json::Value;

/// A model's text file that cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct LoadError {
    pub path: PathBuf,
    pub problem: String,
}

/// A model's text files, by name, and the folder or GGUF file that they came from.
pub struct Sources<'a> {
    pub origin: &'a Path,
    pub files: &'a BTreeMap<&'static str, String>,
}

pub struct TextFiles {
    /// The chat template, and the file that it came from.
    pub template: Option<(&'static str, String)>,
    /// A second template, which some models have for conversations with tools.
    pub tool_template: Option<(&'static str, String)>,
    /// By the names that templates use, such as `bos_token`.
    pub special_tokens: BTreeMap<String, String>,
    pub end_tokens: Vec<TokenId>,
}

impl TextFiles {
    pub fn read(sources: &Sources<'_>) -> Result<Self, LoadError> {
        let config = sources.json("tokenizer_config.json")?;

        let mut special_tokens = BTreeMap::new();
        for file in [&sources.json("special_tokens_map.json")?, &config] {
            for (name, token) in file.as_object().into_iter().flatten().filter(|(name, _)| name.ends_with("_token")) {
                if let Some(text) = token.as_str().or(token["content"].as_str()) {
                    special_tokens.insert(name.clone(), text.to_owned());
                }
            }
        }

        let mut end_tokens = Vec::new();
        for name in ["config.json", "generation_config.json"] {
            let file = sources.json(name)?;
            let ids =
                file["eos_token_id"].as_array().map_or(std::slice::from_ref(&file["eos_token_id"]), Vec::as_slice);
            end_tokens.extend(ids.iter().filter_map(|id| TokenId::try_from(id.as_u64()?).ok()));
        }

        let own_file = sources.text("chat_template.jinja").map(|source| ("chat_template.jinja", source));
        let template =
            own_file.or(default_template(&config["chat_template"]).map(|source| ("tokenizer_config.json", source)));
        let template = template.map(|(name, source)| (name, source.to_owned()));
        let for_tools = named_template(&config["chat_template"], "tool_use");
        let tool_template = for_tools.map(|source| ("tokenizer_config.json", source.to_owned()));
        Ok(Self { template, tool_template, special_tokens, end_tokens })
    }
}

/// `chat_template` is one template, or a list of named ones.
fn default_template(templates: &Value) -> Option<&str> {
    templates.as_str().or(named_template(templates, "default")).or(templates[0]["template"].as_str())
}

fn named_template<'a>(templates: &'a Value, name: &str) -> Option<&'a str> {
    templates.as_array()?.iter().find(|entry| entry["name"] == name)?["template"].as_str()
}

impl Sources<'_> {
    pub fn text(&self, name: &str) -> Option<&str> {
        self.files.get(name).map(|text| text.trim_start_matches('\u{feff}'))
    }

    pub fn error(&self, name: &str, problem: impl ToString) -> LoadError {
        let path = if self.origin.extension().is_some_and(|end| end == "gguf") {
            self.origin.into()
        } else {
            self.origin.join(name)
        };
        LoadError { path, problem: problem.to_string() }
    }

    /// Null for a file that the model lacks.
    fn json(&self, name: &str) -> Result<Value, LoadError> {
        self.text(name).map_or(Ok(Value::Null), serde_json::from_str).map_err(|error| self.error(name, error))
    }
}
