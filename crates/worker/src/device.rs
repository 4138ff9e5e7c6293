//! One device's thread: it obeys commands between steps, and gives each of its models a turn.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use aloft_engine::{Engine, Turns};
use aloft_grammar::Pool;
use aloft_managed::AdapterLocator;
use aloft_types::Priority;
use aloft_types::protocol::{Command, Ending, Message, Report, SequenceId, Update};

use crate::device_timer::DeviceTimer;
use crate::grammars::Grammars;
use crate::input::{Input, Loader, MessageSink, send};
use crate::model_manager::ModelManager;
use crate::watchdog::Watchdog;

const STATS_INTERVAL: Duration = Duration::from_secs(1);

/// The handle on a device's thread. Dropping it stops the thread.
pub struct DeviceWorker {
    inputs: Sender<Input>,
    thread: JoinHandle<()>,
    pub watchdog: Arc<Watchdog>,
}

struct StepLoop {
    models: ModelManager,
    turns: Turns,
    grammars: Grammars,
    sink: MessageSink,
    watchdog: Arc<Watchdog>,
    timer: DeviceTimer,
    inbox: Receiver<Input>,
    /// Inputs that were read in the middle of a step.
    early: VecDeque<Input>,
    /// The start of the first step that the gateway has had no statistics of.
    unreported_since: Option<Instant>,
}

impl DeviceWorker {
    pub fn spawn(
        loader: Loader,
        locate: AdapterLocator,
        timer: DeviceTimer,
        grammars: Arc<Pool>,
    ) -> std::io::Result<Self> {
        let (inputs, inbox) = mpsc::channel();
        let watchdog = Arc::<Watchdog>::default();
        let steps = StepLoop {
            models: ModelManager::new(loader, locate, inputs.clone(), Arc::clone(&watchdog)),
            turns: Turns::default(),
            grammars: Grammars::new(grammars, inputs.clone()),
            sink: Box::new(drop),
            watchdog: Arc::clone(&watchdog),
            timer,
            inbox,
            early: VecDeque::new(),
            unreported_since: None,
        };
        let thread = thread::Builder::new().name("worker".into()).spawn(move || steps.run())?;
        Ok(Self { inputs, thread, watchdog })
    }

    pub fn connect(&self, sink: MessageSink) {
        let _ = self.inputs.send(Input::Connect(sink));
    }

    pub fn obey(&self, command: Command) {
        let _ = self.inputs.send(Input::Command(command));
    }

    pub fn has_crashed(&self) -> bool {
        self.thread.is_finished()
    }
}

impl Drop for DeviceWorker {
    fn drop(&mut self) {
        let _ = self.inputs.send(Input::Stop);
    }
}

impl StepLoop {
    /// Returns when it is told to stop, or its device is lost.
    fn run(mut self) {
        while !self.models.engines().any(|engine| engine.is_lost()) {
            self.watchdog.note_progress();
            self.report_stats_if_due();
            self.models.start_ready(&mut self.sink);
            match self.early.pop_front().or_else(|| self.inbox.try_recv().ok()) {
                Some(Input::Stop) => return,
                Some(input) => self.handle(input),
                None => self.step_or_wait(),
            }
        }
    }

    fn handle(&mut self, input: Input) {
        if needs_the_device(&input) {
            self.models.finish_launched(&mut self.sink);
        }
        match input {
            Input::Command(command) => self.obey(command),
            Input::Loaded(replica, outcome) => self.models.receive(*replica, outcome, &mut self.sink),
            Input::AdapterLoaded { model, id, outcome } => {
                self.models.receive_adapter(&model, &id, outcome, &mut self.sink)
            }
            Input::MaskReady(id, _) => self.take_mask(id),
            Input::Connect(sink) => {
                self.grammars.cancel_all();
                self.models.cancel_all();
                self.sink = sink;
            }
            Input::Stop => {}
        }
    }

    fn step_or_wait(&mut self) {
        let mut engines: Vec<&mut Engine> = self.models.engines().collect();
        if !engines.iter().any(|engine| engine.is_ready()) {
            self.watchdog.note_idle();
            self.timer.set_busy(false);
            return self.early.extend(self.inbox.recv());
        }
        self.timer.set_busy(true);
        self.unreported_since.get_or_insert_with(Instant::now);
        let mut is_outranked = |priority| {
            self.watchdog.note_progress();
            self.early.extend(self.inbox.try_iter());
            self.early.iter().any(|input| outranks(input, priority))
        };
        let mut send_own_part = |report| send(&mut self.sink, self.timer.own_part(report));
        self.turns.take(&mut engines, &mut send_own_part, &mut is_outranked);
    }

    fn report_stats_if_due(&mut self) {
        let Some(since) = self.unreported_since else { return };
        if since.elapsed() >= STATS_INTERVAL || self.models.engines().all(|engine| engine.urgency().is_none()) {
            self.unreported_since = None;
            (self.sink)(Message::Stats(self.models.take_stats()));
        }
    }

    fn obey(&mut self, command: Command) {
        let mut report = Report::new();
        match command {
            Command::Start(sequences) => {
                for sequence in sequences {
                    let id = sequence.id;
                    match sequence.grammar.clone().filter(|_| self.models.has(&sequence.model)) {
                        Some(grammar) => {
                            let problem = self.grammars.compile(sequence, grammar).err();
                            report.extend(problem.map(|problem| (id, Update::Ended(Ending::Unenforceable(problem)))));
                        }
                        None => self.models.start(sequence, None, &mut report),
                    }
                }
            }
            Command::SetVocabulary { model, token_bytes } => self.grammars.learn(model, token_bytes),
            Command::Cancel(id) if self.grammars.cancel(id) => report.push((id, Update::Ended(Ending::Cancelled))),
            Command::Cancel(id) => self.models.cancel(id, &mut report),
            Command::SetReplicas(replicas) => {
                self.grammars.keep(&replicas);
                self.models.set_replicas(replicas, &mut self.sink);
            }
            Command::Shutdown => self.obey(Command::SetReplicas(Vec::new())),
        }
        send(&mut self.sink, report);
    }

    fn take_mask(&mut self, id: SequenceId) {
        let Some((sequence, masks)) = self.grammars.take_if_ready(id) else {
            return self.models.engines().for_each(|engine| engine.await_mask(id));
        };
        let mut report = Report::new();
        match masks.problem() {
            Some(problem) => report.push((id, Update::Ended(Ending::Unenforceable(problem)))),
            None => self.models.start(sequence, Some(masks), &mut report),
        }
        send(&mut self.sink, report);
    }
}

/// A step that has been launched must end first, or it would be billed for the time that this input takes.
fn needs_the_device(input: &Input) -> bool {
    matches!(input, Input::Loaded(..) | Input::Command(Command::SetReplicas(_) | Command::Shutdown))
}

fn outranks(input: &Input, priority: Priority) -> bool {
    match input {
        Input::Command(Command::Start(sequences)) => sequences.iter().any(|sequence| sequence.priority < priority),
        Input::MaskReady(_, other) => *other < priority,
        _ => false,
    }
}
