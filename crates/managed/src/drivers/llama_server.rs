//! llama.cpp's server.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use aloft_types::model::PAGE_TOKENS;
use aloft_types::protocol::{Ending, Sequence, Update};
use aloft_types::{EngineCapacity, EngineReport, EngineRequest, FinishReason, KvPrecision, Source, Task, TokenId};
use futures_util::future::BoxFuture;
use serde_json::{Value, json};
use tokio::process::Command;

use super::llama_slots::{Lease, Slots};
use super::{llama_gaps, openai};
use crate::client::{Client, fault};
use crate::driver::{Driver, Flags, Job, Setup};
use crate::progress::{Counts, Reporter};

/// The oldest that has been tested.
const SUPPORTED_BUILD: u32 = 9_222;
/// With no `context` setting, a long context is shortened to leave this many slots, but not to under `LEAST_CONTEXT`.
const LEAST_SLOTS: usize = 4;
const LEAST_CONTEXT: usize = 4_096;
/// For other requests than those in the slots, and for those that have hung up and are yet to be noticed.
const SPARE_HTTP_THREADS: usize = 8;

pub struct LlamaServer {
    client: Client,
    slots: Slots,
    /// Its chat template has no place for tools, so it would ignore them.
    lacks_tools: AtomicBool,
}

impl LlamaServer {
    pub fn prepare(setup: &Setup<'_>, command: &mut Command) -> Result<Self, String> {
        let Setup { replica, launch, source: Source::Gguf(file), .. } = *setup else {
            return Err("llama-server reads only GGUF files".into());
        };
        // Each slot has a whole context to itself, so no sequence can run out of KV cache.
        let kv_tokens = replica.kv_pages * PAGE_TOKENS;
        let longest = if launch.is_context_fixed { kv_tokens } else { (kv_tokens / LEAST_SLOTS).max(LEAST_CONTEXT) };
        let context = replica.context.min(longest).min(kv_tokens).max(1);
        let slots = (kv_tokens / context).clamp(1, replica.batch.sequences);
        let cache_type = (replica.kv_precision == KvPrecision::Q8).then_some("q8_0");
        // An encoder's whole input must fit in one step.
        let whole_input = (launch.task != Task::Generate).then_some(context);

        let socket = setup.folder.join("http.sock");
        command
            .path_flag("--model", file)
            .path_flag("--host", &socket)
            .args(["--offline", "--no-webui", "--jinja", "--no-kv-unified"])
            // These two caches would hand one workload's prompt to another.
            .args(["--cache-ram", "0", "--no-cache-prompt"])
            .flag("--parallel", Some(slots))
            .flag("--ctx-size", Some(slots * context))
            .flag("--threads", Some(setup.threads))
            .flag("--threads-http", Some(2 * slots + SPARE_HTTP_THREADS))
            .flag("--gpu-layers", Some(if setup.gpus.is_empty() { "0" } else { "all" }))
            .flag("--batch-size", launch.batch.tokens.max(whole_input))
            .flag("--ubatch-size", whole_input)
            .flag("--cache-type-k", cache_type)
            .flag("--cache-type-v", cache_type)
            .args(match launch.task {
                Task::Generate => None,
                Task::Embed => Some("--embeddings"),
                Task::Rerank => Some("--reranking"),
            });
        Ok(Self { client: Client::over_socket(&socket)?, slots: Slots::default(), lacks_tools: false.into() })
    }

    async fn generate(&self, job: &Job, lease: &Lease<'_>, reporter: &mut Reporter) -> Result<FinishReason, Ending> {
        let mut body = completion(job);
        add_slot(&mut body, lease);
        let mut events = self.client.stream("/completion", job.id, &body).await?;
        let (mut room, mut heard) = (job.sequence.max_tokens.saturating_sub(job.sequence.generated.len()), 0);
        while let Some(chunk) = events.next().await? {
            let (is_last, predicted) =
                (chunk["stop"] == true, chunk["tokens_predicted"].as_u64().unwrap_or(0) as usize);
            // A report on prefill has a token and a count too, and they mean nothing.
            if let Some(counts) = count_prefill(&chunk) {
                reporter.count(counts);
                continue;
            }
            let prompt = chunk["tokens_evaluated"].as_u64().unwrap_or(0) as usize;
            reporter.count(Counts { cached: 0, prompt, generated: predicted });
            for id in tokens(job, &chunk, predicted.saturating_sub(heard))?.into_iter().take(room) {
                reporter.output(Update::Token { id, score: None });
                room -= 1;
            }
            heard = predicted;
            if is_last {
                return Ok(if chunk["stop_type"] == "limit" { FinishReason::Length } else { FinishReason::Stop });
            }
        }
        Err(fault("it ended its stream in mid-answer"))
    }

