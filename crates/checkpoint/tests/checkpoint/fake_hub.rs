//! A model hub on loopback. Like the real one, it redirects small files within itself and large
//! ones to another address.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use sha2::{Digest, Sha256};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Default)]
pub struct State {
    /// Each connection is cut after this many bytes of weights.
    pub bytes_per_connection: Option<usize>,
    /// No byte of the weights past this offset is sent.
    pub stall_at: Option<usize>,
    pub ignore_ranges: bool,
    pub corrupt: bool,
    pub required_token: Option<&'static str>,
    /// So many requests of this method get 429, with these headers.
    pub limited: Option<(usize, &'static str, &'static str)>,
    /// Every request is sent on to this endpoint, as some mirrors do.
    pub moved_to: Option<String>,
    pub requests: usize,
    pub requests_with_token: usize,
    pub weight_bytes_sent: usize,
}

pub struct FakeHub {
    pub endpoint: String,
    pub state: Arc<Mutex<State>>,
}

impl FakeHub {
    pub fn serving(folder: &Path) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Self { endpoint: format!("http://{}", listener.local_addr().unwrap()), state: Arc::default() };
        let (folder, endpoint, state) = (folder.to_owned(), hub.endpoint.clone(), Arc::clone(&hub.state));
        std::thread::spawn(move || {
            listener.incoming().flatten().for_each(|socket| answer(socket, &folder, &endpoint, &mut state.lock()))
        });
        hub
    }
}

fn answer(mut socket: TcpStream, folder: &Path, endpoint: &str, state: &mut State) {
    let lines: Vec<String> =
        BufReader::new(&socket).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| lines.iter().find_map(|line| line.strip_prefix(name));
    let [method, path, _] = lines[0].split(' ').collect::<Vec<_>>()[..] else { panic!("{lines:?}") };
    let name = path.rsplit('/').next().unwrap();
    let mut reply = |status: u16, headers: &str, length: usize, body: &[u8]| {
        let head = format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {length}\r\n{headers}\r\n");
        let _ = socket.write_all(&[head.as_bytes(), if method == "HEAD" { &[] } else { body }].concat());
    };

    state.requests += 1;
    state.requests_with_token += usize::from(header("authorization: ").is_some());
    if let Some((left @ 1.., _, headers)) = state.limited.as_mut().filter(|limited| limited.1 == method) {
        *left -= 1;
        return reply(429, headers, 0, b"");
    } else if let Some(other) = &state.moved_to {
        return reply(308, &format!("location: {other}{path}\r\n"), 0, b"");
    }
    if state.required_token.is_some_and(|token| header("authorization: Bearer ") != Some(token)) {
        return reply(401, "", 0, b"");
    }
    let Ok(mut content) = std::fs::read(folder.join(name)) else { return reply(404, "", 0, b"") };
    let hash: String = Sha256::digest(&content).iter().map(|byte| format!("{byte:02x}")).collect();
    match (name.ends_with(".safetensors"), path.starts_with("/stored/")) {
        (false, false) => reply(307, &format!("location: /stored/{name}\r\n"), 0, b""),
        (false, true) => {
            reply(200, &format!("x-repo-commit: {COMMIT}\r\netag: W/\"{}\"\r\n", &hash[..40]), content.len(), &content)
        }
        (true, false) => {
            let linked =
                format!("x-repo-commit: {COMMIT}\r\nx-linked-etag: \"{hash}\"\r\nx-linked-size: {}", content.len());
            reply(302, &format!("location: {endpoint}/stored/{name}\r\n{linked}\r\n"), 0, b"");
        }
        (true, true) => {
            *content.last_mut().unwrap() ^= u8::from(state.corrupt);
            let range = header("range: bytes=").filter(|_| !state.ignore_ranges);
            let start: usize = range.map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
            let ends = [state.bytes_per_connection.map(|bytes| start + bytes), state.stall_at];
            let end = ends.into_iter().flatten().fold(content.len(), usize::min);
            state.weight_bytes_sent += end - start;
            reply(if range.is_some() { 206 } else { 200 }, "", content.len() - start, &content[start..end]);
        }
    }
}
