//! Every route that asks a model for something.

use std::convert::Infallible;

use aloft_types::{ApiError, Tags};
use aloft_wire::{Endpoint, Envelope, Frame};
use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::{Extension, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderName, header};
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::json;

use super::app::{Answer, App};
use super::failure::Failure;
use super::layers::{RequestId, as_workload};
use crate::accounts::Caller;
use crate::cache::CacheControl;
use crate::metering::RequestMeter;
use crate::pipeline::{Incoming, Reply};
use crate::resources::{Held, Hold};

const TAGS_HEADER: &str = "x-aloft-tags";
const SPECULATION_HEADER: &str = "x-aloft-speculation";
/// OpenAI's and Anthropic's SDKs send it.
const RETRIES_HEADER: &str = "x-stainless-retry-count";
const LABELS_HEADER: &str = "x-litellm-tags";
/// The second is OpenAI's.
const CLIENT_ID_HEADERS: [HeaderName; 2] =
    [HeaderName::from_static("x-request-id"), HeaderName::from_static("x-client-request-id")];
const MAX_CLIENT_ID_CHARACTERS: usize = 256;

pub async fn handle(
    endpoint: Endpoint,
    State(app): State<App>,
    Extension(RequestId(id)): Extension<RequestId>,
    request: Request,
) -> Result<Response, Failure> {
    as_workload(&app, request, |caller, request| metered(endpoint, &app, id, caller, request)).await
}

pub async fn metered(
    endpoint: Endpoint,
    app: &App,
    id: String,
    caller: Caller,
    request: Request,
) -> Result<Response, Failure> {
    let trace =
        app.traces.as_ref().map(|traces| traces.begin(request.uri().path(), endpoint.operation(), request.headers()));
    let meter = app.metering.open(id, caller, None, trace);
    if let Some(id) = client_request_id(request.headers()) {
        meter.update(|stats| stats.client_request_id = Some(id));
    }
    Ok(respond(endpoint, app, request, &meter).await.inspect_err(|error| meter.note_failure(error))?)
}

async fn respond(endpoint: Endpoint, app: &App, request: Request, meter: &RequestMeter) -> Result<Response, ApiError> {
    let (Parts { headers, mut extensions, .. }, body) = request.into_parts();
    // A request that waits for the models to load should not hold its body meanwhile.
    app.catalog.get().await?;
    let dialect = extensions.remove().unwrap_or_default();
    let read = move |body: &[u8]| Envelope::parse_dialect(endpoint, dialect, body);
    let envelope = app.bodies.parse(&headers, body, meter.resources(), read).await;
    let incoming = envelope.and_then(|envelope| {
        let tags = with_header_tags(envelope.tags.clone(), &headers)?;
        Ok(Incoming {
            cache_control: cache_control(&headers, &envelope),
            envelope,
            tags,
            may_speculate: may_speculate(&headers)?,
        })
    });
    meter.update(|stats| stats.is_retry = headers.get(RETRIES_HEADER).is_some_and(|count| count != "0"));
    let is_stream = incoming.as_ref().is_ok_and(|incoming| incoming.envelope.stream);
    let reply = app.pipeline.serve(incoming, meter).await?;
    let headers = [("x-aloft-cache", reply.cache.name().to_owned()), ("x-aloft-worker", reply.worker.to_string())];
    let unenforced = reply.unenforced().map(|parts| [("x-aloft-unenforced", parts.to_string())]);
    if is_stream {
        return Ok((headers, unenforced, streamed(reply, meter.resources().hold_answer(0))).into_response());
    }
    let body = json_body(reply.whole().await?);
    meter.commit().await?;
    Ok((headers, unenforced, body).into_response())
}

pub async fn count_tokens(
    endpoint: Endpoint,
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    body: Body,
) -> Answer {
    let read = move |body: &[u8]| Envelope::parse_input(endpoint, body);
    let envelope = app.bodies.parse(&headers, body, caller.workload.resources(), read).await;
    caller.enter()?;
    let tokens = app.pipeline.count_tokens(envelope?, &caller.workload).await?;
    Ok(Json(match endpoint {
        Endpoint::Responses => json!({ "object": "response.input_tokens", "input_tokens": tokens }),
        _ => json!({ "input_tokens": tokens }),
    }))
}

