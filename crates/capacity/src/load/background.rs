//! A batch that runs beside a load test, through the server's own Batch API.

use anyhow::{Context, Result, ensure};
use reqwest::Method;
use reqwest::header::CONTENT_TYPE;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::server::Server;
use crate::scenario::{Background, Scenario};
use crate::traffic::Traffic;

const MAX_WORDS: usize = 40_000_000;

pub struct Running {
    batch: Value,
    started: Instant,
}

pub async fn start(server: &Server, batch: &Background, scenario: &Scenario) -> Result<Running> {
    let traffic =
        Traffic { input_tokens: batch.input_tokens, output_tokens: batch.output_tokens, ..Traffic::default() };
    let specs: Vec<_> = traffic.sizes(scenario.seed).take(batch.lines).collect();
    ensure!(
        specs.iter().map(|spec| spec.input_tokens).sum::<usize>() <= MAX_WORDS,
        "the [batch] would not fit in a file of 200 MB"
    );
    let (mut lines, mut endpoint) = (String::new(), String::new());
    for (number, spec) in specs.iter().enumerate() {
        let (path, body) = server.body(spec, 0);
        endpoint = format!("/v1{path}");
        lines += &format!(
            "{}\n",
            json!({ "custom_id": number.to_string(), "method": "POST", "url": endpoint, "body": body })
        );
    }
    let part = |name: &str, content: &str| {
        format!("--edge\r\nContent-Disposition: form-data; name={name}\r\n\r\n{content}\r\n")
    };
    let form = part("\"purpose\"", "batch") + &part("\"file\"; filename=\"loadtest.jsonl\"", &lines) + "--edge--\r\n";
    let upload =
        server.request(Method::POST, "/files").header(CONTENT_TYPE, "multipart/form-data; boundary=edge").body(form);
    let file = server.fetch(upload).await.context("cannot upload the [batch]")?;
    let order = json!({ "input_file_id": file["id"], "endpoint": endpoint, "completion_window": "24h" });
    let batch = server
        .fetch(server.request(Method::POST, "/batches").body(order.to_string()))
        .await
        .context("cannot start the [batch]")?;
    Ok(Running { batch, started: Instant::now() })
}

impl Running {
    /// Cancels what is left, and returns the lines that were answered each second.
    pub async fn stop(self, server: &Server) -> Result<f64> {
        let id = |key: &str| self.batch[key].as_str().unwrap_or_default();
        let batch = server.fetch(server.request(Method::GET, &format!("/batches/{}", id("id")))).await?;
        let own_seconds =
            batch["completed_at"].as_f64().zip(batch["created_at"].as_f64()).map(|(end, start)| (end - start).max(1.0));
        let seconds = own_seconds.unwrap_or(self.started.elapsed().as_secs_f64());
        // It may have ended by itself.
        let _ = server.fetch(server.request(Method::POST, &format!("/batches/{}/cancel", id("id")))).await;
        let _ = server.fetch(server.request(Method::DELETE, &format!("/files/{}", id("input_file_id")))).await;
        Ok(batch["request_counts"]["completed"].as_f64().unwrap_or(0.0) / seconds)
    }
}
