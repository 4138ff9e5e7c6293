//! Asking an OpenAI-compatible server, and timing its stream.

use std::time::Duration;

use aloft_wire::upstream::{Stream, refusal};
use anyhow::{Context, Result, anyhow};
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{Client, Method, RequestBuilder, Response, redirect};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

use super::prompts;
use crate::outcome::Outcome;
use crate::traffic::RequestSpec;

const CONNECT_LIMIT: Duration = Duration::from_secs(10);
/// Shorter than the 5 s after which some servers close a connection.
const IDLE_LIMIT: Duration = Duration::from_secs(4);
const MAX_REPLY_BYTES: usize = 256 << 20;
const TRIAL_WORDS: [usize; 2] = [2, 22];
/// For each chunk. Fewer could be the bytes of one character.
const LUMPY_TOKENS: usize = 4;

#[derive(Debug, Clone)]
pub struct Target {
    /// As an OpenAI SDK would take it.
    pub url: String,
    pub key: Option<String>,
    /// `None` for the first that the server lists.
    pub model: Option<String>,
    /// Otherwise completions are used where the server has them.
    pub is_chat: bool,
    /// Without it, answers may be shorter than the traffic says.
    pub ignore_eos: bool,
    pub timeout: Duration,
}

pub struct Server {
    pub target: Target,
    pub model: String,
    client: Client,
    /// What its template or tokenizer adds to every prompt.
    added_tokens: f64,
    tokens_per_word: f64,
}

#[derive(Debug, Clone, Default)]
pub struct Measurement {
    pub outcome: Outcome,
    /// How late the generator was in sending it.
    pub lag: f64,
    /// The mean time between two chunks in the second half of the answer, when prompts that came with it are prefilled.
    pub usual_gap: f64,
    pub is_short: bool,
    /// Its chunks had several tokens each.
    pub is_lumpy: bool,
    /// The server's own words, for a request that failed.
    pub complaint: Option<String>,
}

/// A kind of failure, and what more is known of this one.
type Failure = (String, String);

impl Server {
    /// Fails unless a first request is answered.
    pub async fn connect(target: Target) -> Result<Self> {
        let mut server = Self {
            client: client(&target)?,
            model: target.model.clone().unwrap_or_default(),
            target,
            added_tokens: 0.0,
            tokens_per_word: 1.0,
        };
        if server.model.is_empty() {
            let models = server
                .fetch(server.request(Method::GET, "/models"))
                .await
                .context("cannot list the server's models")?;
            server.model =
                models["data"][0]["id"].as_str().context("the server lists no model; name one with --model")?.into();
        }
        let counted = match server.count_tokens().await {
            Err((kind, _)) if kind.starts_with("HTTP 40") && !server.target.is_chat => {
                server.target.is_chat = true;
                server.count_tokens().await
            }
            counted => counted,
        };
        let [short, long] = counted.map_err(|(kind, complaint)| {
            anyhow!("{} did not answer a first request for `{}`: {kind}: {complaint}", server.target.url, server.model)
        })?;
        let tokens_per_word = ((long - short) / (TRIAL_WORDS[1] - TRIAL_WORDS[0]) as f64).max(1.0);
        Ok(Self { tokens_per_word, added_tokens: (short - TRIAL_WORDS[0] as f64 * tokens_per_word).max(0.0), ..server })
    }

    /// What it makes of two prompts of known lengths.
    async fn count_tokens(&self) -> Result<[f64; 2], Failure> {
        let mut counts = [0.0; 2];
        for (count, input_tokens) in counts.iter_mut().zip(TRIAL_WORDS) {
            let Measurement { outcome, complaint, .. } = self
                .ask(&RequestSpec { input_tokens, output_tokens: 2, ..RequestSpec::default() }, Instant::now(), 0)
                .await;
            *count = outcome.error.zip(complaint).map_or(Ok(outcome.input_tokens as f64), Err)?;
        }
        Ok(counts)
    }

    /// `spec.due` counts from `origin`.
    pub async fn ask(&self, spec: &RequestSpec, origin: Instant, salt: u64) -> Measurement {
        let (path, mut body) = self.body(spec, salt);
        (body["stream"], body["stream_options"]) = (true.into(), json!({ "include_usage": true }));
        let request = self.request(Method::POST, path).body(body.to_string());
        let elapsed = || (origin.elapsed().as_secs_f64() - spec.due).max(0.0);
        let (lag, mut times, mut usage) = (elapsed(), Vec::new(), Value::Null);
        let stream = read_stream(request, |chunk| {
            times.extend(has_token(&chunk["choices"][0], times.is_empty()).then(elapsed));
            usage = if chunk["usage"].is_object() { chunk["usage"].clone() } else { usage.take() };
        });
        let late = |_| Err(("timeout".into(), format!("no whole answer within {:?}", self.target.timeout)));
        let (error, complaint) = timeout(self.target.timeout, stream).await.unwrap_or_else(late).err().unzip();

        let count = |path: &str| usage.pointer(path).and_then(Value::as_u64).map(|count| count.min(1 << 32) as usize);
        let usual_gap = match &times[times.len() / 2..] {
            later @ [first, .., last] => (last - first) / (later.len() - 1) as f64,
            _ => 0.0,
        };
        let outcome = Outcome {
            due: spec.due,
            first_token: times.first().copied().unwrap_or_else(elapsed),
            last_token: times.last().copied().unwrap_or_else(elapsed),
            input_tokens: count("/prompt_tokens").unwrap_or(spec.input_tokens),
            cached_tokens: count("/prompt_tokens_details/cached_tokens").unwrap_or(0),
            output_tokens: count("/completion_tokens").unwrap_or(times.len()),
            cost_usd: usage["cost"].as_f64(),
            error,
        };
        let is_short = complaint.is_none() && outcome.output_tokens < spec.output_tokens;
        let is_lumpy = outcome.output_tokens > LUMPY_TOKENS * times.len().max(1);
        Measurement { outcome, lag, usual_gap, is_short, is_lumpy, complaint }
    }

