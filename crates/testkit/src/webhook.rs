//! A Slack-style webhook on loopback.

use std::io::Write;
use std::net::TcpListener;
use std::sync::Arc;

use parking_lot::Mutex;

pub struct Webhook {
    pub url: String,
    texts: Arc<Mutex<Vec<String>>>,
}

impl Webhook {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let webhook = Self { url: format!("http://{}/hook", listener.local_addr().unwrap()), texts: Arc::default() };
        let texts = Arc::clone(&webhook.texts);
        std::thread::spawn(move || {
            for mut socket in listener.incoming().flatten() {
                let (_, body) = crate::upstream::read_request(&socket);
                texts.lock().push(body["text"].as_str().unwrap().to_owned());
                let _ = socket.write_all(b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 2\r\n\r\nok");
            }
        });
        webhook
    }

    /// Waits for at least `count` messages, and returns all so far.
    pub fn texts(&self, count: usize) -> Vec<String> {
        crate::eventually(|| Some(self.texts.lock().clone()).filter(|texts| texts.len() >= count))
    }
}
