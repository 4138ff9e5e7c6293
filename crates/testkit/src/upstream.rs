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
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let upstream = Self { url: format!("http://{}/v1", listener.local_addr().unwrap()), state: Arc::default() };
        upstream.behave(behaviour);
        let serving = upstream.clone();
        std::thread::spawn(move || {
            for (socket, serving) in listener.incoming().flatten().zip(std::iter::repeat(serving)) {
                std::thread::spawn(move || serving.answer(&socket));
            }
        });
        upstream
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

    fn answer(&self, mut socket: &TcpStream) {
        let (head, request) = read_request(socket);
        let (behaviour, is_stream) = (self.state.lock().behaviour, request["stream"] == true);
        self.state.lock().requests.push((head, request));
        let usage = json!({ "prompt_tokens": 1_000, "completion_tokens": 500 });
        let chunk = |text: &str, finish: Option<&str>| json!({ "choices": [{ "index": 0, "delta": { "content": text }, "finish_reason": finish }] });
        let frames =
            [chunk("Hel", None), chunk("lo", Some("stop")), json!({ "choices": [], "usage": usage, "timings": 7 })];
        let frames = frames.map(|frame| format!("data: {frame}\n\n"));
        let choice =
            json!({ "index": 0, "message": { "role": "assistant", "content": "Hello" }, "finish_reason": "stop" });
        let (status, kind, body) = match behaviour {
            Behaviour::Answers if is_stream => (200, "text/event-stream", frames.concat() + "data: [DONE]\n\n"),
            Behaviour::Answers => {
                (200, "application/json", json!({ "choices": [choice], "usage": usage, "timings": 7 }).to_string())
            }
            Behaviour::Refuses(status) => {
                (status, "application/json", json!({ "error": { "message": "no thanks", "param": "n" } }).to_string())
            }
            Behaviour::Closes(count) | Behaviour::Stalls(count) => (200, "text/event-stream", frames[..count].concat()),
        };
        let _ = write!(socket, "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-type: {kind}\r\n\r\n{body}");
        if matches!(behaviour, Behaviour::Stalls(_)) {
            let _ = socket.read(&mut [0]);
            self.state.lock().hang_ups += 1;
        }
    }
}

/// Its head, and its JSON body.
pub(crate) fn read_request(socket: &TcpStream) -> (String, Value) {
    let mut reader = BufReader::new(socket);
    let head: Vec<_> = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: "));
    let body = length.map(|length| serde_json::from_reader(reader.take(length.parse().unwrap())).unwrap());
    (head.join("\n"), body.unwrap_or_default())
}