    async fn forward(
        &self,
        job: &Job,
        request: &EngineRequest,
        lease: &Lease<'_>,
        reporter: &mut Reporter,
    ) -> Result<FinishReason, Ending> {
        let mut body = openai::body(request)?;
        let unsupported = |what: &str| Err(Ending::Refused { status: 400, body: format!("llama-server {what}") });
        if body["tools"][0].is_object() && body["tool_choice"] != "none" && self.lacks_tools.load(Relaxed) {
            return unsupported("cannot offer or force tools here, since this model's chat template has none");
        } else if body["grammar"].as_str().is_some_and(|grammar| grammar.starts_with("%llguidance")) {
            // A build without llguidance ends its process on one.
            return unsupported("takes only GBNF in `grammar`");
        } else if body["echo"] == true {
            return unsupported("cannot `echo` a prompt with its logprobs, or beside a schema");
        } else if body["max_tokens"] == 0 {
            return unsupported("cannot answer with no tokens; `max_tokens` must be at least 1");
        } else if body["stream"] == true {
            enforce_format(&mut body, request.path == openai::COMPLETIONS);
            add_slot(&mut body, lease);
            (body["timings_per_token"], body["seed"]) = (true.into(), seed(job));
            force_named_tool(&mut body);
        }
        let count = |chunk: &Value| {
            count_prefill(chunk).or_else(|| count_timings(chunk)).or_else(|| openai::count_usage(chunk))
        };
        openai::run(&self.client, job, &request.path, &body, count, reporter).await
    }
}

impl Driver for LlamaServer {
    fn client(&self) -> &Client {
        &self.client
    }

    fn inspect(&self) -> BoxFuture<'_, Result<Option<EngineReport>, String>> {
        Box::pin(async {
            let Some(about) = self.client.get("/props").await else { return Ok(None) };
            let count = |path: &str| about.pointer(path).and_then(Value::as_u64).filter(|&count| count > 0);
            let Some((slots, context)) = count("/total_slots").zip(count("/default_generation_settings/n_ctx")) else {
                return Err(format!(
                    "it does not report its slots; aloft supports llama-server from b{SUPPORTED_BUILD}"
                ));
            };
            let (slots, context) = (slots as usize, context as usize);
            self.slots.set_count(slots);
            self.lacks_tools.store(about["chat_template_caps"]["supports_tools"] == false, Relaxed);
            let version = about["build_info"].as_str().unwrap_or("unknown");
            let capacity = EngineCapacity { kv_tokens: slots * context, batch_sequences: slots };
            Ok(Some(EngineReport::new(version, build_warning(version), context, capacity)))
        })
    }

    fn run<'a>(&'a self, job: &'a Job, reporter: &'a mut Reporter) -> BoxFuture<'a, Result<FinishReason, Ending>> {
        Box::pin(async move {
            let sequence = &job.sequence;
            let scope = sequence.cache_scope();
            let lease = self.slots.lease((sequence.priority, job.id), &scope, sequence.prefixes()).await;
            let outcome = match &sequence.request {
                Some(request) => self.forward(job, request, &lease, reporter).await,
                None => self.generate(job, &lease, reporter).await,
            };
            if reporter.has_begun() {
                lease.confirm();
            }
            outcome
        })
    }
}

