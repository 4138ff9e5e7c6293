//! The HTTP client that reaches an upstream's servers, with their keys, headers and query.

use std::collections::HashMap;
use std::time::Duration;

use aloft_registry::{Parameter, ParameterValue};
use aloft_types::{ApiError, ErrorKind, Span};
use aloft_wire::Endpoint;
use aloft_wire::upstream::{self, Amendment, Outgoing};
use parking_lot::RwLock;
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Client, RequestBuilder, Url, redirect};
use serde_json::Value;

const MAX_REPLY_BYTES: usize = 256 << 20;
/// For one request. It is enough for one of each kind.
pub const MAX_AMENDMENTS: usize = 6;
const CONNECT_LIMIT: Duration = Duration::from_secs(5);
/// Shorter than the 5 s after which vLLM and llama-server close a connection, so that no request meets that close.
const IDLE_LIMIT: Duration = Duration::from_secs(4);
/// A shorter value is not hidden in a server's words, where it would match by chance.
const LEAST_SECRET_BYTES: usize = 8;
const UNREACHABLE: &str = "cannot be reached";

pub struct UpstreamClient {
    http: Client,
    /// Each has the query.
    bases: Vec<Url>,
    /// By server and path.
    endpoints: HashMap<(usize, &'static str), Url>,
    secrets: Vec<String>,
    /// Those that the servers have been found to need in every request.
    amendments: RwLock<Vec<Amendment>>,
}

impl UpstreamClient {
    /// Reads the secrets from the environment.
    pub fn new(settings: &aloft_registry::Upstream) -> Result<Self, String> {
        Self::build(settings).map_err(|problem| format!("model `{}`: {problem}", settings.name))
    }

    /// Sends a request that is not streamed, in the wording that the server takes. It is never retried.
    /// An error is the request's own fault, or else completes a sentence about the server.
    pub async fn ask(&self, server: usize, mut request: Outgoing, limit: Duration) -> Result<Value, ApiError> {
        for amendment in self.known_amendments() {
            request.amend(amendment);
        }
        let mut made = Vec::new();
        loop {
            let sent = self.post(server, request.endpoint).body(request.body.clone());
            let outcome = match self.exchange(sent, limit).await? {
                (200..300, body) => whole(request.endpoint, &body),
                (status, body) => Err(upstream::refusal(status, &body)),
            };
            let amendment = outcome.as_ref().err().and_then(|error| request.amendment_for(error));
            let Some(amendment) = amendment.filter(|_| made.len() < MAX_AMENDMENTS) else {
                return outcome.inspect(|_| self.remember(&made)).map_err(|error| self.redact(error));
            };
            request.amend(amendment);
            made.push(amendment);
        }
    }

    /// The ids of its models. `None` if it does not list them.
    pub(super) async fn models(&self, server: usize) -> Option<Vec<String>> {
        let request = self.http.get(with_path(&self.bases[server], "", "/models"));
        let (200, body) = self.exchange(request, CONNECT_LIMIT).await.ok()? else { return None };
        let listing: Value = serde_json::from_slice(&body).ok()?;
        let models = listing["data"].as_array().or(listing.as_array())?;
        Some(models.iter().filter_map(|model| Some(model["id"].as_str()?.to_owned())).collect())
    }

    pub(super) fn post(&self, server: usize, endpoint: Endpoint) -> RequestBuilder {
        self.http.post(self.endpoints[&(server, endpoint.path())].clone())
    }

    /// For a route that is beside `/v1`, and not under it.
    pub(super) fn post_at_root(&self, server: usize, path: &str) -> RequestBuilder {
        self.http.post(with_path(&self.bases[server], "/v1", path))
    }

    /// The status and the body.
    pub(super) async fn exchange(&self, request: RequestBuilder, limit: Duration) -> Result<(u16, Vec<u8>), ApiError> {
        let exchange = async {
            let mut response = request.send().await.map_err(broken)?;
            let mut body = Vec::new();
            while let Some(bytes) = response.chunk().await.map_err(broken)? {
                body.extend(bytes);
                check_size(body.len())?;
            }
            Ok((response.status().as_u16(), body))
        };
        tokio::time::timeout(limit, exchange).await.unwrap_or_else(|_| Err(silent_for(limit)))
    }

    pub(super) fn known_amendments(&self) -> Vec<Amendment> {
        self.amendments.read().clone()
    }

    /// A request was accepted after these were `made` to it.
    pub(super) fn remember(&self, made: &[Amendment]) {
        for amendment in made.iter().filter(|amendment| amendment.is_lasting()) {
            let mut known = self.amendments.write();
            if !known.contains(amendment) {
                known.push(*amendment);
            }
        }
    }

    /// A server's error may quote the request that caused it.
    pub(super) fn redact(&self, mut error: ApiError) -> ApiError {
        for secret in self.secrets.iter().filter(|secret| secret.len() >= LEAST_SECRET_BYTES) {
            error.message = error.message.replace(secret, "[secret]");
        }
        error
    }

