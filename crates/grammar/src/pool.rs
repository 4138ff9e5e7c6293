//! The threads that do all of a worker's grammar work, so that no step does any.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use aloft_types::Priority;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::STACK_BYTES;
use crate::fair_queue::{Class, FairQueue};

/// Each class of job has a thread for this many cores, within these limits. One workload may use all but one of them.
const CORES_PER_THREAD: usize = 4;
const LEAST_THREADS: usize = 2;
const MOST_THREADS: usize = 16;

/// It is queued again for as long as it returns `Continue`.
type Job = Box<dyn FnMut() -> ControlFlow<()> + Send>;

/// The threads end when this and all its [`Lane`]s have been dropped.
pub struct Pool(Arc<Shared>);

/// One workload's way into a pool.
pub struct Lane {
    pool: Arc<Pool>,
    index: usize,
}

struct Shared {
    /// `None` once the pool has been dropped.
    queue: Mutex<Option<FairQueue<Job>>>,
    /// By class.
    has_work: [Condvar; 2],
}

impl Pool {
    pub fn spawn(cores: usize) -> std::io::Result<Arc<Self>> {
        let threads = (cores / CORES_PER_THREAD).clamp(LEAST_THREADS, MOST_THREADS);
        let queue = Mutex::new(Some(FairQueue::new(threads - 1)));
        let pool = Self(Arc::new(Shared { queue, has_work: Default::default() }));
        for (class, name) in [(Class::Quick, "grammars"), (Class::Slow, "slow-grammars")] {
            for _ in 0..threads {
                let shared = Arc::clone(&pool.0);
                thread::Builder::new().name(name.into()).stack_size(STACK_BYTES).spawn(move || shared.work(class))?;
            }
        }
        Ok(Arc::new(pool))
    }

    pub fn lane(self: &Arc<Self>, workload: &Arc<str>, priority: Priority) -> Lane {
        let index = self.0.queue.lock().as_mut().map_or(0, |queue| queue.lane(workload, priority));
        Lane { pool: Arc::clone(self), index }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.0.queue.lock().take();
        self.0.has_work.iter().for_each(|threads| _ = threads.notify_all());
    }
}

impl Lane {
    /// The job is queued again for as long as it returns `Continue`. It must not panic.
    pub fn submit(&self, job: impl FnMut() -> ControlFlow<()> + Send + 'static) {
        if let Some(queue) = self.pool.0.queue.lock().as_mut() {
            queue.push(self.index, Box::new(job));
            self.pool.0.call_thread(queue, self.index);
        }
    }
}

impl Shared {
    fn work(&self, class: Class) {
        if class == Class::Slow {
            yield_cores_to_steps();
        }
        let mut guard = self.queue.lock();
        while let Some(queue) = guard.as_mut() {
            let Some((lane, mut job)) = queue.start(class) else {
                self.has_work[class as usize].wait(&mut guard);
                continue;
            };
            self.call_thread(queue, lane);
            let started = Instant::now();
            let unfinished = MutexGuard::unlocked(&mut guard, move || job().is_continue().then_some(job));
            let Some(queue) = guard.as_mut() else { return };
            if let Some(job) = unfinished {
                queue.push(lane, job);
            }
            queue.finish(lane, started.elapsed());
            self.call_thread(queue, lane);
        }
    }

    fn call_thread(&self, queue: &FairQueue<Job>, lane: usize) {
        if let Some(class) = queue.wants(lane) {
            self.has_work[class as usize].notify_one();
        }
    }
}

/// A step that lost its core to this thread would be billed for the delay. On Linux, each thread has its own niceness.
fn yield_cores_to_steps() {
    #[cfg(target_os = "linux")]
    let _ = rustix::process::nice(10);
}
