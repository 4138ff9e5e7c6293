//! OpenAI's Batch: the request that makes one, the lines of its input, and those of its output.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use aloft_types::{ApiError, Tags};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::envelope::MAX_MODEL_NAME_BYTES;
use crate::field::{self, Field};
use crate::{Endpoint, Envelope, openai, tags};

pub const MAX_LINES: usize = 50_000;
/// How long a file may be asked to be kept.
pub const KEEP_SECONDS: RangeInclusive<u64> = 3_600..=30 * 86_400;
const ENDPOINTS: [Endpoint; 4] = [Endpoint::Chat, Endpoint::Completions, Endpoint::Embeddings, Endpoint::Responses];
const WINDOW_SECONDS: RangeInclusive<u64> = 1..=7 * 86_400;
const MAX_CUSTOM_ID_BYTES: usize = 512;

/// What `POST /v1/batches` asks for.
pub struct Order {
    pub input_file: String,
    pub endpoint: Endpoint,
    /// As the client wrote it.
    pub window: String,
    pub time_allowed: Duration,
    pub metadata: Tags,
    pub keep_output: Option<Duration>,
}

impl Order {
    pub fn parse(bytes: &[u8]) -> Result<Self, ApiError> {
        let body = field::parse(bytes)?;
        let body = Field::root(&body);
        let url = body.get("endpoint");
        let window = body.get("completion_window");
        let routes = ENDPOINTS.map(|endpoint| format!("/v1{}", endpoint.path())).join(", ");
        let keep = |after: Field<'_>| after.object().and(after.get("seconds").integer(KEEP_SECONDS));
        Ok(Self {
            input_file: body.get("input_file_id").string()?,
            endpoint: endpoint(&url.string()?).ok_or_else(|| url.expected(format!("one of: {routes}")))?,
            time_allowed: seconds(&window.string()?)
                .map(Duration::from_secs)
                .ok_or_else(|| window.expected("like \"24h\", \"90m\" or \"2d\", and at most 7 days"))?,
            window: window.string()?,
            metadata: body.optional("metadata", tags::read)?.unwrap_or_default(),
            keep_output: body.optional("output_expires_after", keep)?.map(Duration::from_secs),
        })
    }
}

pub fn endpoint(url: &str) -> Option<Endpoint> {
    ENDPOINTS.into_iter().find(|endpoint| url.strip_prefix("/v1").unwrap_or(url) == endpoint.path())
}

fn seconds(window: &str) -> Option<u64> {
    let units = [('s', 1), ('m', 60), ('h', 3_600), ('d', 86_400)];
    let (count, unit) = units.into_iter().find_map(|(letter, unit)| Some((window.strip_suffix(letter)?, unit)))?;
    let is_plain = count.len() <= 8 && count.bytes().all(|byte| byte.is_ascii_digit());
    Some(count.parse::<u64>().ok()? * unit).filter(|seconds| is_plain && WINDOW_SECONDS.contains(seconds))
}

/// One request of an input file.
pub struct Line {
    pub custom_id: String,
    /// Empty where it is no model's name.
    pub model: String,
    /// The most tokens that its answers may have, if it says.
    pub max_tokens: Option<u64>,
    endpoint: Endpoint,
    /// Parsed, it can be forty times as large.
    body: Box<RawValue>,
}

type RawFields<'a> = HashMap<String, &'a RawValue>;

/// What is wrong with an input file. Any flaw fails the whole batch, before a line has run.
#[derive(Debug, PartialEq)]
pub struct Flaw {
    pub code: &'static str,
    pub message: String,
    pub param: Option<String>,
}

impl Flaw {
    pub fn new(code: &'static str, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), param: None }
    }

    /// `line` counts from 1, blank lines included.
    pub fn json(&self, line: Option<usize>) -> Value {
        let place = line.map(|line| format!("line {line}: ")).unwrap_or_default();
        json!({ "code": self.code, "message": place + &self.message, "param": self.param, "line": line })
    }
}

