//! An OpenAI-compatible server on loopback, that answers as it is told to.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};

#[derive(Clone)]
pub struct FakeUpstream {
    pub url: String,
    state: Arc<Mutex<State>>,
}

/// One request, and the means to answer it.
pub struct Exchange<'a> {
    /// Without its query.
    pub path: &'a str,
    pub head: &'a str,
    pub body: &'a Value,
    socket: &'a TcpStream,
}

#[derive(Default)]
struct State {
    behaviour: Behaviour,
    /// The head and the body of each request.
    requests: Vec<(String, Value)>,
    hang_ups: usize,
}

#[derive(Clone, Copy, Default)]
pub enum Behaviour {
    /// Says "Hello" in two chunks, for 1,000 tokens in and 500 out.
    #[default]
    Answers,
    Refuses(u16),
    /// Sends this many chunks, and closes cleanly.
    Closes(usize),
    /// Sends this many chunks, and waits for a hang-up.
    Stalls(usize),
}

impl FakeUpstream {
    pub fn start(behaviour: Behaviour) -> Self {
        let upstream = Self::listen(Self::act);
        upstream.behave(behaviour);
        upstream
    }

    /// `script` answers each request, on a thread of its own.
    pub fn scripted(script: impl Fn(&Exchange<'_>) + Send + Sync + 'static) -> Self {
        Self::listen(move |_, exchange| script(exchange))
    }

    pub fn behave(&self, behaviour: Behaviour) {
        self.state.lock().behaviour = behaviour;
    }

    pub fn requests(&self) -> Vec<(String, Value)> {
        self.state.lock().requests.clone()
    }

    pub fn hang_ups(&self) -> usize {
        self.state.lock().hang_ups
    }

    fn listen(answer: impl Fn(&Self, &Exchange<'_>) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let upstream = Self { url: format!("http://{}/v1", listener.local_addr().unwrap()), state: Arc::default() };
        let shared = (upstream.clone(), Arc::new(answer));
        std::thread::spawn(move || {
            for (socket, (serving, answer)) in listener.incoming().flatten().zip(std::iter::repeat(shared)) {
                std::thread::spawn(move || {
                    let (head, body) = read_request(&socket);
                    serving.state.lock().requests.push((head.clone(), body.clone()));
                    let path = head.split([' ', '?']).nth(1).unwrap_or_default();
                    answer(&serving, &Exchange { path, head: &head, body: &body, socket: &socket });
                });
            }
        });
        upstream
    }

    fn act(&self, exchange: &Exchange<'_>) {
        let behaviour = self.state.lock().behaviour;
        match behaviour {
            Behaviour::Answers => exchange.hello(),
            Behaviour::Refuses(status) => {
                exchange.json(status, &json!({ "error": { "message": "no thanks", "param": "n" } }));
            }
            Behaviour::Closes(count) | Behaviour::Stalls(count) => {
                exchange.begin_stream();
                exchange.chunks(&hello_chunks()[..count]);
            }
        }
        if matches!(behaviour, Behaviour::Stalls(_)) {
            let _ = { exchange.socket }.read(&mut [0]);
            self.state.lock().hang_ups += 1;
        }
    }
}

impl Exchange<'_> {
    pub fn is_stream(&self) -> bool {
        self.body["stream"] == true
    }

    /// As [`Behaviour::Answers`].
    pub fn hello(&self) {
        if self.is_stream() {
            return self.stream(&hello_chunks());
        }
        let mut reply = completion(json!({ "content": "Hello" }), "stop");
        reply["timings"] = 7.into();
        self.json(200, &reply);
    }

    pub fn json(&self, status: u16, body: &Value) {
        self.begin(status, "content-type: application/json");
        self.write(&body.to_string());
    }

    pub fn refuse(&self, status: u16, message: &str) {
        self.json(status, &json!({ "error": { "message": message } }));
    }

    pub fn list_models(&self, ids: &[&str]) {
        self.json(200, &json!({ "data": ids.iter().map(|id| json!({ "id": id })).collect::<Value>() }));
    }

    /// A whole stream, with its `[DONE]`.
    pub fn stream(&self, chunks: &[Value]) {
        self.begin_stream();
        self.chunks(chunks);
        self.write("data: [DONE]\n\n");
    }

    pub fn begin_stream(&self) {
        self.begin(200, "content-type: text/event-stream");
    }

    pub fn begin(&self, status: u16, header: &str) {
        self.write(&format!("HTTP/1.1 {status} X\r\nconnection: close\r\n{header}\r\n\r\n"));
    }

    pub fn chunks(&self, chunks: &[Value]) {
        self.write(&chunks.iter().map(|chunk| format!("data: {chunk}\n\n")).collect::<String>());
    }

    /// False once the client has hung up.
    pub fn write(&self, text: &str) -> bool {
        { self.socket }.write_all(text.as_bytes()).is_ok()
    }
}

/// Of a streamed chat completion.
pub fn chunk(delta: Value, finish_reason: Option<&str>) -> Value {
    json!({ "choices": [{ "index": 0, "delta": delta, "finish_reason": finish_reason }] })
}

/// A whole chat completion, for 1,000 tokens in and 500 out.
pub fn completion(message: Value, finish_reason: &str) -> Value {
    let message = crate::tiny::merged(json!({ "role": "assistant" }), &message);
    json!({ "choices": [{ "index": 0, "message": message, "finish_reason": finish_reason }], "usage": usage() })
}

fn hello_chunks() -> [Value; 3] {
    let end = json!({ "choices": [], "usage": usage(), "timings": 7 });
    [chunk(json!({ "content": "Hel" }), None), chunk(json!({ "content": "lo" }), Some("stop")), end]
}

fn usage() -> Value {
    json!({ "prompt_tokens": 1_000, "completion_tokens": 500 })
}

/// Its head, and its JSON body.
pub(crate) fn read_request(socket: &TcpStream) -> (String, Value) {
    let mut reader = BufReader::new(socket);
    let head: Vec<_> = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: "));
    let body = length.map(|length| serde_json::from_reader(reader.take(length.parse().unwrap())).unwrap());
    (head.join("\n"), body.unwrap_or_default())
}
