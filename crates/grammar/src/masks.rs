//! One sequence's masks, which a [`Pool`](crate::Pool) computes one token ahead of the engine.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use aloft_types::TokenId;
use aloft_types::draw::Allowed;
use aloft_types::guess::Guess;
use llguidance::CancellationHandle;
use parking_lot::{Condvar, Mutex};

use crate::constraint::{Constraint, Forced, LazyCompiler};
use crate::pool::Lane;

/// A replay goes to the back of its workload's queue after this long.
const REPLAY_SLICE: Duration = Duration::from_millis(2);

/// The tokens that may come next, or why the grammar cannot say.
pub type Mask = Result<Allowed, String>;

/// Gives a draft's next guess, from the mask at that place, until it has no more.
pub type Guesser = Box<dyn FnMut(&Allowed, Option<Forced>) -> Option<Guess> + Send>;

/// It has at most one job in the pool. Dropping it cancels that job, even in the middle of a mask.
pub struct Masks {
    lane: Lane,
    shared: Arc<Shared>,
}

struct Shared {
    state: Mutex<State>,
    is_done: Condvar,
    wake: Box<dyn Fn() + Send + Sync>,
}

#[derive(Default)]
struct State {
    /// Both are `None` while a job is under way.
    mask: Option<Mask>,
    constraint: Option<Constraint>,
    /// Guesses at the tokens that `mask` is the first for, each with the mask that follows it.
    draft: Vec<(Guess, Allowed)>,
    latency: Duration,
    wants_wake: bool,
    is_cancelled: bool,
    cancellation: Option<CancellationHandle>,
}

/// Compiles if it must, takes some tokens, and computes the mask that follows them.
struct Job {
    shared: Arc<Shared>,
    source: Option<(Arc<LazyCompiler>, Arc<str>)>,
    constraint: Option<Constraint>,
    tokens: VecDeque<TokenId>,
    guesser: Option<Guesser>,
    /// `None` for a sequence's first mask, whose wait for the compiler says nothing of later masks.
    submitted: Option<Instant>,
}

impl Masks {
    /// Begins on the mask that follows `generated`. See [`Self::wake_when_ready`] for `wake`.
    pub fn start(
        lane: Lane,
        compiler: Arc<LazyCompiler>,
        grammar: Arc<str>,
        generated: &[TokenId],
        wake: impl Fn() + Send + Sync + 'static,
    ) -> Self {
        let shared = Arc::new(Shared { state: Mutex::default(), is_done: Condvar::new(), wake: Box::new(wake) });
        let (source, tokens) = (Some((compiler, grammar)), generated.iter().copied().collect());
        let mut job =
            Job { shared: Arc::clone(&shared), source, constraint: None, tokens, guesser: None, submitted: None };
        lane.submit(move || job.run());
        Self { lane, shared }
    }

    /// Begins on the next mask, and on a draft. Each of `tokens` was allowed by its own mask, and is not an end token.
    pub fn advance(&self, tokens: &[TokenId], guesser: Option<Guesser>) {
        let (shared, constraint) = (Arc::clone(&self.shared), self.shared.state.lock().constraint.take());
        let tokens = tokens.iter().copied().collect();
        let mut job = Job { shared, source: None, constraint, tokens, guesser, submitted: Some(Instant::now()) };
        self.lane.submit(move || job.run());
    }

    /// `None` if the mask is not ready within `limit`.
    pub fn take(&self, limit: Duration) -> Option<Mask> {
        let mut state = self.shared.state.lock();
        self.shared.is_done.wait_while_for(&mut state, |state| state.mask.is_none(), limit);
        state.mask.take()
    }

    /// The draft that came with the next mask. It is empty if that is not ready within `limit`.
    pub fn take_draft(&self, limit: Duration) -> Vec<(Guess, Allowed)> {
        let mut state = self.shared.state.lock();
        self.shared.is_done.wait_while_for(&mut state, |state| state.mask.is_none(), limit);
        if state.mask.is_some() { std::mem::take(&mut state.draft) } else { Vec::new() }
    }

