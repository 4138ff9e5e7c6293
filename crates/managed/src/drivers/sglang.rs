//! SGLang. This was written from the source of SGLang 1.0.1, and has never run against it.

use aloft_types::model::PAGE_TOKENS;
use aloft_types::protocol::{Ending, Score, Sequence, Update};
use aloft_types::{EngineCapacity, EngineReport, EngineRequest, FinishReason, KvPrecision, Source, Task};
use futures_util::future::BoxFuture;
use serde_json::{Value, json};
use tokio::process::Command;

use super::sglang_port::Port;
use super::{openai, sglang_rerank, vllm};
use crate::client::{Client, fault};
use crate::driver::{Driver, Flags, Job, Setup, version_warning};
use crate::progress::{Counts, Reporter};

const SUPPORTED_VERSION: &str = "1.0";
const QUIET_AND_LOCAL: [(&str, &str); 3] =
    [("HF_HUB_DISABLE_TELEMETRY", "1"), ("DO_NOT_TRACK", "1"), ("SGLANG_HOST_IP", "127.0.0.1")];
/// SGLang takes this fraction of whatever is free when it starts, so no fraction can state a share of a GPU that has
/// another engine. The KV cache's size states the share, and this is high enough to leave room for any share.
const MEMORY_FRACTION: &str = "0.9";

pub struct Sglang {
    client: Client,
    _port: Port,
}

impl Sglang {
    pub fn prepare(setup: &Setup<'_>, command: &mut Command) -> Result<Self, String> {
        let Setup { replica, launch, gpus, .. } = *setup;
        match setup.source {
            Source::Hub { repo, revision, .. } => command.args(["--model-path", repo, "--revision", revision]),
            Source::Folder(path) | Source::Gguf(path) => command.path_flag("--model-path", path),
        };
        let (port, client) = Port::reserve(setup, command)?;
        command
            .envs(QUIET_AND_LOCAL)
            // A score is taken before the temperature.
            .env("SGLANG_RETURN_ORIGINAL_LOGPROB", "1")
            // The gateway lets only inline images through. This is a second line, since `invalid` is no host.
            .args(["--allowed-media-domains", "invalid"])
            .args(["--enable-priority-scheduling", "--schedule-low-priority-values-first"])
            .args(["--log-level-http", "warning", "--mem-fraction-static", MEMORY_FRACTION])
            .flag("--max-total-tokens", Some(replica.kv_pages * PAGE_TOKENS))
            .flag("--context-length", launch.is_context_fixed.then_some(replica.context))
            .flag("--tp-size", Some(gpus.len()).filter(|&gpus| gpus > 1))
            .flag("--chunked-prefill-size", launch.batch.tokens)
            .flag("--max-running-requests", launch.batch.sequences)
            .flag("--dtype", vllm::dtype(replica.precision))
            .flag("--kv-cache-dtype", (replica.kv_precision == KvPrecision::Q8).then_some("fp8_e4m3"));
        if gpus.is_empty() {
            command.args(["--device", "cpu"]).env("SGLANG_USE_CPU_ENGINE", "1");
        }
        match launch.task {
            Task::Generate => command.args(["--incremental-streaming-output", "--enable-cache-report"]),
            // These requests take no salt, so a prefix cache would be shared by every workload.
            Task::Embed | Task::Rerank => {
                command.args(["--is-embedding", "--disable-radix-cache"]).args(sglang_rerank::LOGITS)
            }
        };
        Ok(Self { client, _port: port })
    }

    async fn generate(&self, job: &Job, reporter: &mut Reporter) -> Result<FinishReason, Ending> {
        let Sequence { prompt, generated, logprobs, priority, .. } = &job.sequence;
        let so_far = [&prompt[..], generated].concat();
        let body = json!({
            "input_ids": so_far,
            "sampling_params": sampling_params(job),
            "stream": true,
            "return_logprob": logprobs.is_some(),
            "top_logprobs_num": logprobs.unwrap_or(0),
            "priority": *priority as u8,
            "cache_salt": job.cache_salt(),
        });
        let mut events = self.client.stream("/generate", job.id, &body).await?;
        let mut heard = 0;
        while let Some(chunk) = events.next().await? {
            let (ids, about) = (openai::token_ids(&chunk["output_ids"]), &chunk["meta_info"]);
            // This comes first, since the chunk of an abort has the last token again.
            let finish = finish_reason(&about["finish_reason"])?;
            let count = |key: &str| about[key].as_u64().unwrap_or(0) as usize;
            heard += ids.len();
            if heard != count("completion_tokens") {
                return Err(fault(format!("it sent {heard} tokens, and counted {}", count("completion_tokens"))));
            }
            reporter.count(Counts { cached: count("cached_tokens"), prompt: count("prompt_tokens"), generated: heard });
            for (index, id) in ids.into_iter().enumerate() {
                reporter.output(Update::Token { id, score: logprobs.and_then(|_| score(about, index)) });
            }
            if let Some(reason) = finish {
                return Ok(reason);
            }
        }
        Err(fault("it ended its stream in mid-answer"))
    }

