//! Real requests to `aloft serve`, on loopback.

use std::time::{Duration, Instant};

use aloft_types::{Named, Precision};
use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tokio::process::Command;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;

use super::process::{LastError, Runner, for_each_line, spawn};
use crate::output::{cell, items, printable};

const DECODE_TOKENS: u64 = 24;
const CLIENTS: usize = 16;
/// The stage's own limit comes first, and kills the server.
const REQUEST_LIMIT: Duration = Duration::from_secs(60 * 60);

/// Each gives the number of tokens that it was answered with.
type Trial = fn(&Client) -> Result<u64>;

const TRIALS: [(&str, Trial); 5] = [
    ("chat", |client| client.full_answer(json!({ "temperature": 0 }))),
    ("stream", Client::stream),
    ("top_p and logprobs", Client::sampled),
    ("JSON schema", Client::structured),
    ("16 at once", Client::crowd),
];

#[derive(Clone)]
struct Client {
    agent: ureq::Agent,
    url: String,
    model: Value,
}

/// `serve` starts a server that logs in JSON.
pub async fn check(mut serve: Command, precision: Precision, runner: &Runner) -> Result<()> {
    serve.env_remove("ALOFT_LOG");
    let mut server = spawn(serve)?;
    let (announce, url) = oneshot::channel();
    let (mut announce, mut last_error) = (Some(announce), LastError::default());
    // The server logs its address once its model has loaded.
    let log = for_each_line(server.stderr.take(), |line| {
        let entry: Value = serde_json::from_str(line).unwrap_or_default();
        if let Some((url, announce)) = entry["url"].as_str().and_then(|url| Some((url, announce.take()?))) {
            let _ = announce.send(url.to_owned());
        } else if entry["level"] != "INFO" {
            last_error.observe(line);
            eprintln!("{}", printable(line));
        }
    });
    let requests = async {
        let url = url.await?;
        let client = spawn_blocking(|| Client::connect(url)).await??;
        for (name, trial) in TRIALS {
            let (client, started) = (client.clone(), Instant::now());
            let outcome = spawn_blocking(move || trial(&client)).await?;
            runner.publish(json!({ "served": [{
                "precision": precision.name(),
                "request": name,
                "ok": outcome.is_ok(),
                "tokens": outcome.as_ref().ok(),
                "seconds": started.elapsed().as_secs_f64(),
                "problem": outcome.err().map(|error| format!("{error:#}")),
            }] }));
        }
        Ok(())
    };
    let finished = tokio::select! { outcome = requests => Some(outcome), () = log => None };
    match finished {
        // The next stage needs the GPU's memory, so this waits for the process to be gone.
        Some(outcome) => server.kill().await.map_err(Into::into).and(outcome),
        None => Err(last_error.into_error(server.wait().await?)),
    }
}

impl Client {
    fn connect(url: String) -> Result<Self> {
        let settings = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
        let agent: ureq::Agent = settings.timeout_global(Some(REQUEST_LIMIT)).build().into();
        let models: Value =
            serde_json::from_str(&agent.get(format!("{url}/models")).call()?.body_mut().read_to_string()?)?;
        Ok(Self { agent, url, model: models["data"][0]["id"].clone() })
    }

    /// The body of the reply to a chat request with these settings.
    fn chat(&self, mut request: Value) -> Result<String> {
        // No two are the same, so none is answered from the cache.
        let question = format!("Say something about the number {}.", fastrand::u32(..));
        request["model"] = self.model.clone();
        request["messages"] = json!([{ "role": "user", "content": question }]);
        let post = self.agent.post(format!("{}/chat/completions", self.url)).content_type("application/json");
        let mut reply = post.send(request.to_string())?;
        let body = reply.body_mut().read_to_string()?;
        ensure!(reply.status().is_success(), "it answered {}: {body}", reply.status());
        Ok(body)
    }

    fn long_chat(&self, mut request: Value) -> Result<String> {
        request["max_tokens"] = DECODE_TOKENS.into();
        request["ignore_eos"] = true.into();
        self.chat(request)
    }

    fn full_answer(&self, request: Value) -> Result<u64> {
        full_length(&serde_json::from_str(&self.long_chat(request)?)?)
    }

    fn stream(&self) -> Result<u64> {
        let body = self.long_chat(json!({ "stream": true, "stream_options": { "include_usage": true } }))?;
        match Vec::from_iter(body.lines().filter_map(|line| line.strip_prefix("data: ")))[..] {
            [_, .., last, "[DONE]"] => full_length(&serde_json::from_str(last)?),
            _ => bail!("the stream did not end well: {}", body.trim_end().lines().last().unwrap_or_default()),
        }
    }

    fn sampled(&self) -> Result<u64> {
        let request = json!({ "top_p": 0.9, "frequency_penalty": 0.5, "logprobs": true, "top_logprobs": 2 });
        let reply: Value = serde_json::from_str(&self.long_chat(request)?)?;
        let mut scores = items(&reply["choices"][0]["logprobs"]["content"]);
        let is_sound = |score: &Value| {
            let own = score["logprob"].as_f64();
            let best = score["top_logprobs"][0]["logprob"].as_f64();
            own.is_some() && own <= best && best <= Some(0.0)
        };
        ensure!(scores.len() > 0 && scores.all(is_sound), "its logprobs are missing or out of order");
        full_length(&reply)
    }

    fn structured(&self) -> Result<u64> {
        let schema = json!({
            "type": "object", "properties": { "on": { "type": "boolean" } }, "required": ["on"], "additionalProperties": false,
        });
        let format =
            json!({ "type": "json_schema", "json_schema": { "name": "flag", "strict": true, "schema": schema } });
        let reply: Value = serde_json::from_str(&self.chat(json!({ "response_format": format, "max_tokens": 200 }))?)?;
        let content = cell(&reply["choices"][0]["message"]["content"]);
        let answer: Value = serde_json::from_str(&content).unwrap_or_default();
        ensure!(answer["on"].is_boolean(), "its answer does not follow the schema: {content}");
        reply["usage"]["completion_tokens"].as_u64().context("its reply has no usage")
    }

    fn crowd(&self) -> Result<u64> {
        std::thread::scope(|scope| {
            let clients = [(); CLIENTS].map(|()| scope.spawn(|| self.full_answer(json!({}))));
            clients.into_iter().map(|client| client.join().unwrap_or_else(|_| bail!("a client crashed"))).sum()
        })
    }
}

fn full_length(reply: &Value) -> Result<u64> {
    let tokens = &reply["usage"]["completion_tokens"];
    ensure!(*tokens == DECODE_TOKENS, "it answered with {tokens} tokens, not {DECODE_TOKENS}: {reply}");
    Ok(DECODE_TOKENS)
}
