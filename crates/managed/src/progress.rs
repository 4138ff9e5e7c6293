//! What a driver tells its session.

use aloft_types::protocol::{Ending, Update};
use serde::Deserialize;
use tokio::sync::mpsc::UnboundedSender;

/// Names a job for as long as its engine's process lives. The gateway's own ids start again with each connection.
pub type JobId = u64;

pub enum Progress {
    /// A token or a chunk.
    Output(JobId, Update),
    /// Outside a [`Step`]: a job's beginning, or any work of an engine that does not say where its steps end.
    Work(Work),
    Step(Step),
    Ended(JobId, Ending),
    /// A job has failed in this way, and the engine can run no other.
    Down(String),
}

/// What an engine did for one job.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Work {
    pub job: JobId,
    /// Prompt tokens that the prefix cache had. Only a job's first work has any.
    pub cached: usize,
    pub prefill: usize,
    pub decode: usize,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Step {
    pub work: Vec<Work>,
    /// The share of the KV cache that sequences hold, where the engine says.
    pub kv_usage: Option<f64>,
    pub preemptions: u64,
}

/// An engine's running totals for one job.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Counts {
    pub cached: usize,
    /// Prompt tokens that are in the KV cache by now, the cached ones included.
    pub prompt: usize,
    pub generated: usize,
}

/// Where one job's progress goes.
pub struct Reporter {
    job: JobId,
    progress: UnboundedSender<Progress>,
    told: Option<Counts>,
}

impl Reporter {
    pub fn new(job: JobId, progress: UnboundedSender<Progress>) -> Self {
        Self { job, progress, told: None }
    }

    pub fn output(&self, update: Update) {
        let _ = self.progress.send(Progress::Output(self.job, update));
    }

    /// Reports whatever is new in these totals as work.
    pub fn count(&mut self, now: Counts) {
        let before = self.told.unwrap_or(Counts { prompt: now.cached, ..Counts::default() });
        let work = Work {
            job: self.job,
            cached: if self.told.is_none() { now.cached } else { 0 },
            prefill: now.prompt.saturating_sub(before.prompt),
            // Prefill yields the first token.
            decode: now.generated.saturating_sub(before.generated.max(1)),
        };
        if self.told.is_none() || work.prefill + work.decode > 0 {
            let _ = self.progress.send(Progress::Work(work));
        }
        let (prompt, generated) = (now.prompt.max(before.prompt), now.generated.max(before.generated));
        self.told = Some(Counts { prompt, generated, ..now });
    }

    /// Whether the engine has begun on the job, as far as [`Self::count`] has been told.
    pub fn has_begun(&self) -> bool {
        self.told.is_some()
    }

    pub fn engine_is_down(self, problem: String) {
        let _ = self.progress.send(Progress::Down(problem));
    }

    pub fn end(self, ending: Ending) {
        let _ = self.progress.send(Progress::Ended(self.job, ending));
    }
}