    async fn forward(
        &self,
        job: &Job,
        request: &EngineRequest,
        reporter: &mut Reporter,
    ) -> Result<FinishReason, Ending> {
        let mut body = openai::body(request)?;
        if request.path == sglang_rerank::PATH {
            return sglang_rerank::run(&self.client, job, &body, reporter).await;
        }
        body["priority"] = (job.sequence.priority as u8).into();
        if body["stream"] == true {
            body["cache_salt"] = job.cache_salt().into();
            body["stream_options"] = json!({ "include_usage": true, "continuous_usage_stats": true });
            // Only with a seed can another engine give the same answer after a failover.
            body["seed"] = job.seed().into();
        }
        openai::run(&self.client, job, &request.path, &body, openai::count_usage, reporter).await
    }
}

impl Driver for Sglang {
    fn client(&self) -> &Client {
        &self.client
    }

    fn inspect(&self) -> BoxFuture<'_, Result<Option<EngineReport>, String>> {
        Box::pin(async {
            // Only the second of these needs the key.
            let is_ready = self.client.get("/ready").await.is_some();
            let Some(about) = self.client.get("/server_info").await else {
                let problem = "it is ready, but does not answer /server_info; leave its API keys to aloft";
                return if is_ready { Err(problem.into()) } else { Ok(None) };
            };
            let version = about["version"].as_str().unwrap_or("unknown");
            let warning = version_warning("SGLang", version, SUPPORTED_VERSION);
            // It is warming up, unless it is a version that has no /ready.
            if !is_ready && warning.is_none() {
                return Ok(None);
            }
            let Some((context, capacity)) = limits(&about) else {
                return Err(format!(
                    "SGLang {version} does not report its limits; aloft supports SGLang {SUPPORTED_VERSION}"
                ));
            };
            Ok(Some(EngineReport::new(version, warning, context, capacity)))
        })
    }

    /// SGLang aborts a request whose connection closes. It looks for that every 4 s at least.
    fn run<'a>(&'a self, job: &'a Job, reporter: &'a mut Reporter) -> BoxFuture<'a, Result<FinishReason, Ending>> {
        match &job.sequence.request {
            Some(request) => Box::pin(self.forward(job, request, reporter)),
            None => Box::pin(self.generate(job, reporter)),
        }
    }
}

fn limits(about: &Value) -> Option<(usize, EngineCapacity)> {
    let count = |path: &str| Some(about.pointer(path)?.as_u64().filter(|&count| count > 0)? as usize);
    let capacity = EngineCapacity {
        kv_tokens: count("/max_total_num_tokens")?,
        batch_sequences: count("/internal_states/0/effective_max_running_requests_per_dp")?,
    };
    // Its longest input is a few tokens short of its context, and a resumed answer is all input but for one token.
    Some((count("/max_req_input_len")? + 1, capacity))
}

/// SGLang refuses a name that it does not know. Null takes its default.
fn sampling_params(job: &Job) -> Value {
    let Sequence { sampling, generated, max_tokens, min_tokens, end_tokens, is_seeded, .. } = &job.sequence;
    json!({
        "temperature": sampling.temperature,
        "top_p": sampling.top_p.max(f32::MIN_POSITIVE),
        "top_k": sampling.top_k,
        "min_p": sampling.min_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        "logit_bias": (!sampling.logit_bias.is_empty()).then_some(&sampling.logit_bias),
        "sampling_seed": is_seeded.then(|| job.seed()),
        "max_new_tokens": max_tokens.saturating_sub(generated.len()),
        "min_new_tokens": min_tokens.saturating_sub(generated.len()),
        "stop_token_ids": end_tokens,
        "ignore_eos": end_tokens.is_empty(),
    })
}

fn finish_reason(reason: &Value) -> Result<Option<FinishReason>, Ending> {
    if reason["type"] != "abort" {
        return openai::finish_reason(&reason["type"]);
    }
    let message = reason["message"].as_str().unwrap_or("no reason");
    Err(match reason["status_code"].as_u64() {
        // Its scheduler refuses a request in this way, and every other replica would too.
        Some(400) => Ending::Refused { status: 400, body: json!({ "error": { "message": message } }).to_string() },
        _ => fault(format!("it aborted the answer: {message}")),
    })
}

/// Of the chunk's token at `index`. A candidate is a logprob, an id and a text, and the likeliest comes first.
fn score(about: &Value, index: usize) -> Option<Score> {
    let candidate = |each: &Value| Some((each[1].as_u64()? as u32, each[0].as_f64()? as f32));
    let top = about["output_top_logprobs"][index].as_array().into_iter().flatten().filter_map(candidate).collect();
    Some(Score { logprob: candidate(&about["output_token_logprobs"][index])?.1, top })
}
