//! One budget for the memory of all requests in flight.
//!
//! A workload's share is a dynamic threshold (Choudhury and Hahne, 1998): it may hold a multiple of what is free. So
//! its share shrinks as the budget fills, and however much it asks for, some is left for the others.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use aloft_types::{ApiError, ErrorKind};
use bytesize::ByteSize;

/// A hold is counted in these, so that most of a stream's tokens touch no shared counter.
const UNIT_BYTES: usize = 4 << 10;
/// An answer is held as events, folded, and then rendered.
const COPIES_OF_ANSWER: usize = 3;

pub struct MemoryBudget {
    limit: usize,
    held: AtomicUsize,
}

/// What one workload holds of the budget.
pub struct Account {
    budget: Arc<MemoryBudget>,
    held: AtomicUsize,
}

/// As a workload's memory runs out, these are refused in order.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Purpose {
    /// A line of a batch, which can wait.
    BatchLine,
    Request,
    /// The output of a request that has been admitted.
    Answer,
}

/// Memory that counts against a workload until this is dropped.
pub struct Hold {
    account: Arc<Account>,
    purpose: Purpose,
    bytes: usize,
}

/// A value, and the hold that counts its memory.
pub struct Held<T> {
    pub value: T,
    pub memory: Hold,
}

impl MemoryBudget {
    pub fn new(limit: u64) -> Arc<Self> {
        Arc::new(Self { limit: limit as usize, held: AtomicUsize::new(0) })
    }

    pub fn limit(&self) -> usize {
        self.limit
    }
}

impl Account {
    pub fn new(budget: &Arc<MemoryBudget>) -> Arc<Self> {
        Arc::new(Self { budget: Arc::clone(budget), held: AtomicUsize::new(0) })
    }

    pub fn held(&self) -> usize {
        self.held.load(Relaxed)
    }

    /// It is empty until it is resized.
    pub fn hold(self: &Arc<Self>, purpose: Purpose) -> Hold {
        Hold { account: Arc::clone(self), purpose, bytes: 0 }
    }
}

impl Purpose {
    /// How much a workload may hold for each byte that is free.
    fn threshold(self) -> f64 {
        match self {
            Self::BatchLine => 0.5,
            Self::Request => 1.0,
            Self::Answer => 3.0,
        }
    }
}

impl Hold {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// An empty one, for the same workload and purpose.
    pub fn another(&self) -> Self {
        self.account.hold(self.purpose)
    }

    pub fn grow(&mut self, more: usize) -> Result<(), ApiError> {
        self.resize(self.bytes + more)
    }

    /// An error changes nothing. Shrinking never fails.
    pub fn resize(&mut self, bytes: usize) -> Result<(), ApiError> {
        let before = self.bytes;
        self.force(bytes);
        if counted(bytes) > counted(before) && !self.is_within_share() {
            self.force(before);
            return Err(self.refusal(bytes));
        }
        Ok(())
    }

    /// For memory that is already in use. It may take the workload past its share, and so stop its next request.
    pub fn force(&mut self, bytes: usize) {
        // The counters wrap, so adding the difference shrinks them too.
        let difference = counted(bytes).wrapping_sub(counted(self.bytes));
        self.bytes = bytes;
        if difference != 0 {
            self.account.held.fetch_add(difference, Relaxed);
            self.account.budget.held.fetch_add(difference, Relaxed);
        }
    }

    fn is_within_share(&self) -> bool {
        let budget = &self.account.budget;
        let free = budget.limit.saturating_sub(budget.held.load(Relaxed));
        self.account.held() as f64 <= free as f64 * self.purpose.threshold()
    }

