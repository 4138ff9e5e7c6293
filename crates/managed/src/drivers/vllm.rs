//! vLLM.

use aloft_types::protocol::{Ending, Score, Sequence, Update};
use aloft_types::{EngineReport, EngineRequest, FinishReason, KvPrecision, Precision, Sampling, Source, Task};
use futures_util::future::BoxFuture;
use serde_json::{Value, json};
use tokio::process::Command;

use super::openai;
use super::vllm_adapters::Adapters;
use super::vllm_plugin::{self, Plugin};
use crate::client::{Client, fault};
use crate::driver::{Driver, Flags, Job, Setup, version_warning};
use crate::progress::Reporter;

const SUPPORTED_VERSION: &str = "0.32";
const QUIET_AND_LOCAL: [(&str, &str); 3] =
    [("VLLM_NO_USAGE_STATS", "1"), ("DO_NOT_TRACK", "1"), ("VLLM_HOST_IP", "127.0.0.1")];

pub struct Vllm {
    client: Client,
    plugin: Plugin,
    adapters: Adapters,
}

impl Vllm {
    pub fn prepare(setup: &Setup<'_>, command: &mut Command) -> Result<Self, String> {
        let Setup { replica, launch, gpus, .. } = *setup;
        let socket = setup.folder.join("http.sock");
        match setup.source {
            Source::Hub { repo, revision, .. } => command.args(["--model", repo, "--revision", revision]),
            Source::Folder(path) | Source::Gguf(path) => command.path_flag("--model", path),
        };
        let context = if launch.is_context_fixed { replica.context.to_string() } else { "auto".into() };
        command
            .envs(QUIET_AND_LOCAL)
            .path_flag("--uds", &socket)
            .args(["--scheduler-cls", vllm_plugin::SCHEDULER, "--scheduling-policy", "priority"])
            .args(["--max-model-len", &context, "--disable-uvicorn-access-log"])
            // The gateway lets only inline images through. This is a second line, since `invalid` is no host.
            .args(["--allowed-media-domains", "invalid"])
            .flag("--tensor-parallel-size", Some(gpus.len()).filter(|&gpus| gpus > 1))
            .flag("--max-num-batched-tokens", launch.batch.tokens)
            .flag("--max-num-seqs", launch.batch.sequences)
            .flag("--dtype", dtype(replica.precision))
            .flag("--kv-cache-dtype", (replica.kv_precision == KvPrecision::Q8).then_some("fp8"))
            .flag("--kv-cache-memory-bytes", (launch.is_kv_fixed || gpus.is_empty()).then_some(launch.kv_bytes));
        match gpus.iter().map(|gpu| gpu.memory_bytes).max() {
            Some(whole) => {
                let share = launch.memory_bytes as f64 / whole as f64;
                command.args(["--gpu-memory-utilization", &format!("{:.3}", (share * 1e3).floor() / 1e3)])
            }
            None => command.envs([("VLLM_TARGET_DEVICE", "cpu"), ("VLLM_CPU_NUM_OF_RESERVED_CPU", "0")]),
        };
        match launch.task {
            Task::Generate => command.args(["--enable-scale-out", "--enable-prompt-tokens-details"]),
            Task::Embed | Task::Rerank => command.args(["--runner", "pooling"]),
        };
        // Only this backend reads aloft's grammars. It breaks vLLM's own forced tool calls, which are then never used.
        command.flag("--structured-outputs-config.backend", launch.takes_tokens.then_some("guidance"));
        Ok(Self {
            client: Client::over_socket(&socket)?,
            plugin: Plugin::install(setup, command)?,
            adapters: Adapters::prepare(setup, command),
        })
    }

