//! The two HTTP requests that a download needs.
//!
//! The `hf-hub` crate is not used because it checks neither the status nor the hash of what it
//! stores, has no time-outs, and ignores `HF_HUB_OFFLINE`.

use std::io::{self, Read};
use std::time::Duration;

use ureq::Agent;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{HeaderMap, Method, Request, Response, StatusCode, header};
use ureq::tls::{RootCerts, TlsConfig};
use url::Url;

use super::Hub;

const CONNECT_LIMIT: Duration = Duration::from_secs(10);
const RESPONSE_LIMIT: Duration = Duration::from_secs(60);
/// A longer transfer goes on in a new request, so a stalled one is noticed within this time.
const TRANSFER_LIMIT: Duration = Duration::from_secs(60);
/// Before asking a busy hub again, if it does not say how long to wait.
const BUSY_PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(3)];
/// For one request, in all. The hub's rate limits are for windows of five minutes.
const MOST_WAITED: Duration = Duration::from_secs(310);
const MAX_REDIRECTS: u32 = 8;

#[derive(Debug, thiserror::Error)]
pub enum RemoteError {
    #[error("it is not in the cache, and HF_HUB_OFFLINE is set")]
    Offline,
    #[error("the hub cannot be reached ({0})")]
    Unreachable(String),
    #[error("the hub answered {0}: the model is unknown, or is private or gated and needs HF_TOKEN")]
    Refused(StatusCode),
    #[error("the hub's rate limit has been reached; try again in a few minutes, or set HF_TOKEN for a higher limit")]
    RateLimited,
    #[error("{0}")]
    Unexpected(String),
    #[error(transparent)]
    Disk(#[from] io::Error),
}

#[derive(Clone)]
pub struct Remote {
    /// `None` when offline.
    agent: Option<Agent>,
    origin: String,
    repo_url: String,
    token: Option<String>,
}

pub struct RemoteFile {
    pub name: String,
    pub commit: String,
    /// A large file's SHA-256, or a small one's git hash.
    pub etag: String,
    pub size: u64,
}

impl Remote {
    pub fn new(hub: &Hub, repo: &str) -> Self {
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .user_agent(concat!("aloft/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_resolve(Some(CONNECT_LIMIT))
            .timeout_connect(Some(CONNECT_LIMIT))
            .timeout_recv_response(Some(RESPONSE_LIMIT))
            .timeout_recv_body(Some(TRANSFER_LIMIT));
        let endpoint = hub.endpoint.trim_end_matches('/');
        Self {
            agent: (!hub.offline).then(|| config.build().into()),
            origin: endpoint.split('/').take(3).collect::<Vec<_>>().join("/"),
            repo_url: format!("{endpoint}/{repo}"),
            token: hub.token.clone(),
        }
    }

    /// `None` when the hub has no such file.
    pub fn describe(&self, revision: &str, name: &str) -> Result<Option<RemoteFile>, RemoteError> {
        let mut url = self.url(revision, name);
        for _ in 0..MAX_REDIRECTS {
            let response = self.send(&Method::HEAD, &url, 0)?;
            let value = |key: &str| response.headers().get(key)?.to_str().ok();
            // The redirect that leaves the hub for a storage host is the one that describes the file.
            let is_detour = response.status().is_redirection() && value("x-linked-etag").is_none();
            if let Some(location) = value("location").filter(|_| is_detour) {
                let next = Url::parse(&url).and_then(|url| url.join(location));
                url = next
                    .map_err(|error| RemoteError::Unexpected(format!("the hub redirected wrongly: {error}")))?
                    .into();
                continue;
            }
            if response.status() == StatusCode::NOT_FOUND {
                return Ok(None);
            }
            check_status(response.status())?;
            let etag =
                value("x-linked-etag").or(value("etag")).map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
            let size = value("x-linked-size").or(value("content-length")).and_then(|size| size.parse().ok());
            // Both hashes become file names.
            return match (value("x-repo-commit"), etag, size) {
                (Some(commit), Some(etag), Some(size))
                    if is_hex(commit, 40) && (is_hex(etag, 40) || is_hex(etag, 64)) =>
                {
                    Ok(Some(RemoteFile { name: name.into(), commit: commit.into(), etag: etag.into(), size }))
                }
                _ => Err(RemoteError::Unreachable(format!("{} does not answer as a model hub does", self.origin))),
            };
        }
        Err(RemoteError::Unexpected(format!("the hub redirected more than {MAX_REDIRECTS} times")))
    }

    /// The file's bytes, and the offset that they start at: `from`, or 0 if the server cannot resume.
    pub fn read(&self, file: &RemoteFile, from: u64) -> Result<(u64, impl Read + use<>), RemoteError> {
        let response = self.send(&Method::GET, &self.url(&file.commit, &file.name), from)?;
        check_status(response.status())?;
        let start = if response.status() == StatusCode::PARTIAL_CONTENT { from } else { 0 };
        Ok((start, response.into_body().into_reader()))
    }

    fn url(&self, revision: &str, name: &str) -> String {
        format!("{}/resolve/{}/{name}", self.repo_url, revision.replace('/', "%2F"))
    }

    /// Asks again while the hub is busy.
    fn send(&self, method: &Method, url: &str, from: u64) -> Result<Response<ureq::Body>, RemoteError> {
        let (mut pauses, mut waited) = (BUSY_PAUSES.into_iter(), Duration::ZERO);
        loop {
            let response = self.send_once(method, url, from)?;
            let pause = is_busy(response.status()).then(|| stated_wait(response.headers()).or_else(|| pauses.next()));
            let Some(pause) = pause.flatten().filter(|&pause| waited + pause <= MOST_WAITED) else {
                return Ok(response);
            };
            tracing::warn!(status = %response.status(), seconds = pause.as_secs(), "waiting for the hub, which is busy");
            std::thread::sleep(pause);
            waited += pause;
        }
    }

    fn send_once(&self, method: &Method, url: &str, from: u64) -> Result<Response<ureq::Body>, RemoteError> {
        let agent = self.agent.as_ref().ok_or(RemoteError::Offline)?;
        let mut request = Request::builder().method(method).uri(url);
        let origin = |url: &str| Url::parse(url).ok().map(|url| url.origin());
        if let Some(token) = self.token.as_ref().filter(|_| origin(url) == origin(&self.origin)) {
            request = request.header(header::AUTHORIZATION, format!("Bearer {token}"));
        }
        if from > 0 {
            request = request.header(header::RANGE, format!("bytes={from}-"));
        }
        let redirects = if method == Method::HEAD { 0 } else { MAX_REDIRECTS };
        let request = request.header(header::ACCEPT_ENCODING, "identity").body(());
        let request =
            request.map_err(|error| RemoteError::Unexpected(format!("check HF_ENDPOINT and HF_TOKEN: {error}")))?;
        let request = agent.configure_request(request).max_redirects(redirects).build();
        agent.run(request).map_err(|error| RemoteError::Unreachable(format!("{}: {error}", self.origin)))
    }
}

/// From `Retry-After`, or from the `t` of the hub's own `RateLimit: "resolvers";r=0;t=55`.
fn stated_wait(headers: &HeaderMap) -> Option<Duration> {
    let value = |key: &str| headers.get(key)?.to_str().ok();
    let until_reset =
        || value("ratelimit")?.split([';', ',']).find_map(|part| part.trim().strip_prefix("t=")?.parse().ok());
    let seconds: u32 = value("retry-after").and_then(|seconds| seconds.parse().ok()).or_else(until_reset)?;
    Some(Duration::from_secs(seconds.max(1).into()))
}

fn check_status(status: StatusCode) -> Result<(), RemoteError> {
    match status.as_u16() {
        200..=399 => Ok(()),
        401 | 403 => Err(RemoteError::Refused(status)),
        429 => Err(RemoteError::RateLimited),
        _ if is_busy(status) => Err(RemoteError::Unreachable(format!("it answered {status}"))),
        _ => Err(RemoteError::Unexpected(format!("the hub answered {status}"))),
    }
}

fn is_busy(status: StatusCode) -> bool {
    status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error()
}

pub fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
