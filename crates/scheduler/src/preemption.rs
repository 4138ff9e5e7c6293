//! Preemption: who gives way when the batch is full, or pages run out.
//!
//! The lowest priority goes first, then the workload that holds the most, then its newest sequence.
//! So the oldest running sequence of the highest priority is never chosen, and there is always one
//! that gets nearer its end.

use crate::sequence::{Repeat, Sequence};
use crate::{Planned, Scheduler};

/// What one lane's running sequences hold.
#[derive(Clone, Copy, Default)]
struct LaneUsage {
    sequences: usize,
    pages: usize,
}

impl Scheduler {
    /// Finds a page for each running sequence that has outgrown its last.
    pub(crate) fn make_room(&mut self) {
        self.running.iter_mut().for_each(|sequence| sequence.trim(&mut self.pages));
        while !self.running.iter_mut().all(|sequence| sequence.try_grow(&mut self.pages)) {
            let victim = self.first_to_give_way(&self.lane_usage(), |_| true);
            let victim = victim.expect("a sequence that failed to grow is running");
            self.preempt(victim, self.repeat_of(victim, None));
        }
    }

    /// Preempts until no more are running than the limit allows.
    pub(crate) fn shed_sequences(&mut self) {
        while self.running.len() > self.limits.sequences
            && let Some(victim) = self.first_to_give_way(&self.lane_usage(), |_| true)
        {
            self.preempt(victim, Repeat::Free);
        }
    }

    /// Starts a lane's oldest waiting sequence, in place of any that are less deserving.
    pub(crate) fn admit(&mut self, lane: usize, plan: &[Planned]) -> bool {
        loop {
            let batch_has_room = self.running.len() < self.limits.sequences;
            // A spare page for each running sequence, so that nobody is preempted again at once.
            let headroom = self.running.len();
            let claimed = self.lanes[lane]
                .waiting
                .pop_front_if(|next| batch_has_room && next.try_claim(&mut self.pages, headroom));
            if let Some(sequence) = claimed {
                self.running.push(sequence);
                return true;
            }
            let Some(victim) = self.displaced_by(lane, batch_has_room, plan) else { return false };
            self.preempt(victim, self.repeat_of(victim, Some(lane)));
        }
    }

    pub(crate) fn preempt(&mut self, index: usize, repeat: Repeat) {
        let mut sequence = self.running.remove(index);
        if repeat == Repeat::Free {
            sequence.mark_paid();
        }
        sequence.release(&mut self.pages);
        self.lanes.requeue(sequence);
        self.preemptions += 1;
    }

    /// A workload pays for a preemption only if no other workload holds or wants the room.
    fn repeat_of(&self, victim: usize, newcomer: Option<usize>) -> Repeat {
        let workload = &self.lanes[self.running[victim].lane].workload;
        let mut lanes = self.running.iter().map(|sequence| sequence.lane).chain(newcomer);
        if lanes.all(|lane| self.lanes[lane].workload == *workload) { Repeat::Billed } else { Repeat::Free }
    }

    /// A lower priority always gives way. An equal does if it is paused or has had more tokens, and would still
    /// hold no less of what is short than the newcomer's workload.
    fn displaced_by(&self, lane: usize, batch_has_room: bool, plan: &[Planned]) -> Option<usize> {
        let lane_usage = self.lane_usage();
        let newcomer = self.lanes[lane].waiting.front()?;
        let has_surplus = |sequence: &Sequence| {
            let (theirs, ours) = (lane_usage[sequence.lane], lane_usage[lane]);
            if batch_has_room {
                theirs.pages - sequence.claim.count() >= ours.pages + newcomer.needed_pages()
            } else {
                theirs.sequences > ours.sequences + 1
            }
        };
        self.first_to_give_way(&lane_usage, |sequence| {
            let has_had_more = self.lanes[sequence.lane].served > self.lanes[lane].served;
            let is_ahead = sequence.priority == newcomer.priority && (has_had_more || sequence.is_paused);
            let gives_way = sequence.priority > newcomer.priority || (is_ahead && has_surplus(sequence));
            gives_way && plan.iter().all(|planned| planned.id != sequence.id)
        })
    }

    fn first_to_give_way(&self, lane_usage: &[LaneUsage], eligible: impl Fn(&Sequence) -> bool) -> Option<usize> {
        (0..self.running.len()).filter(|&index| eligible(&self.running[index])).max_by_key(|&index| {
            let sequence = &self.running[index];
            let LaneUsage { sequences, pages } = lane_usage[sequence.lane];
            (sequence.priority, (sequences > 1).then_some(pages), sequence.arrival)
        })
    }

    fn lane_usage(&self) -> Vec<LaneUsage> {
        let mut lane_usage = vec![LaneUsage::default(); self.lanes.iter().len()];
        for sequence in &self.running {
            lane_usage[sequence.lane].sequences += 1;
            lane_usage[sequence.lane].pages += sequence.claim.count();
        }
        lane_usage
    }
}