pub fn json_body(json: Held<String>) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], Bytes::from_owner(json)).into_response()
}

/// `memory` counts the latest frames. The next are asked for only once the socket has taken those.
fn streamed(mut reply: Reply, memory: Hold) -> Response {
    let opening = reply.opening_frames();
    let rest = stream::unfold((Some(reply), memory), |(reply, mut memory)| async move {
        let mut reply = reply?;
        let (frames, is_over) = reply.frames().await;
        memory.force(frames.iter().map(|frame| frame.data.len()).sum());
        Some((frames, ((!is_over).then_some(reply), memory)))
    });
    let events = stream::iter(opening).chain(rest.flat_map(stream::iter)).map(|Frame { name, data }| {
        Ok::<_, Infallible>(name.into_iter().fold(sse::Event::default(), sse::Event::event).data(data))
    });
    // The header stops nginx from holding frames back.
    ([("x-accel-buffering", "no")], Sse::new(events).keep_alive(KeepAlive::new())).into_response()
}

/// An id that is too long, or is not printable text, is no reason to refuse its request.
fn client_request_id(headers: &HeaderMap) -> Option<String> {
    let id = CLIENT_ID_HEADERS.iter().find_map(|name| headers.get(name).filter(|id| !id.is_empty()))?;
    let printable = |letter: char| if letter.is_control() { char::REPLACEMENT_CHARACTER } else { letter };
    Some(String::from_utf8_lossy(id.as_bytes()).chars().take(MAX_CLIENT_ID_CHARACTERS).map(printable).collect())
}

fn may_speculate(headers: &HeaderMap) -> Result<bool, ApiError> {
    match headers.get(SPECULATION_HEADER).map(|value| value.as_bytes().to_ascii_lowercase()).as_deref() {
        None | Some(b"auto") => Ok(true),
        Some(b"off") => Ok(false),
        Some(_) => Err(ApiError::invalid(SPECULATION_HEADER, format!("`{SPECULATION_HEADER}` must be auto or off"))),
    }
}

fn cache_control(headers: &HeaderMap, envelope: &Envelope) -> CacheControl {
    let values = headers.get_all(header::CACHE_CONTROL).iter().filter_map(|value| value.to_str().ok());
    let directives =
        values.flat_map(|value| value.split(',')).chain(envelope.cache_directives()).map(|directive| match &*directive
            .trim()
            .to_lowercase()
        {
            "no-store" => CacheControl::Avoid,
            "no-cache" | "max-age=0" => CacheControl::Refresh,
            _ => CacheControl::Use,
        });
    directives.max().unwrap_or(CacheControl::Use)
}

/// Reads `key=value,key=value`. A tag here replaces one of the same key from the body.
pub fn with_header_tags(mut tags: Tags, headers: &HeaderMap) -> Result<Tags, ApiError> {
    let invalid = |complaint: &str| ApiError::invalid(TAGS_HEADER, format!("the {TAGS_HEADER} header {complaint}"));
    for value in headers.get_all(LABELS_HEADER) {
        let labels: Vec<String> =
            String::from_utf8_lossy(value.as_bytes()).split(',').map(|label| label.trim().into()).collect();
        let invalid = |complaint| ApiError::invalid(LABELS_HEADER, format!("the {LABELS_HEADER} header {complaint}"));
        aloft_wire::add_labels(&mut tags, &labels).map_err(invalid)?;
    }
    for value in headers.get_all(TAGS_HEADER) {
        let text = str::from_utf8(value.as_bytes()).map_err(|_| invalid("must be UTF-8"))?;
        for pair in text.split(',').filter(|pair| !pair.trim().is_empty()) {
            let (key, value) =
                pair.split_once('=').ok_or_else(|| invalid("must be like `experiment=42,feature=search`"))?;
            tags.insert(key.trim(), value.trim()).map_err(|complaint| invalid(&complaint))?;
        }
    }
    Ok(tags)
}
