//! What sentence-transformers saves beside a model: how to pool its rows, and the modules that follow.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;

use crate::architecture::{EMBEDDING, HEAD};
use crate::error::needs_engine;
use crate::files::read_json;
use crate::{Architecture, Body, Error, Linear, Pooling, Readout, Role, Stage};

pub const MODULES: &str = "modules.json";
const TRANSFORMER_CONFIG: &str = "sentence_bert_config.json";
const MODEL_CONFIG: &str = "config_sentence_transformers.json";
/// Those of its files that say how a text is worded.
pub const TEXT_FILES: [&str; 2] = [TRANSFORMER_CONFIG, MODEL_CONFIG];
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const MAX_MODULES: usize = 16;
const MAX_DENSE_WIDTH: usize = 1 << 20;
/// Settings of its first module that would change the answer.
const REFUSED_SETTINGS: [&str; 3] = ["query_length", "document_length", "query_expansion"];

/// A file's path, once it has been fetched. `None` if the model lacks it.
pub type Find<'a> = &'a dyn Fn(&str) -> Result<Option<PathBuf>, Error>;

/// The files that say these things, and the folders of the modules that have weights.
#[derive(Default)]
pub struct Saved {
    pub files: Vec<String>,
    pub weight_folders: Vec<String>,
}

#[derive(Deserialize)]
struct Module {
    #[serde(rename = "type")]
    class: String,
    path: Option<String>,
}

#[derive(Deserialize)]
struct Dense {
    in_features: usize,
    out_features: usize,
    bias: bool,
    activation_function: String,
    #[serde(default)]
    use_residual: bool,
}

struct Reader<'a> {
    find: Find<'a>,
    origin: &'a Path,
    saved: Saved,
}

/// `origin` is the model's list of modules.
pub fn apply(architecture: &mut Architecture, origin: &Path, find: Find<'_>) -> Result<Saved, Error> {
    let mut reader = Reader { find, origin, saved: Saved::default() };
    let (settings, model) = (reader.json(TRANSFORMER_CONFIG)?, reader.json(MODEL_CONFIG)?);
    if let Some(key) = REFUSED_SETTINGS.into_iter().find(|&key| !settings[key].is_null()) {
        return Err(reader.refusal(&format!("its {TRANSFORMER_CONFIG} has `{key}`")));
    }
    // It has positions for longer texts than it was trained on, and embeds those badly.
    let tokenizer = reader.json(TOKENIZER_CONFIG)?;
    if let Some(trained @ 2..) = settings["max_seq_length"].as_u64().or(tokenizer["model_max_length"].as_u64()) {
        architecture.max_context = architecture.max_context.min(trained as usize);
    }
    let mut readout = reader.readout(architecture, &model)?;
    if let Some(kept @ 1..) = model["truncate_dim"].as_u64() {
        readout.stages.push(Stage::Truncate(kept as usize));
    }
    if let Body::Encoder(encoder) = &mut architecture.body {
        encoder.readout = readout;
    }
    Ok(reader.saved)
}

