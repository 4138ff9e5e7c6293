//! Threads that stay awake between the hundreds of short parallel loops in one step.
//!
//! Tasks are claimed one at a time, and the caller works too. So when the gateway's threads take a
//! core, the loop goes on without the helper that lost it.

use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use parking_lot::Mutex;

use crate::memory::Divided;

/// Polls before a waiting thread starts to offer its core to others.
const SPINS: usize = 1_000;
/// Longer than the gap between two steps, so helpers sleep only when the engine is idle.
const STAY_AWAKE: Duration = Duration::from_millis(2);

/// Fewer are not worth another thread.
const LEAST_ZEROED_BYTES: usize = 128 << 10;

pub struct Pool {
    shared: Arc<Shared>,
    helpers: Vec<JoinHandle<()>>,
    one_caller: Mutex<()>,
}

#[derive(Default)]
struct Shared {
    /// Points into the stack of `for_each`, which outlasts every task of the job.
    job: AtomicPtr<Job<'static>>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    panicked: AtomicBool,
    sleepers: AtomicUsize,
    closed: AtomicBool,
}

struct Job<'a> {
    tasks: usize,
    run: &'a (dyn Fn(usize) + Sync),
}

impl Pool {
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let mut pool = Self { shared: Arc::default(), helpers: Vec::new(), one_caller: Mutex::new(()) };
        for index in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let builder = thread::Builder::new().name(format!("kernels-{index}"));
            pool.helpers.push(builder.spawn(move || shared.help())?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.helpers.len() + 1
    }

    /// Runs `run(0)` to `run(tasks - 1)`, each once, and returns when all have ended.
    pub fn for_each(&self, tasks: usize, run: impl Fn(usize) + Sync) {
        if tasks <= 1 || self.helpers.is_empty() {
            return (0..tasks).for_each(run);
        }
        let _turn = self.one_caller.lock();
        let shared = &*self.shared;
        let job = Job { tasks, run: &run };
        shared.job.store(std::ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        shared.unfinished.store(tasks, Relaxed);
        shared.unclaimed.store(tasks, SeqCst);
        if shared.sleepers.load(SeqCst) > 0 {
            self.helpers.iter().for_each(|helper| helper.thread().unpark());
        }
        shared.work();
        while !spin_until(|| shared.unfinished.load(Acquire) == 0) {
            thread::yield_now();
        }
        assert!(!shared.panicked.swap(false, Relaxed), "a kernel task panicked");
    }

    /// With many threads, one of them alone would take longer to clear a buffer than all of them take to fill it.
    pub fn zeroed<T: Zeroable + Copy + Send>(&self, len: usize) -> Vec<T> {
        let mut items = Vec::with_capacity(len);
        let part = len.div_ceil(self.threads()).max(LEAST_ZEROED_BYTES / size_of::<T>());
        self.for_each_chunk(&mut items.spare_capacity_mut()[..len], part, |_, part| part.fill(MaybeUninit::zeroed()));
        // SAFETY: each of these items has just been zeroed, which is a valid `T`.
        unsafe { items.set_len(len) };
        items
    }

    /// The parallel form of `items.chunks_mut(len).enumerate()`.
    pub fn for_each_chunk<T: Send>(&self, items: &mut [T], len: usize, run: impl Fn(usize, &mut [T]) + Sync) {
        let total = items.len();
        let items = Divided::new(items);
        self.for_each(total.div_ceil(len), |index| {
            let offset = index * len;
            // SAFETY: each index is run once, and chunks with different indexes do not overlap.
            run(index, unsafe { items.part(offset, len.min(total - offset)) });
        });
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closed.store(true, SeqCst);
        for helper in self.helpers.drain(..) {
            helper.thread().unpark();
            let _ = helper.join();
        }
    }
}

impl Shared {
    fn help(&self) {
        let mut last_busy = Instant::now();
        while !self.closed.load(SeqCst) {
            if spin_until(|| self.unclaimed.load(Relaxed) > 0) {
                self.work();
                last_busy = Instant::now();
            } else if last_busy.elapsed() < STAY_AWAKE {
                thread::yield_now();
            } else {
                self.sleepers.fetch_add(1, SeqCst);
                if self.unclaimed.load(SeqCst) == 0 {
                    thread::park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
                last_busy = Instant::now();
            }
        }
    }

    fn work(&self) {
        while let Ok(left) = self.unclaimed.fetch_update(Acquire, Relaxed, |left| left.checked_sub(1)) {
            // SAFETY: the claim above saw the store that published this job, and `for_each` neither
            // returns nor posts another job until the claimed task is counted as finished below.
            let job = unsafe { &*self.job.load(Relaxed) };
            if catch_unwind(AssertUnwindSafe(|| (job.run)(job.tasks - left))).is_err() {
                self.panicked.store(true, Relaxed);
            }
            self.unfinished.fetch_sub(1, Release);
        }
    }
}

fn spin_until(ready: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS {
        if ready() {
            return true;
        }
        std::hint::spin_loop();
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_whether_helpers_are_awake_or_asleep() {
        let pool = Pool::new(4).unwrap();
        for round in 0..500 {
            if round % 100 == 0 {
                thread::sleep(STAY_AWAKE * 3);
            }
            let mut counts = vec![0; round];
            pool.for_each_chunk(&mut counts, 7, |index, chunk| chunk.iter_mut().for_each(|count| *count += index + 1));
            assert!(counts.iter().enumerate().all(|(at, &count)| count == at / 7 + 1));
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_survives() {
        let pool = Pool::new(2).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| pool.for_each(8, |task| assert_ne!(task, 5)))).is_err());
        let ran = AtomicUsize::new(0);
        pool.for_each(8, |_| _ = ran.fetch_add(1, Relaxed));
        assert_eq!(ran.into_inner(), 8);
    }
}
