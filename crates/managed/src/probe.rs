//! The real requests that an engine must answer before it is ready. They also measure its speed.

use std::sync::Arc;
use std::time::Duration;

use aloft_types::model::Speed;
use aloft_types::protocol::{Ending, Sequence};
use aloft_types::{EngineLaunch, EngineRequest, PrefixHashes, Sampling, Task, TokenId};
use serde_json::json;
use tokio::sync::mpsc::unbounded_channel;
use tokio::time::Instant;

use crate::driver::{Driver, Job};
use crate::progress::{JobId, Progress, Reporter};

/// Real jobs are numbered from here.
pub const FIRST_JOB: JobId = 16;
const SHORT_PROMPT_TOKENS: usize = 4;
const LONG_PROMPT_TOKENS: usize = 256;
const ANSWER_TOKENS: usize = 16;
/// Past the special tokens of most vocabularies, and within the smallest.
const PLAIN_TOKEN: TokenId = 100;

struct Probe<'a> {
    driver: &'a dyn Driver,
    launch: &'a EngineLaunch,
    task: Task,
    jobs: JobId,
}

pub async fn measure(driver: &dyn Driver, launch: &EngineLaunch, context: usize) -> Result<Speed, String> {
    let mut probe = Probe { driver, launch, task: launch.task, jobs: 0 };
    let (long, answer) = (LONG_PROMPT_TOKENS.min(context / 2).max(1), ANSWER_TOKENS.min(context / 2).max(1));
    let short = SHORT_PROMPT_TOKENS.min(long);
    // The requests that follow decide whether it is ready, since an operator's flags may forbid this one's settings.
    let warm_up = probe.warm_up(long, answer.min(2)).await;
    if let (Err(problem), Task::Embed) = (warm_up, probe.task) {
        // Those flags may also have made a reranker of what looks like an embedding model.
        probe.task = Task::Rerank;
        probe.time(long, 1).await.map_err(|_| problem)?;
    }
    let steps = if probe.task == Task::Generate { answer } else { 1 };
    let per_output_token = probe.time(short, answer).await? / steps as u32;
    let per_input_token = probe.time(long, 1).await? / long as u32;
    Ok(Speed { per_input_token: per_input_token.min(per_output_token), per_output_token })
}

impl Probe<'_> {
    /// An engine compiles some kernels when they are first used, which can take long enough to look like a stall.
    async fn warm_up(&mut self, prompt_tokens: usize, max_tokens: usize) -> Result<Duration, String> {
        let sampling = Sampling { top_p: 0.9, top_k: Some(40), repetition_penalty: 1.1, ..Sampling::default() };
        self.run(Sequence {
            sampling: sampling.into(),
            logprobs: Some(1),
            ..self.sequence(prompt_tokens, max_tokens, 1)
        })
        .await
    }

    async fn time(&mut self, prompt_tokens: usize, max_tokens: usize) -> Result<Duration, String> {
        self.run(self.sequence(prompt_tokens, max_tokens, 0)).await
    }

    async fn run(&mut self, sequence: Sequence) -> Result<Duration, String> {
        self.jobs += 1;
        let job = Job { id: self.jobs, sequence, vocabulary: None };
        let (sender, mut progress) = unbounded_channel();
        let started = Instant::now();
        let outcome = self.driver.run(&job, &mut Reporter::new(job.id, sender)).await;
        let time = started.elapsed();
        let failed = |ending: Ending| format!("its first request failed: {}", ending.problem().unwrap_or_default());
        outcome.map_err(failed)?;
        let mut heard = std::iter::from_fn(|| progress.try_recv().ok());
        let has_answered = heard.any(|each| matches!(each, Progress::Output(..)));
        if has_answered { Ok(time) } else { Err("its first request got an empty answer".into()) }
    }

    fn sequence(&self, prompt_tokens: usize, max_tokens: usize, temperature: u8) -> Sequence {
        // A workload of its own keeps each probe from finding the last one's prompt cached.
        let workload = format!("/probe/{}", self.jobs).into();
        let sequence = Sequence { workload, ..Sequence::greedy(0, &vec![PLAIN_TOKEN; prompt_tokens], max_tokens) };
        let text = vec!["the"; prompt_tokens].join(" ");
        let (path, body) = match self.task {
            Task::Generate if self.launch.takes_tokens => return sequence,
            Task::Generate => (
                "/v1/completions",
                json!({ "prompt": text, "max_tokens": max_tokens, "temperature": temperature, "ignore_eos": true, "stream": true }),
            ),
            Task::Embed => ("/v1/embeddings", json!({ "input": text })),
            Task::Rerank => ("/v1/rerank", json!({ "query": "the", "documents": [text] })),
        };
        let request = EngineRequest { path: path.into(), body: body.to_string(), prefixes: PrefixHashes::default() };
        Sequence { request: Some(Arc::new(request)), ..sequence }
    }
}