impl Line {
    pub fn parse(endpoint: Endpoint, bytes: &[u8]) -> Result<Self, Flaw> {
        let not_json = |cause: &str| Flaw::new("invalid_json_line", cause);
        let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
        let text = text.ok_or_else(|| not_json("it is not UTF-8 text; save the file as UTF-8, uncompressed"))?;
        let raw: RawFields<'_> = serde_json::from_str(text).map_err(|error| match error.to_string() {
            _ if text.starts_with('[') => {
                not_json("it starts a JSON list; write one request on each line, with no list around them")
            }
            cause => not_json(&format!(
                "it is not one whole JSON object: {}",
                cause.replace(" at line 1 column ", " at column ")
            )),
        })?;
        let line = parsed(&raw, ["custom_id", "method", "url"]);
        let flaw = |code, error: ApiError| Flaw { code, message: error.message, param: error.param };
        let fields = Field::root(&line);
        let id = fields.get("custom_id");
        let method = fields.get("method");
        let url = fields.get("url");
        let custom_id =
            id.string().ok().filter(|id| (1..=MAX_CUSTOM_ID_BYTES).contains(&id.len()) && !id.contains('\0'));
        let custom_id = custom_id.ok_or_else(|| {
            flaw("invalid_custom_id", id.expected(format!("a string of 1 to {MAX_CUSTOM_ID_BYTES} bytes")))
        })?;
        if !method.value.as_str().is_some_and(|method| method.eq_ignore_ascii_case("POST")) {
            return Err(flaw("invalid_method", method.expected("\"POST\"")));
        } else if url.value.as_str().and_then(self::endpoint) != Some(endpoint) {
            return Err(flaw("mismatched_url", url.expected(format!("the batch's endpoint, /v1{}", endpoint.path()))));
        }
        let no_body = || Flaw { param: Some("body".into()), ..Flaw::new("invalid_body", "`body` must be an object") };
        let body = *raw.get("body").ok_or_else(no_body)?;
        let head = serde_json::from_str(body.get()).map_err(|_| no_body())?;
        let caps = parsed(&head, ["max_completion_tokens", "max_output_tokens", "max_tokens"]);
        let cap = caps.as_object().into_iter().flatten().find_map(|(_, cap)| cap.as_u64());
        let model = parsed(&head, ["model"]);
        let model = model["model"].as_str().filter(|name| name.len() <= MAX_MODEL_NAME_BYTES && !name.contains('\0'));
        let max_tokens = if endpoint.generates() { cap } else { Some(0) };
        Ok(Self { custom_id, model: model.unwrap_or_default().into(), max_tokens, endpoint, body: body.to_owned() })
    }

    pub fn bytes(&self) -> usize {
        self.body.get().len()
    }

    /// Its body, and how to parse that. A line is never streamed.
    pub fn body(&self) -> (&[u8], impl FnOnce(&[u8]) -> Result<Envelope, ApiError> + use<>) {
        let endpoint = self.endpoint;
        let parse = move |body: &[u8]| Ok(Envelope { stream: false, ..Envelope::parse(endpoint, body)? });
        (self.body.get().as_bytes(), parse)
    }

    /// Its line of the output file. `body` is JSON text.
    pub fn answered(&self, request_id: &str, status: u16, body: &str) -> String {
        let custom_id = Value::from(self.custom_id.as_str());
        format!(
            r#"{{"id":"batch_req_{request_id}","custom_id":{custom_id},"response":{{"status_code":{status},"request_id":"{request_id}","body":{body}}},"error":null}}"#
        )
    }

    /// Its line of the error file.
    pub fn refused(&self, request_id: &str, error: &ApiError) -> String {
        self.answered(request_id, error.kind.status(), &openai::error(error).to_string())
    }

    /// Its line of the error file, where the batch ended first.
    pub fn abandoned(&self, request_id: &str, is_cancelled: bool) -> String {
        let (code, message) = match is_cancelled {
            true => ("batch_cancelled", "the batch was cancelled before this request was answered"),
            false => ("batch_expired", "the batch's completion window ended before this request was answered"),
        };
        let id = format!("batch_req_{request_id}");
        let error = json!({ "code": code, "message": message });
        json!({ "id": id, "custom_id": self.custom_id, "response": null, "error": error }).to_string()
    }
}

/// An object of just these fields.
fn parsed<const N: usize>(fields: &RawFields<'_>, keys: [&str; N]) -> Value {
    keys.into_iter()
        .map(|key| (key, fields.get(key).and_then(|raw| serde_json::from_str::<Value>(raw.get()).ok())))
        .collect()
}
