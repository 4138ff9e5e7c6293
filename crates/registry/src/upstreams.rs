//! A `[models.NAME]` that another server answers for.

use std::time::Duration;

use aloft_types::{HourlyRate, Named, SamplingDefaults, Tier, TokenPrices};
use toml::de::DeValue;

use crate::Problem;
use crate::sampling::sampling;
use crate::sections::UPSTREAM;
use crate::table::Table;
use crate::upstream_access::{Parameter, headers, query};
use crate::values::{self, boolean, count, dollars, duration, is_plain_address, rate, string, strings, variable};

const MAX_URLS: usize = 64;
/// With a fallback at hand, a request should not wait long for this model.
const QUEUE_TIMEOUT_WITH_FALLBACK: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, PartialEq)]
pub struct Upstream {
    pub name: String,
    pub aliases: Vec<String>,
    pub fallback: Option<String>,
    /// Like servers. A route such as `/chat/completions` completes each.
    pub urls: Vec<String>,
    pub kind: UpstreamKind,
    /// Their name for the model.
    pub model: String,
    pub api_key_env: Option<String>,
    pub headers: Vec<Parameter>,
    pub query: Vec<Parameter>,
    /// Only for `/v1/models` to report.
    pub context: Option<usize>,
    /// As on a model that workers run. Only vLLM can be asked for it.
    pub truncate: bool,
    /// For the fields that a request leaves out.
    pub sampling: SamplingDefaults,
    pub price: Option<Price>,
    /// Of servers that are paid for by the hour.
    pub tier: Option<Tier>,
    /// For a reply that is not streamed, and for a stream that sends only comments.
    pub timeout: Duration,
    /// For a stream's first bytes, and for each after them.
    pub stream_timeout: Duration,
    pub retries: usize,
    /// In flight, over all the servers.
    pub max_requests: usize,
    /// The requests that each workload may have beyond `max_requests`.
    pub max_queue: usize,
    pub queue_timeout: Duration,
}

/// The program behind an upstream's URLs, for what it takes beyond OpenAI's API.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum UpstreamKind {
    #[default]
    Generic,
    Vllm,
    Sglang,
    LlamaServer,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Price {
    Tokens(TokenPrices),
    /// For each server.
    Hourly(HourlyRate),
}

/// A server that is paid for by the hour. However many models name its URL, it is one machine.
#[derive(Debug, Clone, PartialEq)]
pub struct HourlyServer {
    pub url: String,
    /// In the ledger. It is named for the first of the models that give the highest price.
    pub pool: String,
    pub rate: HourlyRate,
    pub tier: Tier,
}

impl Named for UpstreamKind {
    const ALL: &[Self] = &[Self::Generic, Self::Vllm, Self::Sglang, Self::LlamaServer];

    fn name(self) -> &'static str {
        match self {
            Self::Generic => "generic",
            Self::Vllm => "vllm",
            Self::Sglang => "sglang",
            Self::LlamaServer => "llama-server",
        }
    }
}

impl Upstream {
    /// Every default.
    pub fn new(name: &str, urls: Vec<String>) -> Self {
        Self {
            name: name.into(),
            aliases: Vec::new(),
            fallback: None,
            urls,
            kind: UpstreamKind::default(),
            model: name.into(),
            api_key_env: None,
            headers: Vec::new(),
            query: Vec::new(),
            context: None,
            truncate: false,
            sampling: SamplingDefaults::default(),
            price: None,
            tier: None,
            timeout: Duration::from_secs(300),
            stream_timeout: Duration::from_secs(60),
            retries: 2,
            max_requests: 10_000,
            max_queue: 256,
            queue_timeout: Duration::from_secs(300),
        }
    }

    /// Its name in the ledger.
    pub fn pool(&self) -> String {
        format!("upstream:{}", self.name)
    }

    /// Whether a request would reach the same model on the same servers, with the same credentials.
    pub fn is_reached_like(&self, other: &Self) -> bool {
        (&self.urls, self.kind, &self.model) == (&other.urls, other.kind, &other.model)
            && (&self.api_key_env, &self.headers, &self.query) == (&other.api_key_env, &other.headers, &other.query)
    }
}

impl HourlyServer {
    pub fn all_of(upstreams: &[Upstream]) -> Vec<Self> {
        let mut servers: Vec<Self> = Vec::new();
        for upstream in upstreams {
            let Some(Price::Hourly(rate)) = upstream.price else { continue };
            for url in &upstream.urls {
                let tier = upstream.tier.unwrap_or(Tier::Reserved);
                let server = Self { url: url.clone(), pool: upstream.pool(), rate, tier };
                match servers.iter_mut().find(|known| known.url == *url) {
                    Some(known) if known.rate.0 < rate.0 => *known = server,
                    Some(_) => {}
                    None => servers.push(server),
                }
            }
        }
        servers
    }
}

