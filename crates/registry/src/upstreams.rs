//! A `[models.NAME]` that another server answers for.

use std::time::Duration;

use aloft_types::{HourlyRate, TokenPrices};
use toml::de::DeValue;

use crate::Problem;
use crate::sections::UPSTREAM;
use crate::table::Table;
use crate::values::{count, dollars, duration, is_plain_address, rate, string, strings, variable};

const MAX_URLS: usize = 64;

#[derive(Debug, Clone, PartialEq)]
pub struct Upstream {
    pub name: String,
    pub aliases: Vec<String>,
    pub fallback: Option<String>,
    /// Like servers. A route such as `/chat/completions` completes each.
    pub urls: Vec<String>,
    /// Their name for the model.
    pub model: String,
    pub api_key_env: Option<String>,
    /// Only for `/v1/models` to report.
    pub context: Option<usize>,
    pub price: Option<Price>,
    /// For a reply that is not streamed.
    pub timeout: Duration,
    /// For a stream's first chunk, and for each after it.
    pub stream_timeout: Duration,
    pub retries: usize,
    /// In flight, over all the servers.
    pub max_requests: usize,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Price {
    Tokens(TokenPrices),
    /// For each server.
    Hourly(HourlyRate),
}

pub fn upstream(name: &str, model: &Table<'_>) -> Result<Upstream, Problem> {
    // A URL alone stands for a table with nothing else in it.
    let (table, urls) = match model.table("upstream", "") {
        Ok(table) => UPSTREAM.check(&table).and_then(|()| table.get("url", urls)).map(|urls| (table, urls))?,
        Err(_) => (Table::default(), model.get("upstream", urls)?),
    };
    let lacks_url =
        || model.entry("upstream").map_or(Problem::new(""), |entry| entry.problem("this upstream has no `url`"));
    Ok(Upstream {
        name: name.into(),
        aliases: Vec::new(),
        fallback: None,
        urls: urls
            .ok_or_else(|| lacks_url().hint("write it like: upstream = { url = \"http://127.0.0.1:8000/v1\" }"))?,
        model: table.get("model", string)?.unwrap_or(name.into()),
        api_key_env: table.get("api_key_env", variable)?,
        context: model.get("context", count(2..=1 << 26))?,
        price: price(model)?,
        timeout: table.get("timeout", duration)?.unwrap_or(Duration::from_secs(300)),
        stream_timeout: table.get("stream_timeout", duration)?.unwrap_or(Duration::from_secs(60)),
        retries: table.get("retries", count(0..=10))?.unwrap_or(2),
        max_requests: table.get("max_requests", count(1..=1_000_000))?.unwrap_or(10_000),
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
    let urls: Option<Vec<String>> = strings(value)?.iter().map(base).collect();
    urls.filter(|urls| (1..=MAX_URLS).contains(&urls.len())).ok_or_else(|| {
        Problem::new(format!("must be an http or https URL with no password or query, or a list of up to {MAX_URLS}"))
            .hint("write it like \"http://127.0.0.1:8000/v1\"")
    })
}

fn price(model: &Table<'_>) -> Result<Option<Price>, Problem> {
    let input = model.get("input_usd_per_million", dollars)?;
    let output = model.get("output_usd_per_million", dollars)?;
    let tokens =
        input.or(output).map(|_| TokenPrices { input: input.unwrap_or_default(), output: output.unwrap_or_default() });
    let hourly = model.get("hourly_usd", |value| match tokens {
        Some(_) => {
            Err(Problem::new("cannot stand beside a price for tokens").hint("keep the one that you are billed by"))
        }
        None => rate(value),
    })?;
    Ok(tokens.map(Price::Tokens).or(hourly.map(Price::Hourly)))
}
