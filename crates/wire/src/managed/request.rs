//! A client's request as jobs for an engine: one for each choice, so that each can fail over by itself.

use std::sync::Arc;

use aloft_types::{ApiError, EngineKind, EngineRequest, PrefixHashes};
use serde_json::{Value, json};

use super::media;
use super::schemas::{self, Schema};
use crate::field::Field;
use crate::upstream::{Outgoing, PROMPT_KEYS, tool_images};
use crate::{Endpoint, Envelope, Render, extensions, settings};

const MAX_CHOICES: usize = 128;
/// Of all of a request's jobs together.
const MAX_BYTES: usize = 128 << 20;
/// For budgets, until the engine has counted.
const ESTIMATED_IMAGE_TOKENS: usize = 1_024;
/// aloft sets these, or they only steer a request within an engine's own cluster, so they are left out.
const WITHHELD: [&str; 17] = [
    "model",
    "n",
    "seed",
    "cache_salt",
    "extra_key",
    "priority",
    "request_id",
    "rid",
    "id_slot",
    "cache_prompt",
    "kv_transfer_params",
    "ec_transfer_params",
    "bootstrap_host",
    "bootstrap_port",
    "bootstrap_room",
    "routed_dp_rank",
    "disagg_prefill_dp_rank",
];
/// These would change the answer, and reach outside the request to do so: to other requests, to files or to code.
const REFUSED: [&str; 13] = [
    "vllm_xargs",
    "custom_params",
    "custom_logit_processor",
    "session_id",
    "session_params",
    "lora_path",
    "chat_template",
    "input_ids",
    "prompt_embeds",
    "image_data",
    "audio_data",
    "video_data",
    "n_cmpl",
];
const REASON: &str = "aloft does not pass it to a managed engine";
const CAPS: [&str; 2] = ["max_tokens", "max_completion_tokens"];

pub struct Rendered {
    /// Every choice of the first prompt, then every choice of the next.
    pub jobs: Vec<Arc<EngineRequest>>,
    /// For each prompt.
    pub choices: usize,
    pub seed: Option<u64>,
    pub cache_salt: Option<String>,
    pub has_logprobs: bool,
    /// A cap that the context has no room for is to be lowered, and not refused.
    pub cap_yields: bool,
    pub estimated_input_tokens: usize,
    /// For each choice.
    pub max_tokens: Option<usize>,
    /// All that affects the answer. `None` if asking again could give another.
    pub identity: Option<String>,
    /// It has tools, or a schema for its answer.
    pub has_schemas: bool,
    /// The parts of those that the engine will not enforce, as a header's value.
    pub unenforced: Option<Arc<str>>,
}

impl Rendered {
    /// The memory that its jobs hold. The choices of one prompt share a job.
    pub fn bytes(&self) -> usize {
        self.jobs.iter().step_by(self.choices).map(|job| job.body.len()).sum()
    }