pub fn upstream(name: &str, model: &Table<'_>) -> Result<Upstream, Problem> {
    // A URL alone stands for a table with nothing else in it.
    let (table, urls) = match model.table("upstream", "") {
        Ok(table) => UPSTREAM.check(&table).and_then(|()| table.get("url", urls)).map(|urls| (table, urls))?,
        Err(_) => (Table::default(), model.get("upstream", urls)?),
    };
    let lacks_url =
        || model.entry("upstream").map_or(Problem::new(""), |entry| entry.problem("this upstream has no `url`"));
    let example = "write it like: upstream = { url = \"http://127.0.0.1:8000/v1\" }";
    let default = Upstream::new(name, urls.ok_or_else(|| lacks_url().hint(example))?);
    let queue_timeout = model.entry("fallback").map_or(default.queue_timeout, |_| QUEUE_TIMEOUT_WITH_FALLBACK);
    let kind = table.get("kind", values::name)?.unwrap_or_default();
    let truncate = model.get("truncate", |value| match boolean(value)? {
        true if kind != UpstreamKind::Vllm => Err(Problem::new("works only on an upstream that is vLLM")
            .hint("if this one is, add kind = \"vllm\" to its `upstream` table")),
        truncate => Ok(truncate),
    })?;
    Ok(Upstream {
        kind,
        truncate: truncate.unwrap_or(default.truncate),
        model: table.get("model", string)?.unwrap_or(name.into()),
        api_key_env: table.get("api_key_env", variable)?,
        headers: headers(&table)?,
        query: query(&table)?,
        context: model.get("context", count(2..=1 << 26))?,
        sampling: sampling(model)?,
        price: price(model)?,
        tier: model.get("tier", values::name)?,
        timeout: table.get("timeout", duration)?.unwrap_or(default.timeout),
        stream_timeout: table.get("stream_timeout", duration)?.unwrap_or(default.stream_timeout),
        retries: table.get("retries", count(0..=10))?.unwrap_or(default.retries),
        max_requests: table.get("max_requests", count(1..=1_000_000))?.unwrap_or(default.max_requests),
        max_queue: model.get("max_queue", count(0..=1_000_000))?.unwrap_or(default.max_queue),
        queue_timeout: model.get("queue_timeout", duration)?.unwrap_or(queue_timeout),
        ..default
    })
}

/// A URL with no path gets `/v1`.
fn urls(value: &DeValue<'_>) -> Result<Vec<String>, Problem> {
    let base = |text: &String| {
        let (scheme, rest) = text.split_once("://").map(|(scheme, rest)| (scheme.to_lowercase(), rest))?;
        let rest = rest.trim_end_matches('/').trim_end_matches("/chat/completions");
        let version = if rest.contains('/') { "" } else { "/v1" };
        (["http", "https"].contains(&&*scheme) && is_plain_address(rest)).then(|| format!("{scheme}://{rest}{version}"))
    };
    let texts = strings(value)?;
    let hint = match texts.iter().any(|text| text.contains('?')) {
        true => "put the query beside the URL, like: query = { api-version = \"2024-10-21\" }",
        false => "write it like \"http://127.0.0.1:8000/v1\"",
    };
    let urls: Option<Vec<String>> = texts.iter().map(base).collect();
    urls.filter(|urls| (1..=MAX_URLS).contains(&urls.len())).ok_or_else(|| {
        Problem::new(format!("must be an http or https URL with no password or query, or a list of up to {MAX_URLS}"))
            .hint(hint)
    })
}

fn price(model: &Table<'_>) -> Result<Option<Price>, Problem> {
    let input = model.get("input_usd_per_million", dollars)?;
    let output = model.get("output_usd_per_million", dollars)?;
    let cached_input = model.get("cached_input_usd_per_million", |value| match input {
        Some(_) => dollars(value),
        None => Err(Problem::new("needs `input_usd_per_million` beside it, for the tokens that are not cached")),
    })?;
    let tokens = input.or(output).map(|_| TokenPrices {
        input: input.unwrap_or_default(),
        cached_input,
        output: output.unwrap_or_default(),
    });
    let hourly = model.get("hourly_usd", |value| match tokens {
        Some(_) => {
            Err(Problem::new("cannot stand beside a price for tokens").hint("keep the one that you are billed by"))
        }
        None => rate(value),
    })?;
    Ok(tokens.map(Price::Tokens).or(hourly.map(Price::Hourly)))
}
