//! How sentence-transformers words an encoder's input: its prompts, its case, and for some a chat template.

use std::borrow::Cow;
use std::collections::BTreeMap;

use aloft_types::{ApiError, PromptChoice};
use serde_json::{Value, json};

use crate::files::{LoadError, Sources, TextFiles};
use crate::template::ChatTemplate;

const MODEL_CONFIG: &str = "config_sentence_transformers.json";
const TRANSFORMER_CONFIG: &str = "sentence_bert_config.json";
const DOCUMENT_PROMPTS: [&str; 3] = ["document", "passage", "corpus"];

pub struct EncoderStyle {
    prompts: BTreeMap<String, String>,
    default_prompt: String,
    lowercases: bool,
    pub template: Option<MessageTemplate>,
}

/// A chat template whose messages are an encoder's texts.
pub struct MessageTemplate {
    template: ChatTemplate,
    /// A message's content is a list of parts, and not a string.
    has_parts: bool,
    /// Variables that the model's files give it.
    variables: Value,
}

impl EncoderStyle {
    pub fn read(sources: &Sources<'_>, files: &TextFiles) -> Result<Self, LoadError> {
        let (model, transformer) = (sources.json(MODEL_CONFIG)?, sources.json(TRANSFORMER_CONFIG)?);
        let prompts = model["prompts"].as_object().into_iter().flatten();
        let prompts: BTreeMap<String, String> =
            prompts.filter_map(|(name, prompt)| Some((name.clone(), prompt.as_str()?.to_owned()))).collect();
        let default_prompt = match model["default_prompt_name"].as_str() {
            None => String::new(),
            Some(name) => prompts.get(name).cloned().ok_or_else(|| {
                sources.error(MODEL_CONFIG, format!("`default_prompt_name` is {name:?}, which `prompts` lacks"))
            })?,
        };
        let reads_messages = !transformer["modality_config"]["message"].is_null();
        let template = reads_messages.then(|| MessageTemplate::read(sources, files, &transformer)).transpose()?;
        Ok(Self { prompts, default_prompt, lowercases: transformer["do_lower_case"] == true, template })
    }

    /// Empty where there is none.
    pub fn prompt(&self, choice: Option<&PromptChoice>) -> Result<&str, ApiError> {
        let prompt = match choice {
            None => Some(&self.default_prompt),
            Some(PromptChoice::Query) => self.prompts.get("query"),
            Some(PromptChoice::Document) => {
                DOCUMENT_PROMPTS.into_iter().filter_map(|name| self.prompts.get(name)).find(|own| !own.is_empty())
            }
            Some(PromptChoice::Named(name)) => Some(self.prompts.get(name).ok_or_else(|| self.lacks(name))?),
        };
        Ok(prompt.map_or("", String::as_str))
    }

    pub fn cased<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if self.lowercases { text.to_lowercase().into() } else { text.into() }
    }

    fn lacks(&self, name: &str) -> ApiError {
        let names: Vec<&String> = self.prompts.keys().collect();
        ApiError::invalid("prompt_name", format!("this model has no prompt `{name:.64}`; it has {names:?}"))
    }
}

impl MessageTemplate {
    fn read(sources: &Sources<'_>, files: &TextFiles, settings: &Value) -> Result<Self, LoadError> {
        let Some((path, source)) = &files.template else {
            return Err(sources.error(TRANSFORMER_CONFIG, "it asks for a chat template, and the model has none"));
        };
        let template = ChatTemplate::parse(source, files.special_tokens.clone())
            .map_err(|problem| LoadError { path: path.clone(), problem })?;
        let variables = settings["processing_kwargs"]["chat_template"].as_object().cloned().unwrap_or_default();
        let has_parts = settings["modality_config"]["message"]["format"] == "structured";
        Ok(Self { template, has_parts, variables: variables.into() })
    }

    pub fn variables(&self, prompt: &str, query: Option<&str>, text: &str) -> Value {
        let system = Some(("system", prompt)).filter(|_| !prompt.is_empty());
        let last = (if query.is_some() { "document" } else { "user" }, text);
        let message = |(role, text): (&str, &str)| match self.has_parts {
            true => json!({ "role": role, "content": [{ "type": "text", "text": text }] }),
            false => json!({ "role": role, "content": text }),
        };
        let mut variables = self.variables.clone();
        let messages = system.into_iter().chain(query.map(|query| ("query", query))).chain([last]);
        variables["messages"] = messages.map(message).collect();
        variables
    }

    pub fn render(&self, variables: &Value) -> Result<String, ApiError> {
        self.template.render(variables)
    }
}