    /// True if the mask is not ready. The pool then calls `wake` once it is.
    pub fn wake_when_ready(&self) -> bool {
        let mut state = self.shared.state.lock();
        state.wants_wake = state.mask.is_none();
        state.wants_wake
    }

    /// Why the mask that is ready could not be computed.
    pub fn problem(&self) -> Option<String> {
        self.shared.state.lock().mask.as_ref()?.as_ref().err().cloned()
    }

    /// How long the latest mask took to come.
    pub fn latency(&self) -> Duration {
        self.shared.state.lock().latency
    }
}

impl Drop for Masks {
    fn drop(&mut self) {
        let mut state = self.shared.state.lock();
        state.is_cancelled = true;
        state.cancellation.iter().for_each(CancellationHandle::cancel);
        let mut constraint = state.constraint.take();
        drop(state);
        // Freeing a large parser is slow too.
        if constraint.is_some() {
            self.lane.submit(move || {
                constraint.take();
                ControlFlow::Break(())
            });
        }
    }
}

impl Job {
    fn run(&mut self) -> ControlFlow<()> {
        if self.shared.state.lock().is_cancelled {
            return ControlFlow::Break(());
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| self.work()));
        let outcome = outcome.unwrap_or_else(|_| Err("the grammar compiler failed on this request".into()));
        let (mask, latency) = match outcome {
            Ok(Some((allowed, latency))) => (Ok(allowed), latency),
            Ok(None) => return ControlFlow::Continue(()),
            Err(problem) => (Err(problem), Duration::ZERO),
        };
        let draft = mask.as_ref().ok().and_then(|first| catch_unwind(AssertUnwindSafe(|| self.draft(first))).ok());

        let mut state = self.shared.state.lock();
        state.draft = draft.unwrap_or_default();
        (state.mask, state.constraint, state.latency) = (Some(mask), self.constraint.take(), latency);
        let wants_wake = std::mem::take(&mut state.wants_wake) && !state.is_cancelled;
        drop(state);
        self.shared.is_done.notify_one();
        if wants_wake {
            (self.shared.wake)();
        }
        ControlFlow::Break(())
    }

    /// It works on a copy of the constraint. A guess that the grammar fails on only ends the draft.
    fn draft(&mut self, first: &Allowed) -> Vec<(Guess, Allowed)> {
        let Some((guesser, constraint)) = self.guesser.as_mut().zip(self.constraint.as_ref()) else {
            return Vec::new();
        };
        let (mut draft, mut ahead) = (Vec::<(Guess, Allowed)>::new(), Cow::Borrowed(constraint));
        loop {
            let allowed = draft.last().map_or(first, |(_, allowed)| allowed);
            let Some(guess) = guesser(allowed, ahead.forced(allowed)) else { return draft };
            let Ok(next) = ahead.to_mut().advance(guess.token).and_then(|()| ahead.to_mut().allowed()) else {
                return draft;
            };
            draft.push((guess, next));
        }
    }

    /// The mask and its latency. `None` if there is more to replay.
    fn work(&mut self) -> Result<Option<(Allowed, Duration)>, String> {
        let slice_ends = Instant::now() + REPLAY_SLICE;
        if let Some((compiler, grammar)) = self.source.take() {
            let constraint = self.constraint.insert(compiler.get()?.start(&grammar, &[])?);
            let mut state = self.shared.state.lock();
            state.cancellation = constraint.cancellation();
            if state.is_cancelled {
                return Ok(None);
            }
        }
        let constraint = self.constraint.as_mut().ok_or("the grammar has already failed")?;
        while let Some(token) = self.tokens.pop_front() {
            constraint.advance(token)?;
            if !self.tokens.is_empty() && Instant::now() > slice_ends {
                return Ok(None);
            }
        }
        let since = self.submitted.unwrap_or_else(Instant::now);
        Ok(Some((constraint.allowed()?, since.elapsed())))
    }
}
