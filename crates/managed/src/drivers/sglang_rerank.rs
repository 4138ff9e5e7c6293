//! SGLang's reranking has a format of its own. This translates to it from the one that clients use, and back.

use aloft_types::FinishReason;
use aloft_types::protocol::{Ending, Update};
use serde_json::{Value, json};

use crate::client::{Client, fault};
use crate::driver::Job;
use crate::progress::{Counts, Reporter};

pub const PATH: &str = "/v1/rerank";
/// Makes every cross-encoder's scores logits, whatever function its config names.
pub const LOGITS: [&str; 2] = ["--json-model-override-args", r#"{"sbert_ce_default_activation_function": null}"#];

pub async fn run(client: &Client, job: &Job, body: &Value, reporter: &mut Reporter) -> Result<FinishReason, Ending> {
    let documents = body["documents"].as_array().into_iter().flatten();
    let texts: Vec<&Value> = documents.map(|document| document.get("text").unwrap_or(document)).collect();
    // With `top_n`, it would count the tokens of only the documents that it returns.
    let request = json!({ "query": body["query"], "documents": texts, "return_documents": false });
    let reply = client.post(PATH, job.id, &request).await?;
    let ranked = reply.as_array().ok_or_else(|| fault("it answered with no list of scores"))?;

    let tokens: u64 = ranked.iter().filter_map(|each| each["meta_info"]["prompt_tokens"].as_u64()).sum();
    reporter.count(Counts { prompt: tokens as usize, ..Counts::default() });
    let result = |each: &Value| {
        let scaled = |logit: f64| if body["raw_scores"] == true { logit } else { 1.0 / (1.0 + (-logit).exp()) };
        let mut result = json!({ "index": each["index"], "relevance_score": each["score"].as_f64().map(scaled) });
        if body["return_documents"] == true {
            result["document"] = json!({ "text": each["index"].as_u64().and_then(|index| texts.get(index as usize)) });
        }
        result
    };
    let wanted = body["top_n"].as_u64().map_or(ranked.len(), |count| count as usize);
    let results: Vec<Value> = ranked.iter().take(wanted).map(result).collect();
    let reply = json!({ "results": results, "usage": { "prompt_tokens": tokens, "total_tokens": tokens } });
    reporter.output(Update::Chunk { json: reply.to_string().into(), tokens: Vec::new() });
    Ok(FinishReason::Stop)
}
