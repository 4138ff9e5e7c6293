//! Flow control between a workload and the ledger's writer, which all workloads share.
//!
//! A workload may begin a window of writes once the database has its window before last. So however fast it asks, and
//! however much each request writes, no other workload finds more than two of its windows waiting.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use aloft_ledger::Recorder;
use aloft_types::{ApiError, ErrorKind, Tags};
use futures_util::future::BoxFuture;
use tokio::sync::Mutex;
use tokio::time::timeout;

/// The database takes some tens of milliseconds to write these.
const WINDOW_ROWS: usize = 2_048;
/// Text counts as one more row for each of these.
const BYTES_PER_ROW: usize = 512;
/// For one window. The writer can be slow for reasons that are not the workload's, such as the backlog of an outage.
const WINDOW_LIMIT: Duration = Duration::from_secs(1);
const WAIT_LIMIT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct LedgerWindow {
    rows: AtomicUsize,
    /// Completes when the database has the window before this one.
    previous: Mutex<Option<BoxFuture<'static, ()>>>,
}

impl LedgerWindow {
    /// Waits until there is room for a request with these tags, each of which changes a row of the sums.
    pub async fn admit(&self, tags: Option<&Tags>, recorder: &Recorder) -> Result<(), ApiError> {
        if self.is_full() {
            // Boxed, so that the futures of requests that never wait stay small.
            Box::pin(timeout(WAIT_LIMIT, self.advance(|| Box::pin(recorder.written())))).await.map_err(|_| {
                let message = "this workload's requests and tags come faster than the ledger can record them";
                ApiError::retryable(ErrorKind::RateLimited, message)
            })?;
        }
        let tags = tags.into_iter().flat_map(Tags::iter);
        let bytes: usize = tags.map(|(key, value)| BYTES_PER_ROW + key.len() + value.len()).sum();
        self.add(BYTES_PER_ROW + bytes);
        Ok(())
    }

    /// For something that is stored with a request.
    pub fn add(&self, bytes: usize) {
        self.rows.fetch_add(bytes.div_ceil(BYTES_PER_ROW), Relaxed);
    }

    fn is_full(&self) -> bool {
        self.rows.load(Relaxed) >= WINDOW_ROWS
    }

    async fn advance(&self, written: impl FnOnce() -> BoxFuture<'static, ()>) {
        let mut previous = self.previous.lock().await;
        if self.is_full() {
            if let Some(previous) = previous.as_mut() {
                let _ = timeout(WINDOW_LIMIT, previous).await;
            }
            *previous = Some(written());
            self.rows.store(0, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{Instant, sleep};

    use super::*;

    /// How long ten windows take, when each is filled in `filling` and written in `writing`.
    async fn time_for_ten(filling: Duration, writing: Duration) -> Duration {
        let (window, started) = (LedgerWindow::default(), Instant::now());
        for _ in 0..10 {
            sleep(filling).await;
            window.add(WINDOW_ROWS * BYTES_PER_ROW);
            window.advance(|| Box::pin(sleep(writing))).await;
            assert!(!window.is_full());
        }
        started.elapsed()
    }

    #[tokio::test(start_paused = true)]
    async fn a_workload_waits_only_if_it_outruns_the_writer_and_never_for_ever() {
        let millis = Duration::from_millis;
        assert_eq!(time_for_ten(millis(100), millis(50)).await, millis(1_000));
        assert_eq!(time_for_ten(millis(0), millis(50)).await, millis(450));
        assert_eq!(time_for_ten(millis(0), millis(60_000)).await, WINDOW_LIMIT * 9);
    }
}