fn completion(job: &Job) -> Value {
    let Sequence { prompt, generated, sampling, max_tokens, end_tokens, .. } = &job.sequence;
    let so_far = [&prompt[..], generated].concat();
    json!({
        "prompt": so_far,
        "n_predict": max_tokens.saturating_sub(generated.len()),
        "stream": true,
        "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
        "temperature": sampling.temperature,
        "top_k": sampling.top_k.unwrap_or(0),
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repeat_penalty": sampling.repetition_penalty,
        "repeat_last_n": -1,
        "logit_bias": Vec::from_iter(&sampling.logit_bias),
        "ignore_eos": end_tokens.is_empty(),
        "seed": seed(job),
    })
}

fn add_slot(body: &mut Value, lease: &Lease<'_>) {
    body["id_slot"] = lease.slot.into();
    body["cache_prompt"] = lease.may_reuse_cache.into();
    body["return_progress"] = true.into();
}

/// Its seeds have 32 bits, and the highest asks for a random one.
fn seed(job: &Job) -> Value {
    (job.seed() % u64::from(u32::MAX)).into()
}

/// It ignores a format whose schema is absent or empty, and any format on a text completion.
fn enforce_format(body: &mut Value, is_completion: bool) {
    let format = &body["response_format"];
    if !matches!(format["type"].as_str(), Some("json_object" | "json_schema")) {
        return;
    }
    let has_keywords = |schema: &&Value| schema.as_object().is_some_and(|keywords| !keywords.is_empty());
    let schema = [&format["json_schema"]["schema"], &format["schema"]].into_iter().find(has_keywords);
    let schema = schema.cloned().unwrap_or(json!({ "type": "object" }));
    if is_completion {
        body["json_schema"] = schema;
    } else {
        body["response_format"] = json!({ "type": "json_schema", "json_schema": { "schema": schema } });
    }
}

/// It takes only a word for `tool_choice`, and ignores one that names a tool.
fn force_named_tool(body: &mut Value) {
    let name = body["tool_choice"]["function"]["name"].clone();
    if let Some(tools) = body.get_mut("tools").and_then(Value::as_array_mut).filter(|_| name.is_string()) {
        tools.retain(|tool| tool["function"]["name"] == name);
        body["tool_choice"] = "required".into();
    }
}

/// The `count` tokens that a chunk stands for.
fn tokens(job: &Job, chunk: &Value, count: usize) -> Result<Vec<TokenId>, Ending> {
    let sent = if chunk["stop"] == true { Vec::new() } else { openai::token_ids(&chunk["tokens"]) };
    let missing = count.saturating_sub(sent.len());
    let Some(vocabulary) = job.vocabulary.as_ref().filter(|_| missing > 0) else { return Ok(sent) };
    let Some(last) = sent.first() else { return Ok(llama_gaps::unfinished(vocabulary, missing)) };
    let last_bytes = vocabulary.tokens.get(*last as usize).ok_or_else(|| fault("it sent an unknown token"))?;
    let text = chunk["content"].as_str().unwrap_or_default().as_bytes();
    Ok(match text.strip_suffix(&**last_bytes).filter(|rest| !rest.is_empty()) {
        Some(rest) => [llama_gaps::spell(vocabulary, rest, missing), sent].concat(),
        // The bytes made no character, and the server has replaced them.
        None => [llama_gaps::unfinished(vocabulary, missing), sent].concat(),
    })
}

fn count_prefill(chunk: &Value) -> Option<Counts> {
    let count = |key: &str| chunk["prompt_progress"][key].as_u64().map(|count| count as usize);
    Some(Counts { cached: count("cache")?, prompt: count("processed")?, generated: 0 })
}

fn count_timings(chunk: &Value) -> Option<Counts> {
    let count = |key: &str| chunk["timings"][key].as_u64().map(|count| count as usize);
    let cached = count("cache_n")?;
    Some(Counts { cached, prompt: cached + count("prompt_n")?, generated: count("predicted_n")? })
}

/// A build from a source archive has no history to count, and calls itself b0 or b1.
fn build_warning(version: &str) -> Option<String> {
    let build: u32 = version.trim_start_matches('b').split('-').next()?.parse().ok()?;
    (2..SUPPORTED_BUILD).contains(&build).then(|| format!("aloft supports llama-server from b{SUPPORTED_BUILD}"))
}
