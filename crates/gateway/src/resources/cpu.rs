//! Work that is too long for the async runtime: tokenizing, templates, and large JSON.
//!
//! A workload runs only a few jobs at a time, on threads whose niceness follows its priority. The operating system then
//! shares the cores, so that a short job never waits for another workload's long one, and inference comes before both.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use aloft_types::{ApiError, ErrorKind, Priority};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Semaphore;

/// JSON that takes less memory than this takes about as long to handle as to hand to another thread.
const LARGE_JSON_BYTES: usize = 256 << 10;

/// The jobs that one workload may run at a time. Long ones have their own turns, so that short ones pass them.
pub struct Turns {
    short: Arc<Semaphore>,
    long: Arc<Semaphore>,
}

#[derive(Clone, Copy)]
pub struct Cpu<'a> {
    pub(super) turns: &'a Turns,
    pub priority: Priority,
}

/// Tells a job that nobody is waiting for it any longer.
#[derive(Default, Clone)]
pub struct HangUp(Arc<AtomicBool>);

struct HangUpOnDrop(HangUp);

impl Turns {
    pub fn new() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self { short: Semaphore::new(cores.div_ceil(2)).into(), long: Semaphore::new(cores.div_ceil(4)).into() }
    }
}

impl Cpu<'_> {
    /// Dropping the future takes the job out of the queue, or tells it to stop.
    pub async fn run<T: Send + 'static>(
        self,
        is_long: bool,
        job: impl FnOnce(&HangUp) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let turn = Arc::clone(if is_long { &self.turns.long } else { &self.turns.short }).acquire_owned().await;
        let hang_up = HangUp::default();
        let _on_drop = HangUpOnDrop(hang_up.clone());
        // The turn comes back with the result, so that no later job overtakes this one.
        let running = threads(self.priority, is_long).spawn_blocking(move || (job(&hang_up), turn));
        let failed = |_| ApiError::new(ErrorKind::Internal, "the gateway failed on this request; its log says where");
        running.await.map_err(failed)?.0
    }

    /// For a job on JSON that takes this much memory. A small one runs at once, on the caller's thread.
    pub async fn run_on_json<T: Send + 'static>(
        self,
        bytes: usize,
        job: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        if bytes < LARGE_JSON_BYTES {
            return job();
        }
        // Boxed, so that the futures of small requests stay small.
        Box::pin(self.run(true, |_| job())).await
    }
}

impl HangUp {
    pub fn check(&self) -> Result<(), ApiError> {
        if self.0.load(Relaxed) {
            return Err(ApiError::new(ErrorKind::Unavailable, "the request was cancelled"));
        }
        Ok(())
    }
}

impl Drop for HangUpOnDrop {
    fn drop(&mut self) {
        self.0.0.store(true, Relaxed);
    }
}

/// On a busy machine a nice thread waits long for its first slice, which would be most of a short job's time.
/// A thread cannot become less nice again, so each niceness has its own. The runtimes are used only for those.
fn threads(priority: Priority, is_long: bool) -> &'static Runtime {
    static POOLS: [OnceLock<Runtime>; 3] = [const { OnceLock::new() }; 3];
    let (pool, niceness) = match (priority, is_long) {
        (Priority::Critical, _) | (Priority::Interactive, false) => (&POOLS[0], 0),
        (Priority::Interactive, true) | (Priority::Background, false) => (&POOLS[1], 10),
        (Priority::Background, true) => (&POOLS[2], 19),
    };
    pool.get_or_init(|| {
        let mut builder = Builder::new_current_thread();
        builder.thread_name("aloft-cpu").on_thread_start(move || be_nice(niceness));
        builder.build().expect("a runtime with no drivers opens nothing")
    })
}

/// Only on Linux is niceness a thread's own.
fn be_nice(niceness: i32) {
    if cfg!(target_os = "linux") {
        let _ = rustix::process::nice(niceness);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use tokio::sync::oneshot;

    use super::*;

    #[tokio::test]
    async fn a_long_job_holds_up_only_its_own_workloads_long_jobs_and_stops_on_a_hang_up() {
        let turns = || Turns { short: Semaphore::new(1).into(), long: Semaphore::new(1).into() };
        let (noisy, quiet) = (turns(), turns());
        let cpu = |turns| Cpu { turns, priority: Priority::Interactive };
        let (started, has_started) = oneshot::channel();
        let mut endless = Box::pin(cpu(&noisy).run(true, |hang_up| {
            started.send(()).unwrap();
            std::iter::repeat(()).try_for_each(|()| hang_up.check())
        }));
        tokio::select! { _ = &mut endless => unreachable!(), _ = has_started => {} }

        let (ran, has_run) = mpsc::channel();
        let mut queued = Box::pin(cpu(&noisy).run(true, move |_| Ok(ran.send(()))));
        let others = async { (cpu(&noisy).run(false, |_| Ok(1)).await, cpu(&quiet).run(true, |_| Ok(2)).await) };
        tokio::select! {
            biased;
            _ = &mut queued => unreachable!(),
            (own, other) = others => assert_eq!((own.unwrap(), other.unwrap()), (1, 2)),
        }

        drop((queued, endless));
        assert_eq!(cpu(&noisy).run(true, |_| Ok(3)).await.unwrap(), 3);
        assert!(has_run.recv().is_err());
    }
}