    /// It is sampled with no seed, so that no cache of answers can have it.
    pub fn body(&self, spec: &RequestSpec, salt: u64) -> (&'static str, Value) {
        let words = ((spec.input_tokens as f64 - self.added_tokens) / self.tokens_per_word).round().max(1.0) as usize;
        let (text, mut body) = (
            prompts::text(spec, words, self.tokens_per_word, salt),
            json!({ "model": self.model, "max_tokens": spec.output_tokens, "temperature": 1 }),
        );
        if self.target.ignore_eos {
            body["ignore_eos"] = true.into();
        }
        let (path, key, input) = match self.target.is_chat {
            true => ("/chat/completions", "messages", json!([{ "role": "user", "content": text }])),
            false => ("/completions", "prompt", text.into()),
        };
        body[key] = input;
        (path, body)
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("{}{path}", self.target.url))
    }

    pub async fn fetch(&self, request: RequestBuilder) -> Result<Value> {
        let whole = async { body_of(send(request.timeout(self.target.timeout)).await?).await };
        let body = whole.await.map_err(|(kind, complaint)| anyhow!("{}: {kind}: {complaint}", self.target.url))?;
        serde_json::from_slice(&body)
            .with_context(|| format!("{} answered with something other than JSON", self.target.url))
    }
}

/// A chunk that only names the role is none. One that only ends the answer is, if no text came before it.
fn has_token(choice: &Value, is_first: bool) -> bool {
    let delta = &choice["delta"];
    let texts = [&choice["text"], &delta["content"], &delta["reasoning_content"], &delta["reasoning"]];
    texts.iter().any(|text| text.as_str().is_some_and(|text| !text.is_empty()))
        || (is_first && choice["finish_reason"].is_string())
}

async fn read_stream(request: RequestBuilder, mut see: impl FnMut(&Value)) -> Result<(), Failure> {
    let (mut response, mut stream, mut chunks, mut bytes) = (send(request).await?, Stream::new(1), Vec::new(), 0);
    while bytes < MAX_REPLY_BYTES
        && let Some(more) = response.chunk().await.map_err(broken)?
    {
        bytes += more.len();
        stream.read(&more, &mut chunks).map_err(|error| ("error in the stream".to_owned(), error.message))?;
        chunks.drain(..).for_each(|chunk| see(&chunk));
    }
    stream
        .is_whole()
        .then_some(())
        .ok_or_else(|| ("unfinished stream".into(), "it ended with no `finish_reason`".into()))
}

async fn send(request: RequestBuilder) -> Result<Response, Failure> {
    // llama-server closes a connection after a stream without saying so, and the next request may already be on it.
    let response = match request.try_clone().expect("the body is not a stream").send().await {
        Err(error) if error.is_request() && !error.is_connect() => request.send().await,
        outcome => outcome,
    };
    let response = response.map_err(broken)?;
    let status = response.status().as_u16();
    if status < 300 {
        return Ok(response);
    }
    let body = body_of(response).await?;
    let error = serde_json::from_slice::<Value>(&body).unwrap_or_default();
    let code: String = error["error"]["code"].as_str().unwrap_or_default().chars().take(64).collect();
    let complaint = if status == 401 {
        "it wants a key, in OPENAI_API_KEY or --api-key".into()
    } else {
        refusal(400, &body).message
    };
    Err((format!("HTTP {status} {code}").trim_end().into(), complaint))
}

async fn body_of(mut response: Response) -> Result<Vec<u8>, Failure> {
    let mut body = Vec::new();
    while body.len() < MAX_REPLY_BYTES
        && let Some(more) = response.chunk().await.map_err(broken)?
    {
        body.extend(more);
    }
    Ok(body)
}

fn broken(error: reqwest::Error) -> Failure {
    let kind = if error.is_connect() { "cannot connect" } else { "connection lost" };
    (kind.into(), anyhow::Error::from(error.without_url()).root_cause().to_string())
}

fn client(target: &Target) -> Result<Client> {
    let mut headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
    // Prompts of random words make answers loop, and drafts of those would flatter the server.
    headers.insert("x-aloft-speculation", HeaderValue::from_static("off"));
    if let Some(key) = &target.key {
        let mut value =
            HeaderValue::try_from(format!("Bearer {}", key.trim())).context("the API key is not plain text")?;
        value.set_sensitive(true);
        headers.insert(AUTHORIZATION, value);
    }
    aloft_link::choose_tls_provider();
    let builder = Client::builder().default_headers(headers).redirect(redirect::Policy::none());
    let builder = builder.connect_timeout(CONNECT_LIMIT).pool_idle_timeout(IDLE_LIMIT).tcp_nodelay(true);
    Ok(if target.url.starts_with("http:") { builder.no_proxy().tls_certs_only([]) } else { builder }.build()?)
}
