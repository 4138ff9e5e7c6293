//! Every route that asks a model for something.

use std::convert::Infallible;

use aloft_types::{Answer, ApiError, Event, Tags};
use aloft_wire::{Endpoint, Envelope, Heading, Render, openai};
use axum::body::Bytes;
use axum::extract::{Extension, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, header};
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};

use super::layers::RequestId;
use super::{App, Failure};
use crate::accounts::Caller;
use crate::answer::Begun;
use crate::backlog::{Backlog, Unread};
use crate::cache::CacheControl;
use crate::record::Record;
use crate::transcript::Reader;

const TAGS_HEADER: &str = "x-aloft-tags";

pub async fn handle(
    endpoint: Endpoint,
    State(app): State<App>,
    Extension(RequestId(id)): Extension<RequestId>,
    Extension(caller): Extension<Caller>,
    request: Request,
) -> Result<Response, Failure> {
    let record = app.gateway.open_record(id, caller);
    Ok(respond(endpoint, &app, request, &record).await.inspect_err(|error| record.note_failure(error))?)
}

async fn respond(endpoint: Endpoint, app: &App, request: Request, record: &Record) -> Result<Response, ApiError> {
    let (Parts { headers, .. }, body) = request.into_parts();
    let catalog = app.gateway.catalog().await?;
    let parsed = app.bodies.read(body).await.and_then(|body| {
        let envelope = Envelope::parse(endpoint, &body)?;
        Ok((with_header_tags(envelope.tags.clone(), &headers)?, envelope))
    });
    let model = parsed.as_ref().ok().and_then(|(_, envelope)| catalog.pick(&envelope.model).ok());
    record.note(|facts| facts.model = model.map(|model| model.name().into()));
    drop(catalog);
    // Bad requests count against the limits too, and the tags of those past a limit are not stored.
    app.gateway.check_ledger()?;
    record.tenant().enter()?;
    let (tags, envelope) = parsed?;
    record.note(|facts| facts.tags = tags);

    let Begun { model, reader, render, cache, origin } =
        app.gateway.begin(&envelope, cache_control(&headers), record).await?;
    let heading = envelope.heading(record.request_id(), jiff::Timestamp::now().as_second(), &model, origin.fingerprint);
    let body = if envelope.stream {
        streamed(reader, render, heading)
    } else {
        drop(envelope);
        whole(reader, &*render, &heading, &record.tenant().backlog).await?
    };
    Ok(([("x-aloft-cache", cache.name()), ("x-aloft-worker", &origin.worker)], body).into_response())
}

async fn whole(
    mut reader: Reader,
    render: &dyn Render,
    heading: &Heading,
    backlog: &Backlog,
) -> Result<Response, ApiError> {
    let mut answer = Answer::default();
    loop {
        let event = reader.next().await?;
        let done = matches!(event, Event::Done(_));
        answer.absorb(event);
        if done {
            let json = render.whole(heading, &answer);
            let body = Bytes::from_owner(CountedBody { _unread: backlog.hold(json.len()), json });
            return Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response());
        }
    }
}

/// Counts against its workload's backlog until the socket has taken it.
struct CountedBody {
    json: String,
    _unread: Unread,
}

impl AsRef<[u8]> for CountedBody {
    fn as_ref(&self) -> &[u8] {
        self.json.as_bytes()
    }
}

/// A stream that fails ends in an error frame, with no `[DONE]` to make it look finished.
fn streamed(reader: Reader, render: Box<dyn Render>, heading: Heading) -> Response {
    let opening = render.opening_frames(&heading);
    let rest = stream::unfold(Some((reader, render, heading)), |state| async {
        let (mut reader, mut render, heading) = state?;
        Some(match reader.next().await {
            Ok(event @ Event::Done(_)) => (render.frames(&heading, &event), None),
            Ok(event) => (render.frames(&heading, &event), Some((reader, render, heading))),
            Err(error) => (vec![openai::error(&error).to_string()], None),
        })
    });
    let frames = stream::iter(opening).chain(rest.flat_map(stream::iter));
    let events = frames.map(|frame| Ok::<_, Infallible>(sse::Event::default().data(frame)));
    // The header stops nginx from holding frames back.
    ([("x-accel-buffering", "no")], Sse::new(events).keep_alive(KeepAlive::new())).into_response()
}

fn cache_control(headers: &HeaderMap) -> CacheControl {
    let values = headers.get_all(header::CACHE_CONTROL).iter().filter_map(|value| value.to_str().ok());
    let directives =
        values.flat_map(|value| value.split(',')).map(|directive| match &*directive.trim().to_lowercase() {
            "no-store" => CacheControl::Avoid,
            "no-cache" | "max-age=0" => CacheControl::Refresh,
            _ => CacheControl::Use,
        });
    directives.max().unwrap_or(CacheControl::Use)
}

/// Reads `key=value,key=value`. A tag here replaces one of the same key from the body.
fn with_header_tags(mut tags: Tags, headers: &HeaderMap) -> Result<Tags, ApiError> {
    let invalid = |complaint: &str| ApiError::invalid(TAGS_HEADER, format!("the {TAGS_HEADER} header {complaint}"));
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