impl Reader<'_> {
    fn readout(&mut self, architecture: &Architecture, model: &Value) -> Result<Readout, Error> {
        let Body::Encoder(encoder) = &architecture.body else { unreachable!("a model that has modules encodes") };
        let modules: Vec<Module> = read_json(self.origin)?;
        if modules.len() > MAX_MODULES {
            return Err(Error::file(self.origin, format!("it lists over {MAX_MODULES} modules")));
        }
        let mut readout = encoder.readout.clone();
        for (index, Module { class, path }) in modules.into_iter().enumerate() {
            let kind = class.rsplit('.').next().unwrap_or_default();
            let folder = path.unwrap_or_else(|| format!("{index}_{kind}"));
            if folder.starts_with('.') || folder.contains(['/', '\\']) {
                return Err(Error::file(self.origin, format!("the module {folder:?} is not a folder beside it")));
            }
            match kind {
                "Transformer" => {}
                "Pooling" => readout = Readout::embedding(self.pooling(&folder, model)?),
                "Dense" => {
                    let stages = self.dense(folder, readout.width(architecture.hidden))?;
                    readout.stages.extend(stages);
                }
                "Normalize" => {
                    if readout.pooling == Pooling::Mean && readout.stages.is_empty() {
                        readout.pooling = Pooling::Sum;
                    }
                    readout.stages.push(Stage::Normalize);
                }
                "LogitScore" => readout = Readout::score(Pooling::Last, vec![self.logit(&folder, architecture)?]),
                _ => return Err(self.refusal(&format!("it has a `{kind:.64}` module"))),
            }
        }
        readout.is_score |= model["model_type"] == "CrossEncoder";
        match readout.width(architecture.hidden) {
            2.. if readout.is_score => {
                Err(Error::file(self.origin, "it gives several scores, and a reranker gives one"))
            }
            _ => Ok(readout),
        }
    }

    fn pooling(&mut self, folder: &str, model: &Value) -> Result<Pooling, Error> {
        let (name, config) = self.config(folder)?;
        let has_prompts = model["prompts"].as_object().into_iter().flatten().any(|(_, prompt)| prompt != "");
        if config["include_prompt"] == false && has_prompts {
            return Err(self.refusal(&format!("its {name} has `include_prompt` false")));
        }
        // Older files have a flag for each mode, and newer ones name theirs.
        let flags = config.as_object().into_iter().flatten().filter(|(_, is_on)| **is_on == true);
        let mut modes: Vec<&str> = flags.filter_map(|(key, _)| key.strip_prefix("pooling_mode_")).collect();
        let named =
            config["pooling_mode"].as_array().map_or(std::slice::from_ref(&config["pooling_mode"]), Vec::as_slice);
        modes.extend(named.iter().filter_map(Value::as_str));
        match modes[..] {
            ["cls" | "cls_token"] => Ok(Pooling::First),
            ["lasttoken"] => Ok(Pooling::Last),
            ["mean" | "mean_tokens"] => Ok(Pooling::Mean),
            ["max" | "max_tokens"] => Ok(Pooling::Max),
            _ => Err(Error::file(
                self.origin,
                format!("{name} must choose one of cls, mean, max and lasttoken, and has {modes:?}"),
            )),
        }
    }

    fn dense(&mut self, folder: String, inputs: usize) -> Result<Vec<Stage>, Error> {
        let (name, config) = self.config(&folder)?;
        let dense = Dense::deserialize(config).map_err(|error| Error::file(self.origin, format!("{name}: {error}")))?;
        if dense.in_features != inputs || !(1..=MAX_DENSE_WIDTH).contains(&dense.out_features) {
            return Err(Error::file(self.origin, format!("{name} does not fit the {inputs} numbers that it is given")));
        }
        let activation = match dense.activation_function.rsplit('.').next() {
            _ if dense.use_residual => return Err(self.refusal(&format!("its {name} has `use_residual`"))),
            Some("Identity") => None,
            Some("Tanh") => Some(Stage::Tanh),
            _ => {
                return Err(self.refusal(&format!("its {name} has the activation `{:.64}`", dense.activation_function)));
            }
        };
        let linear = Linear::new([(format!("{folder}.linear"), dense.out_features)], inputs, dense.bias);
        self.saved.weight_folders.push(folder);
        Ok([Stage::Linear(linear.in_role(Role::Exact))].into_iter().chain(activation).collect())
    }

    fn logit(&mut self, folder: &str, architecture: &Architecture) -> Result<Stage, Error> {
        let (name, config) = self.config(folder)?;
        let id = |key: &str| config[key].as_u64().map(|id| id as usize);
        let (token, less) = (id("true_token_id"), id("false_token_id"));
        let Some(token) = token.filter(|_| token.max(less) < Some(architecture.vocabulary)) else {
            return Err(Error::file(self.origin, format!("{name} must name tokens of the model's vocabulary")));
        };
        let head = if architecture.storage.is_tied { EMBEDDING } else { HEAD };
        Ok(Stage::Logit {
            head: (format!("{head}.weight"), vec![architecture.vocabulary, architecture.hidden]),
            token,
            less,
        })
    }

    /// A module's own, with its file's name.
    fn config(&mut self, folder: &str) -> Result<(String, Value), Error> {
        let name = format!("{folder}/config.json");
        match self.json(&name)? {
            Value::Null => Err(Error::file(&self.origin.with_file_name(name), "this file is missing")),
            config => Ok((name, config)),
        }
    }

    /// Null for a file that the model lacks.
    fn json(&mut self, name: &str) -> Result<Value, Error> {
        let Some(path) = (self.find)(name)? else { return Ok(Value::Null) };
        self.saved.files.push(name.into());
        read_json(&path)
    }

    fn refusal(&self, problem: &str) -> Error {
        Error::file(self.origin, needs_engine(problem))
    }
}
