//! A request's side of the dispatcher: finding a worker, and hearing from it.

use std::sync::Arc;

use aloft_policy::fleet::{MachineId, RequestId, RouteRequest};
use aloft_types::protocol::{Command, Sequence, SequenceId, TokenBytes, Update};
use jiff::Timestamp;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::{Dispatcher, Host, State};

/// Counts as demand until it is dropped.
pub struct Job<'a> {
    dispatcher: &'a Dispatcher,
    id: RequestId,
    /// For a job with a grammar.
    token_bytes: Option<Arc<TokenBytes>>,
}

/// Some of a job's sequences, on one worker.
pub struct Attempt {
    pub host: Arc<Host>,
    /// Each update has its sequence's number in the request. They end when every sequence has, or when
    /// the worker is lost. The channel never makes a worker wait; `max_tokens` is what bounds it.
    pub updates: UnboundedReceiver<(usize, Update)>,
}

/// Where one sequence's updates go.
pub(super) struct Route {
    pub job: RequestId,
    pub number: usize,
    pub updates: UnboundedSender<(usize, Update)>,
}

pub(super) struct Running {
    machine: MachineId,
    /// Each sequence's number in the request, and its id on this worker.
    sequences: Vec<(usize, SequenceId)>,
}

impl Dispatcher {
    pub(crate) fn open_job(&self, ask: RouteRequest, token_bytes: Option<Arc<TokenBytes>>) -> Job<'_> {
        Job { dispatcher: self, id: self.state.lock().fleet.arrive(Timestamp::now(), ask), token_bytes }
    }
}

impl Job<'_> {
    /// Waits, with no limit of its own, for a worker to have the model. Each sequence comes with its
    /// number in the request, and is given its id here.
    pub async fn start(&self, mut sequences: Vec<(usize, Sequence)>) -> Attempt {
        let (mut ticks, mut has_stirred) = (self.dispatcher.ticks(), false);
        loop {
            if let Some(attempt) = self.try_start(&mut sequences) {
                return attempt;
            }
            if !std::mem::replace(&mut has_stirred, true) {
                self.dispatcher.stirred.notify_one();
            }
            let _ = ticks.changed().await;
        }
    }

    pub fn cancel(&self) {
        self.dispatcher.state.lock().cancel(self.id);
    }

    pub fn cancel_one(&self, number: usize) {
        self.dispatcher.state.lock().cancel_where(self.id, |other| other == number);
    }

    fn try_start(&self, sequences: &mut Vec<(usize, Sequence)>) -> Option<Attempt> {
        let state = &mut *self.dispatcher.state.lock();
        let machine = state.fleet.route(Timestamp::now(), self.id)?;
        let link = state.links.get_mut(&machine)?;
        let (sender, updates) = unbounded_channel();
        for (number, sequence) in sequences.iter_mut() {
            state.serial += 1;
            sequence.id = SequenceId(state.serial);
            link.routes.insert(sequence.id, Route { job: self.id, number: *number, updates: sender.clone() });
        }
        let ids = sequences.iter().map(|(number, sequence)| (*number, sequence.id)).collect();
        state.attempts.insert(self.id, Running { machine, sequences: ids });
        if let Some((token_bytes, (_, first))) = self.token_bytes.as_ref().zip(sequences.first())
            && link.spelled.insert(first.model.clone())
        {
            link.send(Command::SetVocabulary { model: first.model.clone(), token_bytes: Arc::clone(token_bytes) });
        }
        link.send(Command::Start(sequences.drain(..).map(|(_, sequence)| sequence).collect()));
        Some(Attempt { host: Arc::clone(&link.host), updates })
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        let mut state = self.dispatcher.state.lock();
        state.cancel(self.id);
        state.attempts.remove(&self.id);
        state.fleet.finish(self.id);
    }
}

impl State {
    pub(super) fn cancel(&self, job: RequestId) {
        self.cancel_where(job, |_| true);
    }

    fn cancel_where(&self, job: RequestId, wanted: impl Fn(usize) -> bool) {
        let Some(Running { machine, sequences }) = self.attempts.get(&job) else { return };
        let Some(link) = self.links.get(machine) else { return };
        let live = sequences.iter().filter(|(number, id)| wanted(*number) && link.routes.contains_key(id));
        live.for_each(|&(_, id)| link.send(Command::Cancel(id)));
    }
}
