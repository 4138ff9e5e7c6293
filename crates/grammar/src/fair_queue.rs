//! Which grammar job runs next: start-time fair queuing among workloads, weighted by priority.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use aloft_types::Priority;

/// A workload whose jobs have lately taken longer than this, on average, moves to the slow threads.
const SLOW_JOB: Duration = Duration::from_millis(5);
/// About how many jobs that average covers.
const AVERAGED_JOBS: u32 = 8;

/// Each class has threads of its own, since a job cannot be preempted.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Class {
    Quick,
    /// Background work, and workloads whose jobs are slow.
    Slow,
}

pub struct FairQueue<Job> {
    /// One for each workload and priority, and never removed.
    lanes: Vec<Lane<Job>>,
    /// The most jobs of one lane that run at once.
    concurrency: usize,
    /// The virtual time. A lane that has been idle starts from here, so it saves up no credit.
    now: Duration,
}

struct Lane<Job> {
    workload: Arc<str>,
    priority: Priority,
    waiting: VecDeque<Job>,
    running: usize,
    /// The time that its jobs have taken, divided by its weight.
    served: Duration,
    mean_job: Duration,
}

impl<Job> FairQueue<Job> {
    pub fn new(concurrency: usize) -> Self {
        Self { lanes: Vec::new(), concurrency, now: Duration::ZERO }
    }

    pub fn lane(&mut self, workload: &Arc<str>, priority: Priority) -> usize {
        let known = self.lanes.iter().position(|lane| lane.workload == *workload && lane.priority == priority);
        known.unwrap_or_else(|| {
            let (workload, waiting, zero) = (Arc::clone(workload), VecDeque::new(), Duration::ZERO);
            self.lanes.push(Lane { workload, priority, waiting, running: 0, served: zero, mean_job: zero });
            self.lanes.len() - 1
        })
    }

    pub fn push(&mut self, lane: usize, job: Job) {
        let lane = &mut self.lanes[lane];
        if lane.waiting.is_empty() && lane.running == 0 {
            lane.served = lane.served.max(self.now);
        }
        lane.waiting.push_back(job);
    }

    /// The class of thread that could start one of this lane's jobs now.
    pub fn wants(&self, lane: usize) -> Option<Class> {
        let Lane { priority, waiting, running, mean_job, .. } = &self.lanes[lane];
        let is_slow = *priority == Priority::Background || *mean_job > SLOW_JOB;
        (!waiting.is_empty() && *running < self.concurrency).then_some(if is_slow { Class::Slow } else { Class::Quick })
    }

    /// A job and its lane. [`Self::finish`] must follow.
    pub fn start(&mut self, class: Class) -> Option<(usize, Job)> {
        let eligible = (0..self.lanes.len()).filter(|&lane| self.wants(lane) == Some(class));
        let index = eligible.min_by_key(|&lane| (self.lanes[lane].served, self.lanes[lane].priority))?;
        let lane = &mut self.lanes[index];
        self.now = self.now.max(lane.served);
        lane.running += 1;
        Some((index, lane.waiting.pop_front()?))
    }

    pub fn finish(&mut self, lane: usize, time: Duration) {
        let lane = &mut self.lanes[lane];
        lane.running -= 1;
        lane.served += time / weight(lane.priority);
        lane.mean_job = (lane.mean_job * (AVERAGED_JOBS - 1) + time) / AVERAGED_JOBS;
    }
}

fn weight(priority: Priority) -> u32 {
    match priority {
        Priority::Critical => 16,
        Priority::Interactive => 4,
        Priority::Background => 1,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_is_shared_by_priority_and_workload_and_not_by_the_number_of_jobs() {
        let mut queue = FairQueue::new(1);
        let workloads =
            [("a", Priority::Critical, 1), ("b", Priority::Interactive, 1), ("c", Priority::Interactive, 4)];
        for (name, priority, millis) in workloads {
            let lane = queue.lane(&name.into(), priority);
            (0..1_000).for_each(|_| queue.push(lane, millis));
        }
        let mut used = [0; 3];
        while used.iter().sum::<u64>() < 600 {
            let (lane, millis) = queue.start(Class::Quick).unwrap();
            queue.finish(lane, Duration::from_millis(millis));
            used[lane] += millis;
        }
        assert_eq!(used, [400, 100, 100]);
    }

    #[test]
    fn slow_jobs_and_background_jobs_leave_the_quick_threads_free() {
        let mut queue = FairQueue::new(1);
        let (heavy, batch) =
            (queue.lane(&"a".into(), Priority::Critical), queue.lane(&"b".into(), Priority::Background));
        [heavy, heavy, batch].into_iter().for_each(|lane| queue.push(lane, ()));
        assert_eq!([queue.start(Class::Quick), queue.start(Class::Quick)], [Some((heavy, ())), None]);
        queue.finish(heavy, Duration::from_millis(140));
        assert_eq!([queue.wants(heavy), queue.wants(batch)], [Some(Class::Slow); 2]);
    }
}
