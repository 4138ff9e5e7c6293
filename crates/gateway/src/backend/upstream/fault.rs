//! Whose fault an upstream's error is, and whether to try again.

use std::time::Duration;

use aloft_policy::{FaultSource, since};
use aloft_types::{ApiError, ErrorKind};
use aloft_wire::Endpoint;
use aloft_wire::upstream::{is_unknown_model, refusal};
use hyper::header::{HeaderMap, RETRY_AFTER};
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;

use super::model::Upstream;
use crate::backend::request::{Fault, Retry};

/// The longest `Retry-After` that is passed on to a client.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(24 * 3600);

pub fn of_server(error: ApiError) -> Fault {
    let retry = if error.kind == ErrorKind::UpstreamTimeout { Retry::Elsewhere } else { Retry::Anywhere };
    Fault { error, source: FaultSource::Server, retry }
}

/// For an error that came with status 200.
pub fn in_reply(error: ApiError) -> Fault {
    match error.kind {
        ErrorKind::UpstreamFailed => Fault { error, source: FaultSource::Unclear, retry: Retry::Anywhere },
        ErrorKind::UpstreamBusy => Fault { error, source: FaultSource::Other, retry: Retry::Anywhere },
        _ => Fault::fatal(error),
    }
}

pub fn of_status(status: u16, body: &[u8]) -> Fault {
    let error = refusal(status, body);
    match (status, error.kind) {
        (502.., _) => of_server(error),
        (..500, ErrorKind::UpstreamFailed) => Fault { error, source: FaultSource::Unclear, retry: Retry::Elsewhere },
        _ => in_reply(error),
    }
}

/// A 404 or a 405 may mean a wrong URL, a wrong model, or a route that the model has no use for, which is the client's
/// mistake. The server's list of models tells them apart.
pub async fn of_not_found(upstream: &Upstream, server: usize, endpoint: Endpoint, fault: Fault) -> Fault {
    let lacks_model = is_unknown_model(&fault.error);
    // Every server of a model that writes has chat, so there only the web framework's bare words are believed.
    let may_lack_route = endpoint != Endpoint::Chat || fault.error.message.ends_with(": Not Found");
    if !(lacks_model || may_lack_route) {
        return fault;
    }
    let Some(models) = upstream.client.models(server).await else { return fault };
    match (lacks_model, models.contains(&upstream.settings.model)) {
        (true, false) => Fault { source: FaultSource::Server, ..fault },
        (false, is_listed) if is_listed || endpoint != Endpoint::Chat => {
            let (name, path) = (&upstream.settings.name, endpoint.path());
            let message = format!("`{name}` is not served at /v1{path}: its upstream {}", fault.error);
            Fault::fatal(ApiError::new(ErrorKind::Unsupported, message).at("model"))
        }
        _ => fault,
    }
}

/// OpenAI's and Azure's `retry-after-ms`, or else `Retry-After` in seconds or as a date.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = |name: &str| Some(headers.get(name)?.to_str().ok()?.trim());
    let seconds = |text: &str| Duration::try_from_secs_f64(text.parse().ok()?).ok();
    let until = |date: &str| Some(since(Timestamp::now(), DateTimeParser::new().parse_timestamp(date).ok()?));
    let exact = text("retry-after-ms").and_then(seconds).map(|thousandfold| thousandfold / 1_000);
    let wait = exact.or_else(|| text(RETRY_AFTER.as_str()).and_then(|text| seconds(text).or_else(|| until(text))));
    wait.map(|wait| wait.min(MAX_RETRY_AFTER))
}