    fn refusal(&self, bytes: usize) -> ApiError {
        let threshold = self.purpose.threshold();
        let largest_share = self.account.budget.limit as f64 * threshold / (1.0 + threshold);
        let size = |bytes: usize| ByteSize(bytes as u64);
        let (what, bytes) = match self.purpose {
            Purpose::Answer => ("answer", bytes * COPIES_OF_ANSWER),
            Purpose::BatchLine | Purpose::Request => ("request", bytes),
        };
        if counted(bytes) as f64 > largest_share {
            let message = format!(
                "this {what} needs about {} of the gateway's memory, and a workload may have {}; make it smaller, or \
                 raise `request_memory` under [server]",
                size(bytes),
                size(largest_share as usize),
            );
            return ApiError::new(ErrorKind::BodyTooLarge, message);
        }
        let message = format!(
            "this workload's requests and unread replies hold {} of the gateway's memory, which leaves no room for \
             this {what}; try again shortly",
            size(self.account.held()),
        );
        // A full queue would send the request to its fallback, whose answer needs the same memory.
        let kind = if self.purpose == Purpose::Answer { ErrorKind::RateLimited } else { ErrorKind::QueueFull };
        ApiError::retryable(kind, message)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.force(0);
    }
}

impl<T> Deref for Held<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

/// So that a reply's body counts until the socket has taken it.
impl<T: AsRef<[u8]>> AsRef<[u8]> for Held<T> {
    fn as_ref(&self) -> &[u8] {
        self.value.as_ref()
    }
}

fn counted(bytes: usize) -> usize {
    bytes.next_multiple_of(UNIT_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn fill(account: &Arc<Account>, purpose: Purpose) -> Hold {
        let mut hold = account.hold(purpose);
        while hold.grow(MIB).is_ok() {}
        hold
    }

    #[test]
    fn each_greedy_workload_leaves_half_of_what_it_found() {
        let budget = MemoryBudget::new(1 << 30);
        let holds: Vec<_> = (0..4).map(|_| fill(&Account::new(&budget), Purpose::Request)).collect();
        assert_eq!(holds.iter().map(|hold| hold.bytes() / MIB).collect::<Vec<_>>(), [512, 256, 128, 64]);
    }

    #[test]
    fn batches_leave_room_for_requests_and_requests_for_their_answers() {
        let account = Account::new(&MemoryBudget::new(120 << 20));
        let holds = [Purpose::BatchLine, Purpose::Request, Purpose::Answer].map(|purpose| fill(&account, purpose));
        assert_eq!(holds.each_ref().map(|hold| hold.bytes() / MIB), [40, 20, 30]);
        let mut next = account.hold(Purpose::Request);
        assert_eq!(next.resize(1).unwrap_err().kind, ErrorKind::QueueFull);
        assert_eq!(next.resize(61 * MIB).unwrap_err().kind, ErrorKind::BodyTooLarge);
    }

    #[test]
    fn the_budget_is_never_passed_and_all_of_it_comes_back() {
        for seed in 0..200 {
            let (mut random, budget) = (fastrand::Rng::with_seed(seed), MemoryBudget::new(8 << 20));
            let accounts = [(); 3].map(|()| Account::new(&budget));
            let purposes = [Purpose::BatchLine, Purpose::Request, Purpose::Answer];
            let mut holds: Vec<_> = (0..18).map(|index| accounts[index % 3].hold(purposes[index / 6])).collect();
            for _ in 0..200 {
                let (hold, bytes) = (&mut holds[random.usize(..18)], random.usize(..2 * MIB));
                let before = hold.bytes();
                let outcome = hold.resize(bytes);
                assert_eq!(hold.bytes(), if outcome.is_ok() { bytes } else { before }, "seed {seed}");
                assert!(outcome.is_ok() || bytes > before, "seed {seed}");
                let sum: usize = holds.iter().map(|hold| counted(hold.bytes())).sum();
                assert!(sum == budget.held.load(Relaxed) && sum < budget.limit, "seed {seed}");
            }
            drop(holds);
            assert_eq!(budget.held.load(Relaxed) + accounts.iter().map(|account| account.held()).sum::<usize>(), 0);
        }
    }
}