    async fn generate(&self, job: &Job, reporter: &mut Reporter) -> Result<FinishReason, Ending> {
        let sequence = &job.sequence;
        if let Some(vocabulary) = job.vocabulary.as_ref().filter(|_| sequence.grammar.is_some()) {
            self.plugin.share_vocabulary(vocabulary).await.map_err(fault)?;
        }
        let body = json!({
            "model": self.adapters.model_for(&self.client, job).await?,
            "token_ids": sequence.prompt,
            "sampling_params": sampling_params(job),
            "stream": true,
            "priority": sequence.priority as u8,
            "cache_salt": job.cache_salt(),
        });
        let mut events = self.client.stream("/inference/v1/generate", job.id, &body).await?;
        while let Some(chunk) = events.next().await? {
            let choice = &chunk["choices"][0];
            for (index, id) in openai::token_ids(&choice["token_ids"]).into_iter().enumerate() {
                let score = sequence.logprobs.and_then(|count| score(&choice["logprobs"]["content"][index], count));
                reporter.output(Update::Token { id, score });
            }
            if let Some(reason) = openai::finish_reason(&choice["finish_reason"])? {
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
        if let Some(adapter) = self.adapters.model_for(&self.client, job).await? {
            body["model"] = (*adapter).into();
        }
        body["priority"] = (job.sequence.priority as u8).into();
        body["cache_salt"] = job.cache_salt().into();
        if body["stream"] == true {
            // Asked for ids, vLLM leaves the prompt's text out of an echo.
            body["return_token_ids"] = (body["echo"] != true).into();
            body["seed"] = seed(job).into();
        }
        if !job.sequence.generated.is_empty() {
            body["vllm_xargs"] = json!({ vllm_plugin::RESUME: job.sequence.generated, vllm_plugin::SAY_AGAIN: 1 });
        }
        // The plug-in reports the work.
        openai::run(&self.client, job, &request.path, &body, |_| None, reporter).await
    }
}

impl Driver for Vllm {
    fn client(&self) -> &Client {
        &self.client
    }

    fn inspect(&self) -> BoxFuture<'_, Result<Option<EngineReport>, String>> {
        Box::pin(async {
            let Some(about) = self.client.get("/version").await else { return Ok(None) };
            let version = about["version"].as_str().unwrap_or("unknown");
            let Some((context, capacity)) = self.plugin.limits() else {
                return Err(format!(
                    "vLLM {version} started without aloft's scheduler, which failover and cost need; aloft supports \
                     vLLM {SUPPORTED_VERSION} on the worker's own file system, with no --scheduler-cls in `args`"
                ));
            };
            let warning = version_warning("vLLM", version, SUPPORTED_VERSION);
            Ok(Some(EngineReport::new(version, warning, context, capacity)))
        })
    }

    fn run<'a>(&'a self, job: &'a Job, reporter: &'a mut Reporter) -> BoxFuture<'a, Result<FinishReason, Ending>> {
        match &job.sequence.request {
            Some(request) => Box::pin(self.forward(job, request, reporter)),
            None => Box::pin(self.generate(job, reporter)),
        }
    }
}

/// As vLLM and SGLang both name it. `None` keeps the checkpoint's.
pub fn dtype(precision: Precision) -> Option<&'static str> {
    match precision {
        Precision::Bf16 => Some("bfloat16"),
        Precision::F32 => Some("float32"),
        Precision::Stored | Precision::Q4 | Precision::Q8 => None,
    }
}

/// vLLM samples a whole batch more slowly when any request in it has a seed.
fn seed(job: &Job) -> Option<u64> {
    job.sequence.is_seeded.then(|| job.seed())
}

fn sampling_params(job: &Job) -> Value {
    let Sequence { sampling, generated, end_tokens, grammar, .. } = &job.sequence;
    let Sampling { temperature, top_p, top_k, min_p, logit_bias, .. } = &**sampling;
    json!({
        "temperature": temperature,
        "top_p": top_p.max(f32::MIN_POSITIVE),
        "top_k": top_k.unwrap_or(0),
        "min_p": min_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        "logit_bias": (!logit_bias.is_empty()).then_some(logit_bias),
        "seed": seed(job),
        "max_tokens": job.sequence.max_tokens,
        "min_tokens": job.sequence.min_tokens,
        "stop_token_ids": end_tokens,
        "ignore_eos": end_tokens.is_empty(),
        "logprobs": job.sequence.logprobs,
        "detokenize": false,
        "structured_outputs": grammar.as_ref().map(|grammar| json!({ "grammar": grammar })),
        "extra_args": (!generated.is_empty()).then(|| json!({ vllm_plugin::RESUME: generated })),
    })
}

fn score(token: &Value, alternatives: usize) -> Option<Score> {
    let candidate = |each: &Value| Some((each["token_id"].as_u64()? as u32, each["logprob"].as_f64()? as f32));
    // The token that was drawn comes first, whatever its rank.
    let mut top: Vec<_> = token["top_logprobs"].as_array().into_iter().flatten().filter_map(candidate).collect();
    top.sort_by(|a, b| b.1.total_cmp(&a.1));
    top.truncate(alternatives);
    Some(Score { logprob: candidate(token)?.1, top })
}
