//! The settings that shape a model's text, gathered from the several files that may hold them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use aloft_types::{SamplingDefaults, TokenId};
use serde_json::Value;

const CONFIG: &str = "tokenizer_config.json";
const GENERATION_CONFIG: &str = "generation_config.json";
/// Where older versions of transformers kept the template of a model that has a processor.
const PROCESSOR_CONFIG: &str = "chat_template.json";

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
    pub template: Option<(PathBuf, String)>,
    /// A second template, which some models have for conversations with tools.
    pub tool_template: Option<(PathBuf, String)>,
    /// By the names that templates use, such as `bos_token`.
    pub special_tokens: BTreeMap<String, String>,
    pub end_tokens: Vec<TokenId>,
}

impl TextFiles {
    pub fn read(sources: &Sources<'_>) -> Result<Self, LoadError> {
        let config = sources.json(CONFIG)?;

        let mut special_tokens = BTreeMap::new();
        for file in [&sources.json("special_tokens_map.json")?, &config] {
            for (name, token) in file.as_object().into_iter().flatten().filter(|(name, _)| name.ends_with("_token")) {
                if let Some(text) = token.as_str().or(token["content"].as_str()) {
                    special_tokens.insert(name.clone(), text.to_owned());
                }
            }
        }

        let mut end_tokens = Vec::new();
        for name in ["config.json", GENERATION_CONFIG] {
            let file = sources.json(name)?;
            let ids =
                file["eos_token_id"].as_array().map_or(std::slice::from_ref(&file["eos_token_id"]), Vec::as_slice);
            end_tokens.extend(ids.iter().filter_map(|id| TokenId::try_from(id.as_u64()?).ok()));
        }

        let configs = [(CONFIG, &config), (PROCESSOR_CONFIG, &sources.json(PROCESSOR_CONFIG)?)];
        let find = |file: &str, among: fn(&Value) -> Option<&str>| {
            let in_config =
                || configs.iter().find_map(|(name, config)| Some((*name, among(&config["chat_template"])?)));
            let (name, source) = sources.text(file).map(|source| (file, source)).or_else(in_config)?;
            Some((sources.path(name), source.to_owned()))
        };
        let template = find("chat_template.jinja", default_template);
        let tool_template = find("additional_chat_templates/tool_use.jinja", |all| named_template(all, "tool_use"));
        Ok(Self { template, tool_template, special_tokens, end_tokens })
    }
}

pub fn sampling_defaults(sources: &Sources<'_>) -> Result<SamplingDefaults, LoadError> {
    let (config, mut defaults) = (sources.json(GENERATION_CONFIG)?, SamplingDefaults::default());
    if config.is_null() {
        return Err(sources.error(GENERATION_CONFIG, "this file is missing, and `generation_config = true` needs it"));
    }
    let greedy = (config["do_sample"] == false).then_some(("temperature", Some(0.0)));
    let given = SamplingDefaults::KEYS.into_iter().filter(|key| !config[key].is_null());
    for (key, number) in given.map(|key| (key, config[key].as_f64())).chain(greedy) {
        let invalid = |problem| sources.error(GENERATION_CONFIG, format!("`{key}` {problem}, not {}", config[key]));
        defaults.set(key, number).map_err(invalid)?;
    }
    Ok(defaults)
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
        LoadError { path: self.path(name), problem: problem.to_string() }
    }

    fn path(&self, name: &str) -> PathBuf {
        if self.origin.extension().is_some_and(|end| end == "gguf") {
            self.origin.into()
        } else {
            self.origin.join(name)
        }
    }

    /// Null for a file that the model lacks.
    pub fn json(&self, name: &str) -> Result<Value, LoadError> {
        self.text(name).map_or(Ok(Value::Null), serde_json::from_str).map_err(|error| self.error(name, error))
    }
}
