//! Finding out, with a small real request, whether a server answers for a model and what kind of work it does.

use std::time::Duration;

use aloft_types::{ApiError, ErrorKind};
use aloft_wire::Endpoint;
use aloft_wire::upstream::{Outgoing, is_unknown_model};
use serde_json::{Value, json};

use super::client::{UpstreamClient, is_out_of_reach};

/// Some hosts refuse a smaller cap.
const TRIAL_TOKENS: usize = 16;
/// Of a server's models, in an error.
const MAX_NAMED: usize = 20;

impl UpstreamClient {
    /// The first endpoint at which the server answers for the model, starting with the one `expected`. `None` if it has
    /// the model, but is too busy for a trial or will not take one so plain. An error is a sentence about the server.
    /// `limit` is for each request.
    pub async fn trial(
        &self,
        settings: &aloft_registry::Upstream,
        server: usize,
        expected: Option<Endpoint>,
        limit: Duration,
    ) -> Result<Option<Endpoint>, String> {
        let aloft_registry::Upstream { model, urls, .. } = settings;
        let failure = |error: &ApiError| {
            let verb = if error.kind.allows_fallback() { "" } else { "answered: " };
            format!("a trial request for `{model}` failed, because {} {verb}{error}", urls[server])
        };
        let mut errors: Vec<ApiError> = Vec::new();
        let mut requests = requests();
        requests.sort_by_key(|(endpoint, _)| Some(*endpoint) != expected);
        for (endpoint, body) in requests {
            let request = Outgoing::new(endpoint, model, body).map_err(|error| error.message)?;
            match self.ask(server, request, limit).await {
                Ok(_) => return Ok(Some(endpoint)),
                Err(error) if error.kind == ErrorKind::UpstreamBusy => return Ok(None),
                Err(error) if is_out_of_reach(&error) => return Err(failure(&error)),
                Err(error) => errors.push(error),
            }
        }

        let listed = self.models(server).await.unwrap_or_default();
        let is_listed = listed.contains(model);
        let error = errors.iter().find(|error| is_unknown_model(error)).unwrap_or(&errors[0]);
        let is_refusal = !error.kind.allows_fallback();
        if is_refusal && is_listed && !is_unknown_model(error) {
            return Ok(None);
        }
        let mut problem = failure(error);
        if !is_listed && !listed.is_empty() {
            let more = if listed.len() > MAX_NAMED { ", and more" } else { "" };
            problem += &format!("; its models are {}{more}", listed[..listed.len().min(MAX_NAMED)].join(", "));
        }
        Err(problem)
    }
}

fn requests() -> [(Endpoint, Value); 4] {
    [
        (Endpoint::Chat, json!({ "messages": [{ "role": "user", "content": "Say OK." }], "max_tokens": TRIAL_TOKENS })),
        (Endpoint::Completions, json!({ "prompt": "One, two,", "max_tokens": TRIAL_TOKENS })),
        (Endpoint::Embeddings, json!({ "input": "A trial." })),
        (Endpoint::Rerank, json!({ "query": "A trial.", "documents": ["A trial."] })),
    ]
}
