//! Having a server count the tokens of a chat's prompt, where it can.

use std::time::Duration;

use aloft_registry::UpstreamKind;
use aloft_types::ApiError;
use aloft_wire::upstream::{refusal, text};
use serde_json::{Value, json};

use super::client::UpstreamClient;

/// For each call. Past it, the count is an estimate.
const COUNT_LIMIT: Duration = Duration::from_secs(10);

pub enum Uncounted {
    /// The server has no route for it.
    Never,
    NotNow,
    /// The prompt is at fault.
    Refused(ApiError),
}

impl UpstreamClient {
    pub(super) async fn count_tokens(
        &self,
        server: usize,
        kind: UpstreamKind,
        prompt: &Value,
    ) -> Result<usize, Uncounted> {
        if kind != UpstreamKind::LlamaServer {
            let reply = self.call(server, "/tokenize", prompt).await?;
            if let Some(count) = reply["count"].as_u64() {
                return Ok(count as usize);
            }
            // llama-server has the route too, but finds nothing to tokenize in `messages`.
            if reply["tokens"] != json!([]) {
                return Err(Uncounted::Never);
            }
        }
        let rendered = self.call(server, "/apply-template", prompt).await?;
        let content = rendered["prompt"].as_str().ok_or(Uncounted::Never)?;
        let body = json!({ "model": prompt["model"], "content": content, "add_special": true });
        let reply = self.call(server, "/tokenize", &body).await?;
        reply["tokens"].as_array().map(Vec::len).ok_or(Uncounted::Never)
    }

    pub(super) async fn call(&self, server: usize, path: &str, body: &Value) -> Result<Value, Uncounted> {
        match self.exchange_at_root(server, path, text(body), COUNT_LIMIT).await {
            Ok((200, reply)) => serde_json::from_slice(&reply).map_err(|_| Uncounted::Never),
            Ok((400, reply)) => Err(Uncounted::Refused(self.redact(refusal(400, &reply)))),
            Ok((300..400 | 401..=405 | 501, _)) => Err(Uncounted::Never),
            _ => Err(Uncounted::NotNow),
        }
    }
}
