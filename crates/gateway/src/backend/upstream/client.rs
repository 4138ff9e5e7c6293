//! The HTTP client that reaches an upstream's servers, with their keys, headers and query.

use std::collections::HashMap;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use aloft_registry::{Parameter, ParameterValue};
use aloft_types::{ApiError, ErrorKind, Span};
use aloft_wire::Endpoint;
use aloft_wire::upstream::{self, Amendment, Outgoing};
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HOST, HeaderMap, HeaderName, HeaderValue, USER_AGENT};
use hyper::http::uri::InvalidUri;
use hyper::{Method, Uri};
use parking_lot::RwLock;
use serde_json::Value;
use url::{Position, Url};

use super::transport::{CONNECT_LIMIT, Transport, transport};

const MAX_REPLY_BYTES: usize = 256 << 20;
/// For one request. It is enough for one of each kind.
pub const MAX_AMENDMENTS: usize = 6;
/// A shorter value is not hidden in a server's words, where it would match by chance.
const LEAST_SECRET_BYTES: usize = 8;
const AGENT: &str = concat!("aloft/", env!("CARGO_PKG_VERSION"));
const UNREACHABLE: &str = "cannot be reached";
const BROKE_OFF: &str = "broke off";

pub type Request = hyper::Request<Full<Bytes>>;
pub type Response = hyper::Response<Incoming>;

pub struct UpstreamClient {
    transport: Transport,
    servers: Vec<Server>,
    secrets: Vec<String>,
    /// Those that the servers have been found to need in every request.
    amendments: RwLock<Vec<Amendment>>,
}

struct Server {
    /// It has the query.
    base: Url,
    /// By path.
    endpoints: HashMap<&'static str, Uri>,
    headers: HeaderMap,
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
            let sent = self.post(server, &request);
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
        let server = &self.servers[server];
        let request = server.request(Method::GET, with_path(&server.base, "", "/models").ok()?, Bytes::new());
        let (200, body) = self.exchange(request, CONNECT_LIMIT).await.ok()? else { return None };
        let listing: Value = serde_json::from_slice(&body).ok()?;
        let models = listing["data"].as_array().or(listing.as_array())?;
        Some(models.iter().filter_map(|model| Some(model["id"].as_str()?.to_owned())).collect())
    }

    pub(super) fn post(&self, server: usize, request: &Outgoing) -> Request {
        let (server, body) = (&self.servers[server], Arc::<[u8]>::from(Arc::clone(&request.body)));
        server.request(Method::POST, server.endpoints[request.endpoint.path()].clone(), Bytes::from_owner(body))
    }

    /// Posts to a route that is beside `/v1`, and not under it.
    pub(super) async fn exchange_at_root(
        &self,
        server: usize,
        path: &str,
        body: String,
        limit: Duration,
    ) -> Result<(u16, Vec<u8>), ApiError> {
        let server = &self.servers[server];
        let uri = with_path(&server.base, "/v1", path).map_err(|problem| broken(UNREACHABLE, &problem))?;
        self.exchange(server.request(Method::POST, uri, body.into()), limit).await
    }

    pub(super) async fn send(&self, request: Request) -> Result<Response, ApiError> {
        let response = self.transport.request(request).await;
        response.map_err(|error| broken(if error.is_connect() { UNREACHABLE } else { BROKE_OFF }, &error))
    }

    /// The status and the body.
    async fn exchange(&self, request: Request, limit: Duration) -> Result<(u16, Vec<u8>), ApiError> {
        let exchange = async {
            let (mut response, mut body) = (self.send(request).await?, Vec::new());
            while let Some(bytes) = next_bytes(&mut response).await? {
                body.extend_from_slice(&bytes);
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
        let usual = [(CONTENT_TYPE, "application/json"), (ACCEPT, "*/*"), (USER_AGENT, AGENT)];
        let mut headers = HeaderMap::from_iter(usual.map(|(name, value)| (name, HeaderValue::from_static(value))));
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

        let mut servers = Vec::new();
        for text in &settings.urls {
            servers.push(Server::new(text, &query, headers.clone()).map_err(|error| format!("{text}: {error}"))?);
        }
        // A server that quotes its URL has the secrets in it escaped.
        let escaped = servers.first().and_then(|server| server.base.query()).unwrap_or_default();
        let escaped = escaped.split('&').zip(&settings.query);
        let escaped = escaped.filter(|(_, parameter)| matches!(parameter.value, ParameterValue::Variable(_)));
        secrets.extend(escaped.filter_map(|(pair, _)| Some(pair.split_once('=')?.1.to_owned())));
        let uses_tls = servers.iter().any(|server| server.base.scheme() == "https");
        let transport = transport(uses_tls).map_err(|error| cause(&error))?;
        Ok(Self { transport, servers, secrets, amendments: RwLock::default() })
    }
}

impl Server {
    fn new(url: &str, query: &[(&String, String)], mut headers: HeaderMap) -> Result<Self, Box<dyn Error>> {
        let mut base = Url::parse(url)?;
        if !query.is_empty() {
            base.query_pairs_mut().extend_pairs(query);
        }
        headers.entry(HOST).or_insert(base[Position::BeforeHost..Position::AfterPort].try_into()?);
        let endpoints = Endpoint::ALL.map(Endpoint::path).map(|path| with_path(&base, "", path).map(|uri| (path, uri)));
        Ok(Self { endpoints: endpoints.into_iter().collect::<Result<_, _>>()?, base, headers })
    }

    fn request(&self, method: Method, uri: Uri, body: Bytes) -> Request {
        let mut request = Request::new(body.into());
        (*request.method_mut(), *request.uri_mut(), *request.headers_mut()) = (method, uri, self.headers.clone());
        request
    }
}

/// The next part of a response's body.
pub async fn next_bytes(response: &mut Response) -> Result<Option<Bytes>, ApiError> {
    let frame = response.body_mut().frame().await.transpose().map_err(|error| broken(BROKE_OFF, &error))?;
    // Only trailers are not data, and they come last.
    Ok(frame.and_then(|frame| frame.into_data().ok()))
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

fn broken(what: &str, error: &(dyn Error + 'static)) -> ApiError {
    ApiError::new(ErrorKind::UpstreamFailed, format!("{what}: {}", cause(error)))
}

/// Whether another request would only meet the same silence.
pub fn is_out_of_reach(error: &ApiError) -> bool {
    error.kind == ErrorKind::UpstreamTimeout || error.message.starts_with(UNREACHABLE)
}

/// The innermost, which names no URL.
fn cause(error: &(dyn Error + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), cause)
}

/// `base`, less any `suffix` of its path, and then `path`.
fn with_path(base: &Url, suffix: &str, path: &str) -> Result<Uri, InvalidUri> {
    let mut url = base.clone();
    url.set_path(&format!("{}{path}", base.path().strip_suffix(suffix).unwrap_or(base.path())));
    url.as_str().parse()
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