    fn build(settings: &aloft_registry::Upstream) -> Result<Self, String> {
        let mut secrets = Vec::new();
        let mut headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
        if let Some(variable) = &settings.api_key_env {
            let key = read_secret(variable, "`api_key_env`", &mut secrets)?;
            headers.insert(AUTHORIZATION, header_value("authorization", &format!("Bearer {key}"))?);
        }
        for header @ Parameter { name, .. } in &settings.headers {
            let value = header_value(name, &value_of(header, "headers_env", &mut secrets)?)?;
            headers.insert(HeaderName::try_from(name).map_err(|_| format!("`{name}` cannot name a header"))?, value);
        }
        let mut query = Vec::new();
        for parameter in &settings.query {
            query.push((&parameter.name, value_of(parameter, "query_env", &mut secrets)?));
        }

        let (mut bases, mut endpoints) = (Vec::new(), HashMap::new());
        for (server, text) in settings.urls.iter().enumerate() {
            let mut base = Url::parse(text).map_err(|error| format!("{text}: {error}"))?;
            if !query.is_empty() {
                base.query_pairs_mut().extend_pairs(&query);
            }
            endpoints
                .extend(Endpoint::ALL.map(Endpoint::path).map(|path| ((server, path), with_path(&base, "", path))));
            bases.push(base);
        }
        // A server that quotes its URL has the secrets in it escaped.
        let escaped = bases.first().and_then(Url::query).unwrap_or_default().split('&').zip(&settings.query);
        let escaped = escaped.filter(|(_, parameter)| matches!(parameter.value, ParameterValue::Variable(_)));
        secrets.extend(escaped.filter_map(|(pair, _)| Some(pair.split_once('=')?.1.to_owned())));
        Ok(Self {
            http: http_client(&settings.urls, headers)?,
            bases,
            endpoints,
            secrets,
            amendments: RwLock::default(),
        })
    }
}

/// A reply that came with status 200, and may be an error all the same.
pub fn whole(endpoint: Endpoint, body: &[u8]) -> Result<Value, ApiError> {
    upstream::whole(endpoint, body).map_err(|problem| {
        let refusal = serde_json::from_slice(body).ok().and_then(|reply| upstream::refusal_within(&reply));
        refusal.unwrap_or(ApiError::new(ErrorKind::UpstreamFailed, problem))
    })
}

pub fn check_size(bytes: usize) -> Result<(), ApiError> {
    if bytes > MAX_REPLY_BYTES {
        return Err(ApiError::new(ErrorKind::UpstreamFailed, format!("sent more than {} MiB", MAX_REPLY_BYTES >> 20)));
    }
    Ok(())
}

pub fn silent_for(limit: Duration) -> ApiError {
    ApiError::new(ErrorKind::UpstreamTimeout, format!("sent nothing for {}", Span(limit)))
}

pub fn broken(error: reqwest::Error) -> ApiError {
    let what = if error.is_connect() { UNREACHABLE } else { "broke off" };
    ApiError::new(ErrorKind::UpstreamFailed, format!("{what}: {}", cause(&error.without_url())))
}

/// Whether another request would only meet the same silence.
pub fn is_out_of_reach(error: &ApiError) -> bool {
    error.kind == ErrorKind::UpstreamTimeout || error.message.starts_with(UNREACHABLE)
}

/// The innermost, which names no URL.
fn cause(error: &(dyn std::error::Error + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), cause)
}

/// `base`, less any `suffix` of its path, and then `path`.
fn with_path(base: &Url, suffix: &str, path: &str) -> Url {
    let mut url = base.clone();
    url.set_path(&format!("{}{path}", base.path().strip_suffix(suffix).unwrap_or(base.path())));
    url
}

fn value_of(Parameter { name, value }: &Parameter, table: &str, secrets: &mut Vec<String>) -> Result<String, String> {
    match value {
        ParameterValue::Text(text) => Ok(text.clone()),
        ParameterValue::Variable(variable) => read_secret(variable, &format!("`{table}.{name}`"), secrets),
    }
}

/// The variable is not named in an error, since a secret may have been written in its place.
fn read_secret(variable: &str, key: &str, secrets: &mut Vec<String>) -> Result<String, String> {
    let secret = std::env::var(variable).unwrap_or_default().trim().to_owned();
    if secret.is_empty() {
        return Err(format!("the variable that {key} names is not set in aloft's environment"));
    }
    secrets.push(secret.clone());
    Ok(secret)
}

fn header_value(name: &str, text: &str) -> Result<HeaderValue, String> {
    let mut value =
        HeaderValue::try_from(text).map_err(|_| format!("the value of the header `{name}` is not one line of text"))?;
    value.set_sensitive(true);
    Ok(value)
}

fn http_client(urls: &[String], headers: HeaderMap) -> Result<Client, String> {
    aloft_link::choose_tls_provider();
    let builder = Client::builder()
        .user_agent(concat!("aloft/", env!("CARGO_PKG_VERSION")))
        .default_headers(headers)
        // Nothing is sent to an address that the registry does not name.
        .redirect(redirect::Policy::none())
        .connect_timeout(CONNECT_LIMIT)
        .pool_idle_timeout(IDLE_LIMIT);
    // Prompts in the clear go through no proxy, and need no certificates to be installed.
    let is_plain = |url: &String| url.starts_with("http:");
    let builder = if urls.iter().any(is_plain) { builder.no_proxy() } else { builder };
    let builder = if urls.iter().all(is_plain) { builder.tls_certs_only([]) } else { builder };
    builder.build().map_err(|error| cause(&error))
}
