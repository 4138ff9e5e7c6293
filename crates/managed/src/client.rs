//! HTTP to an engine.

use std::error::Error;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::Duration;

use aloft_types::protocol::Ending;
use reqwest::header::CONTENT_TYPE;
use reqwest::{ClientBuilder, RequestBuilder, Response, redirect};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::progress::JobId;

const QUERY_LIMIT: Duration = Duration::from_secs(10);
const BACKLOG_PAUSE: Duration = Duration::from_millis(5);
/// Of a whole reply, or of one event of a stream. It is well within what the link to the gateway carries.
const MAX_REPLY_BYTES: usize = 128 << 20;
const MAX_QUOTED_CHARACTERS: usize = 2_000;

pub struct Client {
    http: reqwest::Client,
    origin: String,
}

/// The JSON events of one response. Dropping it hangs up, which makes the engine abort the request.
pub struct Events {
    response: Response,
    pending: Vec<u8>,
    /// How much of that has been read.
    start: usize,
}

impl Client {
    pub fn over_socket(path: &Path) -> Result<Self, String> {
        Self::new(reqwest::Client::builder().unix_socket(path), "http://localhost".into())
    }

    pub fn new(builder: ClientBuilder, origin: String) -> Result<Self, String> {
        aloft_link::choose_tls_provider();
        // A local connection is cheap, and an idle one ties up one of llama-server's threads.
        let builder =
            builder.no_proxy().redirect(redirect::Policy::none()).tls_certs_only([]).pool_max_idle_per_host(0);
        Ok(Self { http: builder.build().map_err(|error| cause(&error))?, origin })
    }

    /// `None` unless it answers with success. A reply that is not JSON is null.
    pub async fn get(&self, path: &str) -> Option<Value> {
        let response = self.http.get(format!("{}{path}", self.origin)).timeout(QUERY_LIMIT).send().await.ok()?;
        let body = read_whole(response.error_for_status().ok()?).await.ok()?;
        Some(serde_json::from_slice(&body).unwrap_or_default())
    }

    /// Whether it has stopped listening, or says that it is unhealthy. A slow answer shows neither.
    pub async fn is_down(&self) -> bool {
        match self.http.get(format!("{}/health", self.origin)).timeout(QUERY_LIMIT).send().await {
            Ok(response) => response.status().is_server_error(),
            Err(error) => !error.is_timeout() && !is_backlog_full(&error),
        }
    }

    pub async fn post(&self, path: &str, job: JobId, body: &Value) -> Result<Value, Ending> {
        let body = read_whole(self.send(path, job, body).await?).await?;
        serde_json::from_slice(&body).map_err(|_| fault("it answered with something other than JSON"))
    }

    /// For a route whose reply says nothing more than its status does.
    pub async fn tell(&self, path: &str, job: JobId, body: &Value) -> Result<(), Ending> {
        self.send(path, job, body).await.map(drop)
    }

    pub async fn stream(&self, path: &str, job: JobId, body: &Value) -> Result<Events, Ending> {
        Ok(Events { response: self.send(path, job, body).await?, pending: Vec::new(), start: 0 })
    }

    async fn send(&self, path: &str, job: JobId, body: &Value) -> Result<Response, Ending> {
        let request = self.http.post(format!("{}{path}", self.origin)).header(CONTENT_TYPE, "application/json");
        let request = request.header("x-request-id", format!("aloft-{job}")).body(body.to_string());
        let response = send_when_accepted(request).await.map_err(broken)?;
        match response.status().as_u16() {
            200 => Ok(response),
            status => Err(failure(status, &String::from_utf8_lossy(&read_whole(response).await?))),
        }
    }
}

impl Events {
    /// `None` at the stream's end. An error that the engine sends inside the stream is an error here.
    pub async fn next(&mut self) -> Result<Option<Value>, Ending> {
        loop {
            while let Some(length) = self.pending[self.start..].iter().position(|&byte| byte == b'\n') {
                let line = &self.pending[self.start..self.start + length];
                self.start += length + 1;
                match line.strip_prefix(b"data:").or(line.strip_prefix(b"error:")).map(<[u8]>::trim_ascii) {
                    None | Some(b"") => {}
                    Some(b"[DONE]") => return Ok(None),
                    Some(data) => return event(data).map(Some),
                }
            }
            self.pending.drain(..std::mem::take(&mut self.start));
            if !read_more(&mut self.response, &mut self.pending).await? {
                return Ok(None);
            }
        }
    }
}

