//! The latest advice. Working it out takes simulations, so that is done only when someone asks, and is then kept.

use std::sync::Arc;
use std::time::Duration;

use aloft_ledger::Ledger;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::Instant;

/// Advice is kept for this many times as long as it took, within these bounds.
const REST_RATIO: u32 = 100;
const KEPT: [Duration; 2] = [Duration::from_secs(60), Duration::from_secs(6 * 3600)];

/// Works out what `aloft advise --json` prints.
pub type Adviser = Arc<dyn Fn(Ledger) -> BoxFuture<'static, Result<Value, String>> + Send + Sync>;

/// Its outcome, and when that is too old.
type Run = Shared<BoxFuture<'static, (Result<Value, String>, Instant)>>;

pub struct Advice {
    adviser: Option<Adviser>,
    ledger: Ledger,
    /// With the number of reloads that there had been when it began.
    latest: Mutex<Option<(Run, u64)>>,
}

impl Advice {
    pub fn new(adviser: Option<Adviser>, ledger: Ledger) -> Self {
        Self { adviser, ledger, latest: Mutex::default() }
    }

    /// One run is under way at a time, and it goes on if its callers stop waiting.
    pub async fn get(&self, reloads: u64) -> Result<Value, String> {
        let adviser = self.adviser.as_ref().ok_or("advice needs a models.toml, and this gateway runs without one")?;
        let run = {
            let mut latest = self.latest.lock();
            latest.take_if(|(run, seen)| {
                run.peek().is_some_and(|(_, too_old_at)| *seen != reloads || *too_old_at <= Instant::now())
            });
            latest.get_or_insert_with(|| (start(adviser(self.ledger.clone())), reloads)).0.clone()
        };
        run.await.0
    }
}

fn start(work: BoxFuture<'static, Result<Value, String>>) -> Run {
    let timed = async move {
        let started = Instant::now();
        let outcome = tokio::spawn(work).await.unwrap_or_else(|error| Err(error.to_string()));
        (outcome, Instant::now() + (started.elapsed() * REST_RATIO).clamp(KEPT[0], KEPT[1]))
    };
    let run = timed.boxed().shared();
    tokio::spawn(run.clone());
    run
}