    /// Lets `edit` change the schemas in its jobs, all of which have the same ones.
    pub fn edit_schemas(&mut self, edit: impl FnOnce(Vec<Schema<'_>>) -> Result<(), ApiError>) -> Result<(), ApiError> {
        let parse = |job: &EngineRequest| serde_json::from_str(&job.body).unwrap_or(json!({}));
        let mut edited = parse(&self.jobs[0]);
        edit(schemas::of(&mut edited))?;
        for jobs in self.jobs.chunks_mut(self.choices) {
            if let Some(prompt) = parse(&jobs[0]).get_mut("prompt") {
                edited["prompt"] = prompt.take();
            }
            let EngineRequest { path, prefixes, .. } = &*jobs[0];
            jobs.fill(Arc::new(EngineRequest {
                path: path.clone(),
                body: edited.to_string(),
                prefixes: prefixes.clone(),
            }));
        }
        Ok(())
    }

    /// A chat completion without its settings, for an engine that is to tokenize the prompt.
    pub fn prompt(&self) -> Value {
        let mut body: serde_json::Map<String, Value> = serde_json::from_str(&self.jobs[0].body).unwrap_or_default();
        body.retain(|key, _| PROMPT_KEYS.contains(&key.as_str()));
        body.into()
    }
}

impl Envelope {
    pub fn for_engine(&self, engine: EngineKind, workload: &str) -> Result<(Rendered, Box<dyn Render>), ApiError> {
        let (Outgoing { endpoint, body, identity, estimated_input_tokens, max_tokens, .. }, render) =
            self.forward("")?;
        let mut body: Value = serde_json::from_str(&body).unwrap_or(json!({}));
        let images = media::check(&mut body)?;
        let root = Field::root(&body);
        let is_default = |key: &str| body[key] == json!({}) || (key == "n_cmpl" && body[key] == 1);
        REFUSED.into_iter().filter(|key| !is_default(key)).try_for_each(|key| root.refuse(key, REASON))?;
        root.get("chat_template_kwargs").refuse("chat_template", REASON)?;
        root.refuse("return_token_ids", REASON)?;
        extensions::reword(engine, endpoint, &mut body)?;
        let root = Field::root(&body);
        let choices = root.optional("n", |n| n.integer(1..=MAX_CHOICES))?.filter(|_| endpoint.generates()).unwrap_or(1);
        let seed = root.optional("seed", |seed| seed.integer(i128::from(i64::MIN)..=u64::MAX.into()))?;
        let cache_salt = root.optional("cache_salt", settings::cache_salt)?;
        let has_logprobs = !(body["logprobs"].is_null() || body["logprobs"] == false);
        if let Some(fields) = body.as_object_mut() {
            fields.retain(|key, _| !WITHHELD.contains(&key.as_str()));
        }
        if endpoint.generates() {
            // Even an unstreamed answer is streamed from the engine, to see its progress and to resume it.
            (body["stream"], body["stream_options"]) = (true.into(), json!({ "include_usage": true }));
        }

        let (mut jobs, mut bytes) = (Vec::new(), 0);
        for prompt in take_prompts(endpoint, &mut body) {
            if !prompt.is_null() {
                body["prompt"] = prompt;
            }
            let job = Arc::new(job(endpoint, &body, workload));
            bytes += job.body.len() * choices;
            if bytes > MAX_BYTES {
                let message = format!("the request, once for each of its choices, is over {} MiB", MAX_BYTES >> 20);
                return Err(ApiError::invalid("n", message));
            }
            jobs.extend(std::iter::repeat_n(job, choices));
        }
        let rendered = Rendered {
            jobs,
            choices,
            seed: seed.map(|seed| seed as u64),
            cache_salt,
            has_logprobs,
            cap_yields: self.endpoint == Endpoint::Messages,
            estimated_input_tokens: estimated_input_tokens + images * ESTIMATED_IMAGE_TOKENS,
            max_tokens,
            identity,
            has_schemas: schemas::has_any(&body),
            unenforced: None,
        };
        Ok((rendered, render))
    }
}

/// The same job, run to the end of the context. `None` if it has no cap.
pub fn without_cap(job: &EngineRequest) -> Option<EngineRequest> {
    let mut body: serde_json::Map<String, Value> = serde_json::from_str(&job.body).ok()?;
    let caps = CAPS.iter().filter_map(|key| body.shift_remove(*key)).count();
    (caps > 0).then(|| EngineRequest { body: Value::Object(body).to_string(), ..job.clone() })
}

/// The same job, with a note for each image that a tool returned. `None` unless the engine may have refused it for those.
pub fn without_tool_images(job: &EngineRequest, refusal: &ApiError) -> Option<EngineRequest> {
    if !tool_images::may_be_blamed(&refusal.message.to_lowercase()) {
        return None;
    }
    let mut body = serde_json::from_str(&job.body).ok().filter(tool_images::are_in_results)?;
    tool_images::leave_out(&mut body);
    Some(EngineRequest { body: body.to_string(), ..job.clone() })
}

/// Each of a text completion's several prompts. Any other request has one null.
fn take_prompts(endpoint: Endpoint, body: &mut Value) -> Vec<Value> {
    let has_several = body["prompt"][0].is_string() || body["prompt"][0].is_array();
    match body.get_mut("prompt").filter(|_| endpoint == Endpoint::Completions && has_several) {
        Some(Value::Array(prompts)) => std::mem::take(prompts),
        _ => vec![Value::Null],
    }
}

fn job(endpoint: Endpoint, body: &Value, workload: &str) -> EngineRequest {
    let prompt = ["tools", "messages", "prompt"].into_iter().filter_map(|key| body.get(key)).map(Value::to_string);
    EngineRequest {
        path: format!("/v1{}", endpoint.path()),
        body: body.to_string(),
        prefixes: PrefixHashes::of_text(workload, &prompt.collect::<String>()),
    }
}
