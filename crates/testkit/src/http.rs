//! A blocking client for a server on loopback.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use serde_json::{Value, json};
use ureq::http::{HeaderMap, Request};

#[derive(Clone)]
pub struct Client {
    pub address: SocketAddr,
    headers: Vec<(String, String)>,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
}

/// A reply whose headers have come, and whose body is still to be read.
pub struct Pending(ureq::http::Response<ureq::Body>);

impl Client {
    pub fn new(address: SocketAddr) -> Self {
        Self { address, headers: Vec::new() }
    }

    pub fn with_header(&self, name: &str, value: &str) -> Self {
        Self { headers: [&self.headers[..], &[(name.into(), value.into())]].concat(), ..*self }
    }

    pub fn with_key(&self, key: &str) -> Self {
        self.with_header("authorization", &format!("Bearer {key}"))
    }

    pub fn get(&self, path: &str) -> Reply {
        self.send("GET", path, b"").finish()
    }

    pub fn post(&self, path: &str, body: &Value) -> Reply {
        self.begin(path, body).finish()
    }

    pub fn begin(&self, path: &str, body: &Value) -> Pending {
        self.send("POST", path, body.to_string().as_bytes())
    }

    pub fn send(&self, method: &str, path: &str, body: &[u8]) -> Pending {
        self.try_send(method, path, body).unwrap()
    }

    /// `None` if the connection is refused or cut.
    pub fn try_post(&self, path: &str, body: &Value) -> Option<Reply> {
        self.try_send("POST", path, body.to_string().as_bytes()).and_then(Pending::try_finish).ok()
    }

    fn try_send(&self, method: &str, path: &str, body: &[u8]) -> Result<Pending, ureq::Error> {
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
        let agent: ureq::Agent = config.timeout_global(Some(Duration::from_secs(300))).build().into();
        let request = Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        let request = self.headers.iter().fold(request, |request, (name, value)| request.header(name, value));
        let sent =
            if body.is_empty() { agent.run(request.body(()).unwrap()) } else { agent.run(request.body(body).unwrap()) };
        sent.map(Pending)
    }

    pub fn delete(&self, path: &str) -> Reply {
        self.send("DELETE", path, b"").finish()
    }

    pub fn upload(&self, content: &[u8]) -> Reply {
        let part = |name: &str| format!("--edge\r\ncontent-disposition: form-data; name={name}\r\n\r\n");
        let head = part("\"purpose\"") + "batch\r\n" + &part("\"file\"; filename=\"in.jsonl\"");
        let form = [head.as_bytes(), content, b"\r\n--edge--\r\n"].concat();
        self.with_header("content-type", "multipart/form-data; boundary=edge").send("POST", "/v1/files", &form).finish()
    }

    /// Uploads `content`, makes a batch of it, and returns the batch's path.
    #[track_caller]
    pub fn start_batch(&self, endpoint: &str, window: &str, content: &str) -> String {
        let file = self.upload(content.as_bytes()).ok();
        let order = json!({ "input_file_id": file["id"], "endpoint": endpoint, "completion_window": window });
        format!("/v1/batches/{}", self.post("/v1/batches", &order).ok()["id"].as_str().unwrap())
    }

    /// Waits for a batch to end, and returns it with the lines of its output file and its error file.
    pub fn batch_outcome(&self, path: &str) -> (Value, Vec<Value>, Vec<Value>) {
        let has_ended =
            |batch: &Value| ["completed", "failed", "expired", "cancelled"].iter().any(|end| batch["status"] == *end);
        let batch = crate::eventually(|| Some(self.get(path).ok()).filter(has_ended));
        let [output, errors] = ["output_file_id", "error_file_id"].map(|key| {
            let content = batch[key].as_str().map(|id| self.get(&format!("/v1/files/{id}/content")).body);
            content.unwrap_or_default().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
        });
        (batch, output, errors)
    }

    /// Posts and reads nothing. Dropping the socket hangs up.
    pub fn post_and_hold(&self, path: &str, body: &Value) -> TcpStream {
        let (mut socket, body) = (TcpStream::connect(self.address).unwrap(), body.to_string());
        write!(socket, "POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {}\r\n\r\n{body}", body.len())
            .unwrap();
        socket
    }
}

impl Pending {
    pub fn finish(self) -> Reply {
        self.try_finish().unwrap()
    }

    fn try_finish(self) -> Result<Reply, ureq::Error> {
        let (head, mut body) = self.0.into_parts();
        Ok(Reply { status: head.status.as_u16(), headers: head.headers, body: body.with_config().read_to_string()? })
    }
}

impl Reply {
    #[track_caller]
    pub fn header(&self, name: &str) -> &str {
        self.headers[name].to_str().unwrap()
    }

    #[track_caller]
    pub fn ok(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }

    /// Checks the status, the code and OpenAI's shape, and returns the `error` object.
    #[track_caller]
    pub fn error(&self, status: u16, code: &str) -> Value {
        let error = serde_json::from_str::<Value>(&self.body).unwrap()["error"].take();
        assert_eq!((self.status, error["code"].as_str()), (status, Some(code)), "{}", self.body);
        assert!(error["message"].is_string() && error["type"].is_string() && error.get("param").is_some());
        error
    }

    /// Every `data:` frame of a stream.
    #[track_caller]
    pub fn frames(&self) -> Vec<&str> {
        assert_eq!((self.status, self.header("content-type")), (200, "text/event-stream"), "{}", self.body);
        self.body.split_terminator("\n\n").filter_map(|frame| frame.strip_prefix("data: ")).collect()
    }

    /// The data of a stream whose events are named, each for its `type`.
    #[track_caller]
    pub fn events(&self) -> Vec<Value> {
        assert_eq!((self.status, self.header("content-type")), (200, "text/event-stream"), "{}", self.body);
        let event = |frame: &str| {
            let (name, data) = frame.strip_prefix("event: ")?.split_once("\ndata: ").unwrap();
            Some(serde_json::from_str::<Value>(data).unwrap()).inspect(|data| assert_eq!(data["type"], name))
        };
        self.body.split_terminator("\n\n").filter_map(event).collect()
    }

    /// The chunks of a stream that ended properly.
    #[track_caller]
    pub fn chunks(&self) -> Vec<Value> {
        let mut frames = self.frames();
        assert_eq!(frames.pop(), Some("[DONE]"));
        frames.into_iter().map(|frame| serde_json::from_str(frame).unwrap()).collect()
    }

    /// The text of each choice, from either endpoint, streamed or not.
    #[track_caller]
    pub fn texts(&self) -> Vec<String> {
        let bodies = if self.body.starts_with("data:") { self.chunks() } else { vec![self.ok()] };
        let mut texts = Vec::new();
        for choice in bodies.iter().flat_map(|body| body["choices"].as_array().unwrap()) {
            let index = choice["index"].as_u64().unwrap() as usize;
            texts.resize(texts.len().max(index + 1), String::new());
            let text = [&choice["text"], &choice["message"]["content"], &choice["delta"]["content"]];
            texts[index].extend(text.into_iter().filter_map(Value::as_str));
        }
        texts
    }
}

/// A batch's input, in which each body's `custom_id` is its number.
pub fn batch_input(endpoint: &str, bodies: impl IntoIterator<Item = Value>) -> String {
    let line = |(number, body): (usize, _)| json!({ "custom_id": number.to_string(), "method": "POST", "url": endpoint, "body": body });
    bodies.into_iter().enumerate().map(|numbered| format!("{}\n", line(numbered))).collect()
}