/// Something wrong with the engine, which another attempt may escape.
pub fn fault(problem: impl Into<String>) -> Ending {
    Ending::ReplicaFault(problem.into())
}

fn event(data: &[u8]) -> Result<Value, Ending> {
    let event = serde_json::from_slice(data).ok().filter(Value::is_object);
    let event = event.ok_or_else(|| fault("it sent an event that is not a JSON object"))?;
    if event["error"].is_null() {
        return Ok(event);
    }
    let status = event["error"]["code"].as_u64().and_then(|code| u16::try_from(code).ok());
    Err(failure(status.unwrap_or(500), &event.to_string()))
}

fn failure(status: u16, body: &str) -> Ending {
    let body: String = body.chars().take(MAX_QUOTED_CHARACTERS).collect();
    match status {
        400 | 413 | 415 | 422 | 501 => Ending::Refused { status, body },
        // It has no such route for this model.
        404 => Ending::Refused { status: 400, body },
        _ => fault(format!("it answered {status}: {body}")),
    }
}

/// Waits up to [`QUERY_LIMIT`] for room in the listener's backlog.
async fn send_when_accepted(request: RequestBuilder) -> reqwest::Result<Response> {
    let deadline = Instant::now() + QUERY_LIMIT;
    loop {
        match request.try_clone().expect("the body is not a stream").send().await {
            Err(error) if is_backlog_full(&error) && Instant::now() < deadline => sleep(BACKLOG_PAUSE).await,
            outcome => return outcome,
        }
    }
}

/// A Unix socket refuses a connection at once when its backlog is full, where TCP would wait.
fn is_backlog_full(error: &reqwest::Error) -> bool {
    let mut causes = std::iter::successors(error.source(), |&error| error.source());
    error.is_connect() && causes.any(|cause| cause.downcast_ref().map(io::Error::kind) == Some(ErrorKind::WouldBlock))
}

async fn read_whole(mut response: Response) -> Result<Vec<u8>, Ending> {
    let mut body = Vec::new();
    while read_more(&mut response, &mut body).await? {}
    Ok(body)
}

/// False at the end.
async fn read_more(response: &mut Response, bytes: &mut Vec<u8>) -> Result<bool, Ending> {
    let Some(more) = response.chunk().await.map_err(broken)? else { return Ok(false) };
    if bytes.len() + more.len() > MAX_REPLY_BYTES {
        let body = format!("the reply would be over {} MiB; send less at once", MAX_REPLY_BYTES >> 20);
        return Err(Ending::Refused { status: 400, body });
    }
    bytes.extend(more);
    Ok(true)
}

fn broken(error: reqwest::Error) -> Ending {
    fault(format!("its connection broke: {}", cause(&error)))
}

fn cause(error: &(dyn Error + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), cause)
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::UnixSocket;

    use super::*;

    #[tokio::test]
    async fn a_burst_that_fills_an_engines_backlog_waits_its_turn() {
        let folder = tempfile::tempdir().unwrap();
        let (socket, path) = (UnixSocket::new_stream().unwrap(), folder.path().join("engine"));
        socket.bind(&path).unwrap();
        let listener = socket.listen(1).unwrap();
        tokio::spawn(async move {
            loop {
                let (mut stream, _) = listener.accept().await.unwrap();
                while stream.read_u8().await.unwrap() != b'}' {}
                stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 1\r\n\r\n7").await.unwrap();
            }
        });
        let (client, body) = (Client::over_socket(&path).unwrap(), serde_json::json!({}));
        let replies = join_all((0..20).map(|job| client.post("/", job, &body))).await;
        assert_eq!(replies, vec![Ok(7.into()); 20]);
    }
}
