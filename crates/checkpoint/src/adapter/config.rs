//! PEFT's `adapter_config.json`.

use fancy_regex::Regex;
use serde::Deserialize;
use serde_json::{Map, Value};

/// They are about training or provenance, or only say which tensors were saved.
#[rustfmt::skip]
const HARMLESS: [&str; 21] = [
    "auto_mapping", "corda_config", "ensure_weight_tying", "eva_config", "exclude_modules", "fan_in_fan_out",
    "inference_mode", "layers_pattern", "layers_to_transform", "loftq_config", "lora_dropout", "lora_ga_config",
    "megatron_core", "modules_to_save", "peft_version", "qalora_group_size", "revision", "runtime_config", "task_type",
    "transformers_version", "unsloth_training_method",
];
/// These leave the base's weights alone. Others, such as `pissa`, change them each time that the adapter loads.
const PLAIN_INITIALIZATIONS: [&str; 3] = ["gaussian", "eva", "orthogonal"];
const MAX_PATTERNS: usize = 4_096;

#[derive(Deserialize)]
pub struct Config {
    #[serde(default)]
    pub base_model_name_or_path: Option<String>,
    #[serde(default = "eight")]
    r: f64,
    #[serde(default = "eight")]
    lora_alpha: f64,
    #[serde(default)]
    use_rslora: Option<bool>,
    #[serde(default)]
    rank_pattern: Option<Map<String, Value>>,
    #[serde(default)]
    alpha_pattern: Option<Map<String, Value>>,
    #[serde(default)]
    target_modules: Value,
    #[serde(flatten)]
    others: Map<String, Value>,
}

/// The config, with its patterns compiled.
pub struct Rules<'a> {
    config: &'a Config,
    ranks: Vec<(Regex, f64)>,
    alphas: Vec<(Regex, f64)>,
    /// Where `target_modules` is one expression.
    targets: Option<Regex>,
}

fn eight() -> f64 {
    8.0
}

impl Config {
    /// PEFT keeps gaining variants, each behind a key that is off by default. So any other key that is on is refused.
    pub fn rules(&self) -> Result<Rules<'_>, String> {
        for (key, value) in self.others.iter().filter(|(key, _)| !HARMLESS.contains(&key.as_str())) {
            let is_plain = match (key.as_str(), value) {
                ("peft_type", _) => value.as_str().is_some_and(|kind| kind.eq_ignore_ascii_case("lora")),
                ("bias", Value::String(bias)) => bias == "none",
                ("init_lora_weights", Value::String(way)) => PLAIN_INITIALIZATIONS.contains(&way.as_str()),
                ("init_lora_weights", _) | (_, Value::Null | Value::Bool(false)) => true,
                (_, Value::Array(items)) => items.is_empty(),
                (_, Value::Object(fields)) => fields.is_empty(),
                _ => false,
            };
            if !is_plain {
                return Err(unsupported(&format!("its `{key:.64}` is {:.64}", value.to_string())));
            }
        }
        let targets = self.target_modules.as_str().filter(|&targets| targets != "all-linear");
        Ok(Rules {
            config: self,
            ranks: patterns("rank_pattern", self.rank_pattern.as_ref())?,
            alphas: patterns("alpha_pattern", self.alpha_pattern.as_ref())?,
            targets: targets.map(|targets| compile("target_modules", &format!("^(?:{targets})$"))).transpose()?,
        })
    }

    /// The first of its keys that gives some modules a rank or an alpha of their own.
    pub fn pattern_key(&self) -> Option<&'static str> {
        let keys = [("rank_pattern", &self.rank_pattern), ("alpha_pattern", &self.alpha_pattern)];
        keys.into_iter().find(|(_, patterns)| patterns.as_ref().is_some_and(|all| !all.is_empty())).map(|(key, _)| key)
    }
}

impl Rules<'_> {
    /// What multiplies a module's update. `rank` is that of its tensors.
    pub fn scale(&self, module: &str, rank: usize) -> Result<f32, String> {
        let is_targeted = match (&self.targets, self.config.target_modules.as_array()) {
            (Some(targets), _) => is_match(targets, module),
            (None, Some(names)) => names
                .iter()
                .filter_map(Value::as_str)
                .any(|name| module == name || module.ends_with(&format!(".{name}"))),
            (None, None) => true,
        };
        let find =
            |patterns: &[(Regex, f64)]| patterns.iter().find(|(own, _)| is_match(own, module)).map(|found| found.1);
        let stated = find(&self.ranks).unwrap_or(self.config.r);
        if !is_targeted {
            return Err(format!("it has tensors for `{module}`, which its `target_modules` leaves out"));
        } else if stated != rank as f64 {
            return Err(format!(
                "its `r` and `rank_pattern` give `{module}` a rank of {stated}, but its tensors have {rank}"
            ));
        }
        let alpha = find(&self.alphas).unwrap_or(self.config.lora_alpha);
        Ok((alpha / if self.config.use_rslora == Some(true) { stated.sqrt() } else { stated }) as f32)
    }
}

/// `problem` is a sentence about the adapter.
pub fn unsupported(problem: &str) -> String {
    format!(
        "{problem}, which aloft does not support\n  help: merge the adapter into its base, and serve that as a `source`"
    )
}

/// As in PEFT, each key is an expression for the end of a module's name, and the first that matches counts.
fn patterns(key: &str, patterns: Option<&Map<String, Value>>) -> Result<Vec<(Regex, f64)>, String> {
    if patterns.is_some_and(|all| all.len() > MAX_PATTERNS) {
        return Err(format!("its `{key}` has over {MAX_PATTERNS} entries"));
    }
    let one = |(pattern, value): (&String, &Value)| {
        let number = value.as_f64().ok_or_else(|| format!("its `{key}` has no number for `{pattern:.64}`"))?;
        Ok((compile(key, &format!(r"^(.*\.)?({pattern})$"))?, number))
    };
    patterns.into_iter().flatten().map(one).collect()
}

fn compile(key: &str, expression: &str) -> Result<Regex, String> {
    Regex::new(expression).map_err(|error| format!("its `{key}` has an expression that cannot be read: {error}"))
}

fn is_match(expression: &Regex, module: &str) -> bool {
    expression.is_match(module).unwrap_or(false)
}
