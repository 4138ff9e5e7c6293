//! An upstream's servers, and the client that reaches them.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use aloft_ledger::{Machine, Meter, PER_TOKEN, Recorder};
use aloft_policy::Servers;
use aloft_registry::Price;
use aloft_types::{ApiError, ErrorKind, HourlyRate, Named, Tier};
use aloft_wire::Endpoint;
use aloft_wire::admin::{ServerStatus, UpstreamStatus};
use futures_util::future::select_ok;
use jiff::Timestamp;
use parking_lot::Mutex;
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{Client, Url, redirect};

const CONNECT_LIMIT: Duration = Duration::from_secs(5);
/// Shorter than the 5 s after which vLLM and llama-server close a connection, so that no request meets that close.
const IDLE_LIMIT: Duration = Duration::from_secs(4);

pub struct Upstream {
    pub settings: aloft_registry::Upstream,
    /// For each URL. Only those that are paid for by the hour are metered.
    pub(super) bills: Vec<Machine>,
    meters: OnceLock<Vec<Meter>>,
    pub(super) servers: Mutex<Servers>,
    pub(super) client: Client,
    /// By server and path.
    pub(super) urls: HashMap<(usize, &'static str), Url>,
}

impl Upstream {
    pub fn new(settings: &aloft_registry::Upstream) -> Result<Self, String> {
        let name = &settings.name;
        let (tier, rate) = match settings.price {
            Some(Price::Hourly(rate)) => (Tier::Reserved.name(), Some(rate)),
            Some(Price::Tokens(_)) | None => (PER_TOKEN, None),
        };
        let bill = |_| Machine {
            id: format!("upstream-{:08x}", fastrand::u32(..)),
            pool: format!("upstream:{name}"),
            tier: tier.into(),
            rate,
            started_at: Timestamp::now(),
        };
        let mut urls = HashMap::new();
        for (server, base) in settings.urls.iter().enumerate() {
            for path in Endpoint::ALL.map(Endpoint::path) {
                let url =
                    Url::parse(&format!("{base}{path}")).map_err(|error| format!("model `{name}`: {base}: {error}"))?;
                urls.insert((server, path), url);
            }
        }
        Ok(Self {
            urls,
            settings: settings.clone(),
            bills: settings.urls.iter().map(bill).collect(),
            meters: OnceLock::new(),
            servers: Mutex::new(Servers::new(settings.urls.len())),
            client: client(settings).map_err(|problem| format!("model `{name}`: {problem}"))?,
        })
    }

    pub fn start_billing(&self, recorder: &Recorder) {
        let metered = self.bills.iter().filter(|bill| bill.rate.is_some());
        self.meters.get_or_init(|| metered.map(|bill| recorder.meter(bill.clone())).collect());
    }

    /// Succeeds if any server is up and takes our key. Not all have `/models`, so a 404 will do.
    pub async fn probe(&self) -> Result<(), String> {
        let ask = async |url: &String| {
            let response = self.client.get(format!("{url}/models")).timeout(CONNECT_LIMIT).send().await;
            match response
                .map_err(|error| format!("{url} cannot be reached: {}", cause(&error.without_url())))?
                .status()
                .as_u16()
            {
                401 => Err(format!("{url} does not accept aloft's API key")),
                status @ 502.. => Err(format!("{url} answered {status}")),
                _ => Ok(()),
            }
        };
        let outcome = select_ok(self.settings.urls.iter().map(|url| Box::pin(ask(url)))).await;
        outcome.map(drop).map_err(|problem| format!("model `{}`: {problem}", self.settings.name))
    }

    /// What a cached answer must have come from.
    pub fn identity(&self) -> String {
        format!("{:?}", (&self.settings.name, &self.settings.urls))
    }

    /// `Some` while every server is ejected.
    pub fn outage(&self) -> Option<ApiError> {
        let (servers, now) = (self.servers.lock(), Timestamp::now());
        let problems: Option<Vec<&str>> =
            (0..self.bills.len()).map(|server| servers.health(server).problem(now)).collect();
        problems.map(|problems| self.explain(ApiError::retryable(ErrorKind::UpstreamFailed, problems[0])))
    }

    pub fn status(&self) -> UpstreamStatus {
        let (servers, now) = (self.servers.lock(), Timestamp::now());
        let server = |(index, (url, bill)): (usize, (&String, &Machine))| ServerStatus {
            id: bill.id.clone(),
            url: url.clone(),
            hourly_usd: bill.rate.map(HourlyRate::usd),
            running: servers.in_flight(index),
            problem: servers.health(index).problem(now).map(String::from),
            last_failure: servers.health(index).last_failure().map(String::from),
        };
        let servers = self.settings.urls.iter().zip(&self.bills).enumerate().map(server).collect();
        UpstreamStatus { name: self.settings.name.clone(), servers }
    }

    /// Completes the message of an error that is not the request's fault. Clients are not told the URL.
    pub(super) fn explain(&self, error: ApiError) -> ApiError {
        if error.kind.allows_fallback() {
            return ApiError { message: format!("the upstream of `{}` {error}", self.settings.name), ..error };
        }
        error
    }

    pub(super) fn worker_id(&self, server: usize) -> Arc<str> {
        self.bills[server].id.as_str().into()
    }
}

fn client(settings: &aloft_registry::Upstream) -> Result<Client, String> {
    let mut headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
    if let Some(variable) = &settings.api_key_env {
        let key = std::env::var(variable).ok().filter(|key| !key.trim().is_empty());
        let value = key.and_then(|key| HeaderValue::try_from(format!("Bearer {}", key.trim())).ok());
        let mut value =
            value.ok_or("the variable that `api_key_env` names holds no key in the gateway's environment")?;
        value.set_sensitive(true);
        headers.insert(AUTHORIZATION, value);
    }
    aloft_link::choose_tls_provider();
    let builder = Client::builder()
        .user_agent(concat!("aloft/", env!("CARGO_PKG_VERSION")))
        .default_headers(headers)
        // Nothing is sent to an address that the registry does not name.
        .redirect(redirect::Policy::none())
        .connect_timeout(CONNECT_LIMIT)
        .pool_idle_timeout(IDLE_LIMIT);
    // Prompts in the clear go through no proxy, and need no certificates to be installed.
    let is_plain = settings.urls.iter().any(|url| url.starts_with("http:"));
    let builder = if is_plain { builder.no_proxy() } else { builder };
    let builder =
        if settings.urls.iter().all(|url| url.starts_with("http:")) { builder.tls_certs_only([]) } else { builder };
    builder.build().map_err(|error| cause(&error))
}

/// The innermost, which names no URL.
pub(super) fn cause(error: &(dyn std::error::Error + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), cause)
}
