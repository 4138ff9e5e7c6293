//! The gateway's end of one worker's connection.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use aloft_fleet::{Host, LinkActivity, WorkerLink};
use aloft_types::protocol::{Command, Ending, Replica, Report, Sequence, SequenceId, TokenBytes, Update};
use aloft_types::{GpuReading, WorkerStats};
use parking_lot::Mutex;
use tokio::sync::mpsc::UnboundedSender;

use crate::telemetry::LinkMetrics;

/// What a request hears during an attempt.
pub enum Delivery {
    /// With its sequence's number in the request.
    Update(usize, Update),
    /// The router wants the request elsewhere.
    Migrate,
}

/// Where the updates of one attempt's sequences go.
#[derive(Clone)]
pub struct Recipient {
    pub model: usize,
    pub is_batch_line: bool,
    /// It never makes a worker wait. `max_tokens` is what bounds it.
    pub deliveries: UnboundedSender<Delivery>,
}

pub struct Link {
    state: Mutex<State>,
    metrics: LinkMetrics,
}

struct State {
    host: Arc<Host>,
    /// `None` once the link is closed.
    commands: Option<Box<dyn Fn(Command) + Send>>,
    /// Each with its number in its request.
    sequences: HashMap<SequenceId, (usize, Recipient)>,
    sequences_started: u64,
    /// The versions whose vocabularies the worker has been sent.
    vocabularies: HashSet<String>,
    activity: LinkActivity,
}

impl Link {
    pub fn new(host: Arc<Host>, commands: Box<dyn Fn(Command) + Send>, metrics: LinkMetrics) -> Self {
        let state = State {
            host,
            commands: Some(commands),
            sequences: HashMap::new(),
            sequences_started: 0,
            vocabularies: HashSet::new(),
            activity: LinkActivity::default(),
        };
        Self { state: Mutex::new(state), metrics }
    }

    pub fn host(&self) -> Arc<Host> {
        Arc::clone(&self.state.lock().host)
    }

    /// Gives each sequence an id, and returns those with the sequences' numbers. `vocabulary` is for a grammar.
    /// On a closed link nothing is started, and so nothing is ever delivered.
    pub fn start(
        &self,
        mut sequences: Vec<(usize, Sequence)>,
        vocabulary: Option<&Arc<TokenBytes>>,
        recipient: Recipient,
    ) -> Vec<(usize, SequenceId)> {
        let state = &mut *self.state.lock();
        let Some(send) = &state.commands else { return Vec::new() };
        for (number, sequence) in &mut sequences {
            state.sequences_started += 1;
            sequence.id = SequenceId(state.sequences_started);
            state.sequences.insert(sequence.id, (*number, recipient.clone()));
        }
        if let Some((token_bytes, (_, first))) = vocabulary.zip(sequences.first())
            && state.vocabularies.insert(first.model.clone())
        {
            send(Command::SetVocabulary { model: first.model.clone(), token_bytes: Arc::clone(token_bytes) });
        }
        let ids = sequences.iter().map(|(number, sequence)| (*number, sequence.id)).collect();
        send(Command::Start(sequences.into_iter().map(|(_, sequence)| sequence).collect()));
        ids
    }

    pub fn cancel(&self, ids: impl Iterator<Item = SequenceId>) {
        let state = self.state.lock();
        for id in ids.filter(|id| state.sequences.contains_key(id)) {
            state.send(Command::Cancel(id));
        }
    }

    /// Passes one step's updates on to their requests.
    pub fn deliver(&self, report: Report) {
        let state = &mut *self.state.lock();
        let mut step_model = None;
        let mut shares = Vec::new();
        for (id, update) in report {
            let Some((number, recipient)) = state.sequences.get(&id) else { continue };
            let is_last = matches!(update, Update::Ended(_));
            if let Update::Used(time) = update {
                step_model = Some(recipient.model);
                shares.push((time, recipient.is_batch_line));
            }
            let _ = recipient.deliveries.send(Delivery::Update(*number, update));
            if is_last {
                state.sequences.remove(&id);
            }
        }
        if let Some(model) = step_model {
            self.metrics.count_step(shares.len());
            state.activity.steps.record(model, &shares);
        }
    }

    pub fn add_stats(&self, mut stats: WorkerStats) {
        self.metrics.count_activity(&stats.activity);
        let activity = &mut self.state.lock().activity;
        if let Some(earlier) = activity.stats.take() {
            stats.activity += earlier.activity;
            stats.kv_pages.splice(..0, earlier.kv_pages);
        }
        activity.stats = Some(stats);
    }

    pub fn set_gpus(&self, mut gpus: Vec<GpuReading>) {
        let mut state = self.state.lock();
        gpus.truncate(state.host.hello.devices);
        state.activity.gpus = Some(gpus);
    }

    /// Its sequences are lost: their updates stop, with no last word.
    pub fn close(&self) {
        let mut state = self.state.lock();
        state.sequences.clear();
        // What it holds may include this link's session, which takes the lock as it ends.
        let _commands = state.commands.take();
        drop(state);
    }
}

impl WorkerLink for Link {
    fn set_replicas(&self, replicas: Vec<Replica>) {
        let mut state = self.state.lock();
        state.vocabularies.retain(|model| replicas.iter().any(|replica| replica.model == *model));
        state.send(Command::SetReplicas(replicas));
    }

    fn set_host(&self, host: Arc<Host>) {
        self.state.lock().host = host;
    }

    fn take_activity(&self) -> LinkActivity {
        std::mem::take(&mut self.state.lock().activity)
    }

    /// Its sequences are handed back, not lost, so no request is to blame.
    fn shut_down(&self) {
        let mut state = self.state.lock();
        state.send(Command::Shutdown);
        for (_, (number, recipient)) in state.sequences.drain() {
            let _ = recipient.deliveries.send(Delivery::Update(number, Update::Ended(Ending::Cancelled)));
        }
        drop(state);
        self.close();
    }
}

impl State {
    fn send(&self, command: Command) {
        if let Some(send) = &self.commands {
            send(command);
        }
    }
}
