//! One entry of a LiteLLM `model_list`, as an upstream.

use toml::{Table, Value};

use super::settings::Settings;
use crate::variable;

/// LiteLLM's prefix for each provider that speaks OpenAI's API, its base URL, and the variable that has its key.
const PROVIDERS: [(&str, &str, &str); 23] = [
    ("openai", "https://api.openai.com/v1", "OPENAI_API_KEY"),
    ("text-completion-openai", "https://api.openai.com/v1", "OPENAI_API_KEY"),
    ("anthropic", "https://api.anthropic.com/v1", "ANTHROPIC_API_KEY"),
    ("gemini", "https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY"),
    ("mistral", "https://api.mistral.ai/v1", "MISTRAL_API_KEY"),
    ("groq", "https://api.groq.com/openai/v1", "GROQ_API_KEY"),
    ("together_ai", "https://api.together.xyz/v1", "TOGETHERAI_API_KEY"),
    ("fireworks_ai", "https://api.fireworks.ai/inference/v1", "FIREWORKS_AI_API_KEY"),
    ("deepinfra", "https://api.deepinfra.com/v1/openai", "DEEPINFRA_API_KEY"),
    ("deepseek", "https://api.deepseek.com/v1", "DEEPSEEK_API_KEY"),
    ("openrouter", "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
    ("xai", "https://api.x.ai/v1", "XAI_API_KEY"),
    ("cerebras", "https://api.cerebras.ai/v1", "CEREBRAS_API_KEY"),
    ("nvidia_nim", "https://integrate.api.nvidia.com/v1", "NVIDIA_NIM_API_KEY"),
    ("ollama", "http://localhost:11434/v1", ""),
    ("ollama_chat", "http://localhost:11434/v1", ""),
    ("azure", "", "AZURE_API_KEY"),
    ("hosted_vllm", "", ""),
    ("lm_studio", "", ""),
    ("llamafile", "", ""),
    ("litellm_proxy", "", "LITELLM_PROXY_API_KEY"),
    ("openai_like", "", ""),
    ("custom_openai", "", ""),
];
/// What LiteLLM takes for no key at all.
const NO_KEYS: [&str; 5] = ["", "none", "empty", "dummy", "not-needed"];

/// All but its URL is in `table`, so that two servers of one model compare equal.
pub struct Deployment {
    pub url: String,
    pub table: Table,
    pub weight: Option<f64>,
}

/// What the rest of the config says of every entry.
pub struct Defaults {
    pub upstream: Table,
    pub api_base: Option<String>,
    pub credentials: Vec<serde_json::Value>,
    pub variables: serde_json::Map<String, serde_json::Value>,
}

impl Defaults {
    fn variable(&self, name: &str) -> Option<String> {
        self.variables.get(name).and_then(|value| value.as_str().map(String::from)).or_else(|| variable(name))
    }

    /// A registry names variables only for secrets, so any other is read now.
    fn resolved(&self, text: String) -> Result<String, String> {
        match text.strip_prefix("os.environ/") {
            Some(name) => {
                self.variable(name).ok_or_else(|| format!("it needs the variable {name}; set that, and import again"))
            }
            None => Ok(text),
        }
    }

    /// Wherever LiteLLM would find one. To miss it would send a private server's prompts to its provider.
    fn base_url(&self, provider: &str) -> Option<String> {
        let prefix = provider.trim_end_matches("_chat").trim_start_matches("text-completion-").to_uppercase();
        self.api_base
            .clone()
            .or_else(|| ["BASE_URL", "API_BASE"].iter().find_map(|name| self.variable(&format!("{prefix}_{name}"))))
    }
}

/// An error says why the entry is left out.
pub fn read(
    name: &str,
    params: &mut Settings,
    info: &mut Settings,
    defaults: &Defaults,
    notes: &mut Vec<String>,
) -> Result<Deployment, String> {
    if let Some(wanted) = params.text("litellm_credential_name") {
        let credential = defaults.credentials.iter().find(|own| own["credential_name"] == wanted);
        let values = credential.and_then(|own| own["credential_values"].as_object());
        params.fill_from(values.ok_or_else(|| format!("its credential `{wanted}` is not in the file"))?);
    }
    let written = params.text("model").ok_or("it has no `litellm_params.model`")?;
    if name.contains('*') || written.contains('*') {
        return Err("aloft has no wildcards, so list each model".into());
    }
    let (provider, model) = match (params.text("custom_llm_provider"), written.split_once('/')) {
        (Some(provider), _) => (provider.clone(), written.strip_prefix(&format!("{provider}/")).unwrap_or(&written)),
        (None, Some((provider, model))) => (provider.into(), model),
        (None, None) => (if written.starts_with("claude") { "anthropic" } else { "openai" }.into(), &*written),
    };
    let (_, usual_url, usual_key) = PROVIDERS
        .iter()
        .find(|(prefix, ..)| *prefix == provider)
        .ok_or_else(|| format!("aloft calls only OpenAI-compatible servers, and knows none for `{provider}`"))?;
    let own_base = params.text("api_base").or_else(|| params.text("base_url"));
    let has_usual_key = own_base.is_none() || provider == "azure";
    let key =
        key_variable(name, params.text("api_key"), notes).or_else(|| has_usual_key.then(|| usual_key.to_string()));
    let base = own_base.or_else(|| defaults.base_url(&provider)).map(|base| defaults.resolved(base)).transpose()?;
    let mut url = base.as_deref().unwrap_or(usual_url).trim_end_matches('/').to_owned();
    if url.is_empty() {
        return Err("it has no `api_base`".into());
    }

    let mut upstream = defaults.upstream.clone();
    upstream.insert("model".into(), model.into());
    let mut secret_headers = Table::new();
    match (&*provider, key.filter(|key| !key.is_empty())) {
        ("azure", key) => {
            secret_headers.extend(key.map(|key| ("api-key".to_owned(), key.into())));
            let version = params.text("api_version").or_else(|| defaults.variable("AZURE_API_VERSION"));
            let version = version.map(|version| defaults.resolved(version)).transpose()?;
            let (azure_url, version) = azure(&url, model, version);
            url = azure_url;
            upstream.extend(version.map(|version| {
                ("query".to_owned(), Table::from_iter([("api-version".to_owned(), version.into())]).into())
            }));
        }
        (_, key) => upstream.extend(key.map(|key| ("api_key_env".to_owned(), key.into()))),
    }
    if ["ollama", "ollama_chat", "anthropic"].contains(&&*provider) && !url.ends_with("/v1") {
        url += "/v1";
    }
    if provider == "hosted_vllm" {
        upstream.insert("kind".into(), "vllm".into());
    }
    for (header, value) in params.mapping("extra_headers") {
        match value.as_str().and_then(|value| value.strip_prefix("os.environ/")) {
            Some(variable) => _ = secret_headers.insert(header, variable.into()),
            None => notes.push(format!(
                "{name}: the header {header}, whose value may be a secret; add it under `upstream.headers`"
            )),
        }
    }
    upstream.extend((!secret_headers.is_empty()).then(|| ("headers_env".to_owned(), secret_headers.into())));
    upstream.extend(connection(params));
    upstream
        .extend(params.number("max_parallel_requests").map(|most| ("max_requests".to_owned(), (most as i64).into())));

    let mut table = Table::from_iter([("upstream".to_owned(), upstream.into())]);
    table.extend(prices(params, info));
    for price in ["input_usd_per_million", "output_usd_per_million"] {
        if table.get(price).and_then(Value::as_float) == Some(0.0) {
            notes.push(format!("{name}: no price is given for `{price}`, so it is 0"));
        }
    }
    table.extend(info.number("max_input_tokens").map(|tokens| ("context".to_owned(), (tokens as i64).into())));
    let sampling = Table::from_iter(
        ["temperature", "top_p"].into_iter().filter_map(|key| Some((key.to_owned(), params.number(key)?.into()))),
    );
    table.extend((!sampling.is_empty()).then(|| ("sampling".to_owned(), sampling.into())));
    Ok(Deployment { url, table, weight: params.number("weight") })
}

/// `base` is a resource's address, or as much of a deployment's target URI as someone has copied. Returns the URL and the API's version.
fn azure(base: &str, model: &str, version: Option<String>) -> (String, Option<String>) {
    let (address, query) = base.split_once('?').unwrap_or((base, ""));
    let version =
        version.or_else(|| query.split('&').find_map(|pair| pair.strip_prefix("api-version=")).map(String::from));
    let (resource, path) =
        address.rsplit_once("/openai").filter(|(resource, _)| !resource.ends_with('/')).unwrap_or((address, ""));
    let deployment = path.strip_prefix("/deployments/").and_then(|rest| rest.split('/').next()).unwrap_or(model);
    match version.filter(|version| !["v1", "preview", "latest"].contains(&&**version)) {
        Some(version) => (format!("{resource}/openai/deployments/{deployment}"), Some(version)),
        None => (format!("{resource}/openai/v1"), None),
    }
}

/// The timeouts and retries of a deployment, or of all of them.
pub fn connection(settings: &mut Settings) -> Table {
    let mut table = Table::new();
    for (theirs, ours) in [("request_timeout", "timeout"), ("timeout", "timeout"), ("stream_timeout", "stream_timeout")]
    {
        table.extend(
            settings.number(theirs).map(|seconds| (ours.to_owned(), format!("{}s", seconds.ceil().max(1.0)).into())),
        );
    }
    for theirs in ["num_retries", "max_retries"] {
        table.extend(settings.number(theirs).map(|retries| ("retries".to_owned(), (retries as i64).into())));
    }
    table
}

fn prices(params: &mut Settings, info: &mut Settings) -> Table {
    let mut price = |key| params.number(key).or(info.number(key)).map(|usd| Value::from((usd * 1e15).round() / 1e9));
    let (input, output, cached) =
        (price("input_cost_per_token"), price("output_cost_per_token"), price("cache_read_input_token_cost"));
    if input.is_none() && output.is_none() {
        return Table::new();
    }
    let or_free = |price: Option<Value>| price.or(Some(0.0.into()));
    let all = [
        ("input_usd_per_million", or_free(input)),
        ("cached_input_usd_per_million", cached),
        ("output_usd_per_million", or_free(output)),
    ];
    all.into_iter().filter_map(|(key, price)| Some((key.to_owned(), price?))).collect()
}

/// A key that is written in the file is not copied.
fn key_variable(name: &str, key: Option<String>, notes: &mut Vec<String>) -> Option<String> {
    let key = key?;
    if let Some(variable) = key.strip_prefix("os.environ/") {
        return Some(variable.into());
    }
    if NO_KEYS.contains(&&*key.to_lowercase()) {
        return Some(String::new());
    }
    let letters = name.to_uppercase().replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
    let variable = format!(
        "{}{letters}_API_KEY",
        if letters.starts_with(|letter: char| letter.is_ascii_digit()) { "_" } else { "" }
    );
    notes.push(format!("{name}: its api_key is written in the file; put it in the variable {variable}"));
    Some(variable)
}
