//! A job that the engine renders and parses itself, through its OpenAI API.
//!
//! After a failover the engine gives the whole answer again, and the gateway leaves out what the client has had. vLLM is
//! made to give the same tokens. The others are only given the same seed, and the gateway ends the answer if it differs.

use aloft_types::protocol::{Ending, Update};
use aloft_types::{EngineRequest, FinishReason, TokenId};
use serde_json::{Value, json};

use crate::client::{Client, fault};
use crate::driver::Job;
use crate::progress::{Counts, Reporter};

pub const COMPLETIONS: &str = "/v1/completions";
/// What drivers ask an engine to add, or it adds unasked, and a client has no use for.
const ENGINE_FIELDS: [&str; 4] = ["prompt_token_ids", "prompt_text", "prompt_progress", "timings"];

/// Reads an engine's running totals from a chunk, or from a whole reply.
pub type Counter = fn(&Value) -> Option<Counts>;

pub fn body(request: &EngineRequest) -> Result<Value, Ending> {
    let body = serde_json::from_str(&request.body).ok().filter(Value::is_object);
    body.ok_or_else(|| Ending::BadSequence("its request is not a JSON object".into()))
}

/// The totals in a `usage`.
pub fn count_usage(reply: &Value) -> Option<Counts> {
    let count = |path: &str| reply["usage"].pointer(path)?.as_u64().map(|count| count as usize);
    Some(Counts {
        cached: count("/prompt_tokens_details/cached_tokens").unwrap_or(0),
        prompt: count("/prompt_tokens").or(count("/total_tokens"))?,
        generated: count("/completion_tokens").unwrap_or(0),
    })
}

pub async fn run(
    client: &Client,
    job: &Job,
    path: &str,
    body: &Value,
    count: Counter,
    reporter: &mut Reporter,
) -> Result<FinishReason, Ending> {
    if body["stream"] != true {
        let reply = client.post(path, job.id, body).await?;
        count(&reply).into_iter().for_each(|counts| reporter.count(counts));
        reporter.output(Update::Chunk { json: reply.to_string().into(), tokens: Vec::new() });
        return Ok(FinishReason::Stop);
    }

    let mut events = client.stream(path, job.id, body).await?;
    let mut replayed = job.sequence.generated.iter();
    let (mut finish, mut text_offset) = (None, 0);
    while let Some(mut chunk) = events.next().await? {
        count(&chunk).into_iter().for_each(|counts| reporter.count(counts));
        finish = finish_reason(&chunk["choices"][0]["finish_reason"])?.or(finish);
        let is_prefill_progress = chunk["prompt_progress"].is_object();
        let mut tokens = take_engine_fields(&mut chunk).into_iter();
        // An answer that is said again must begin with the tokens that it had.
        for (had, again) in replayed.by_ref().take(tokens.len()).zip(tokens.by_ref()) {
            if *had != again {
                return Err(Ending::BadSequence("the engine did not resume the answer where it was".into()));
            }
        }
        if let Some(logprobs) = chunk.pointer_mut("/choices/0/logprobs").filter(|_| path == COMPLETIONS) {
            reshape_logprobs(logprobs, &mut text_offset);
        }
        if !is_prefill_progress {
            reporter.output(Update::Chunk { json: chunk.to_string().into(), tokens: tokens.collect() });
        }
    }
    finish.ok_or_else(|| fault("it ended its stream in mid-answer"))
}

/// Only endings that are known to be good end an answer. vLLM says `abort` as it shuts down.
pub fn finish_reason(reason: &Value) -> Result<Option<FinishReason>, Ending> {
    match reason.as_str() {
        None | Some("") => Ok(None),
        Some("length") => Ok(Some(FinishReason::Length)),
        Some("stop" | "tool_calls" | "function_call" | "content_filter" | "repetition") => Ok(Some(FinishReason::Stop)),
        Some(other) => Err(fault(format!("it ended the answer with `{other}`"))),
    }
}

pub fn token_ids(list: &Value) -> Vec<TokenId> {
    let ids = list.as_array().into_iter().flatten();
    ids.filter_map(|id| TokenId::try_from(id.as_u64()?).ok()).collect()
}

/// llama-server gives a text completion's logprobs in the shape of a chat's.
fn reshape_logprobs(logprobs: &mut Value, text_offset: &mut usize) {
    let Some(tokens) = logprobs["content"].as_array() else { return };
    let text = |token: &Value| token["token"].as_str().unwrap_or_default().to_owned();
    let alternatives = |token: &Value| -> Value {
        let top = token["top_logprobs"].as_array().into_iter().flatten();
        top.map(|other| (text(other), other["logprob"].clone())).collect()
    };
    let offset = |token: &Value| std::mem::replace(text_offset, *text_offset + text(token).chars().count());
    *logprobs = json!({
        "tokens": tokens.iter().map(text).collect::<Value>(),
        "token_logprobs": tokens.iter().map(|token| token["logprob"].clone()).collect::<Value>(),
        "top_logprobs": tokens.iter().map(alternatives).collect::<Value>(),
        "text_offset": tokens.iter().map(offset).collect::<Value>(),
    });
}

/// Returns the ids of the chunk's tokens, where it has them.
fn take_engine_fields(chunk: &mut Value) -> Vec<TokenId> {
    let remove = |object: &mut Value| {
        let fields = object.as_object_mut()?;
        fields.retain(|key, _| !ENGINE_FIELDS.contains(&key.as_str()));
        fields.shift_remove("token_ids")
    };
    remove(chunk);
    token_ids(&chunk.pointer_mut("/choices/0").and_then(remove).unwrap_or_default())
}
