//! `/v1/chat/completions` and `/v1/completions`.

use std::convert::Infallible;

use aloft_types::{Answer, ApiError, Event};
use aloft_wire::openai::{self, Call, Endpoint, Reply};
use axum::extract::{Request, State};
use axum::http::{HeaderMap, header};
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};

use super::layers::RequestId;
use super::{App, Failure};
use crate::cache::CacheControl;
use crate::record::Record;
use crate::transcript::Reader;

pub async fn handle(endpoint: Endpoint, State(app): State<App>, mut request: Request) -> Result<Response, Failure> {
    let RequestId(id) = request.extensions_mut().remove().unwrap_or_default();
    let record = Record::new(id);
    Ok(respond(endpoint, &app, request, &record).await.inspect_err(|error| record.note_failure(error))?)
}

async fn respond(endpoint: Endpoint, app: &App, request: Request, record: &Record) -> Result<Response, ApiError> {
    let control = cache_control(request.headers());
    let catalog = app.gateway.catalog().await?;
    let call = Call::parse(endpoint, &app.bodies.read(request.into_body()).await?)?;
    let model = catalog.find(&call.model)?;
    record.note(|facts| (facts.model, facts.worker) = (Some(model.name().to_owned()), Some(model.worker.id.clone())));

    let now = jiff::Timestamp::now().as_second();
    let reply = Reply::new(&call, record.request_id(), now, model.name(), &model.fingerprint);
    let (mut reader, cache) = app.gateway.answer(model, call.request, control, record);
    reader.accepted().await?;
    let body = if call.stream { streamed(reader, reply) } else { whole(reader, &reply).await? };
    Ok(([("x-aloft-cache", cache.name()), ("x-aloft-worker", &model.worker.id)], body).into_response())
}

async fn whole(mut reader: Reader, reply: &Reply) -> Result<Response, ApiError> {
    let mut answer = Answer::default();
    loop {
        let event = reader.next().await?;
        let done = matches!(event, Event::Done(_));
        answer.absorb(event);
        if done {
            return Ok(([(header::CONTENT_TYPE, "application/json")], reply.whole(&answer)).into_response());
        }
    }
}

/// A stream that fails ends in an error frame, with no `[DONE]` to make it look finished.
fn streamed(reader: Reader, reply: Reply) -> Response {
    let opening = reply.opening_frames();
    let rest = stream::unfold(Some((reader, reply)), |state| async {
        let (mut reader, reply) = state?;
        Some(match reader.next().await {
            Ok(event @ Event::Done(_)) => (reply.frames(&event), None),
            Ok(event) => (reply.frames(&event), Some((reader, reply))),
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
