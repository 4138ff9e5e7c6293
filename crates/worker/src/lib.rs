//! Runs models for a gateway: commands come in, messages go out.
//!
//! Each device has a worker, and all of that worker's models take turns on one thread. The device does one step
//! at a time, so no moment of its time is charged twice.

mod device_router;
mod grammars;
mod interruption;
mod model_manager;
pub mod remote;
mod worker;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use aloft_grammar::Constraint;
use aloft_types::Priority;
use aloft_types::model::Model;
use aloft_types::protocol::{Command, Ending, Message, Replica, Report, Sequence, Update};

pub use worker::{GpuMonitor, Worker};

use grammars::{Compiled, Grammars};
use model_manager::ModelManager;

const STATS_INTERVAL: Duration = Duration::from_secs(1);

/// Finds a model's files and reads them. It runs on a thread of its own, beside the steps of other models.
pub type Loader = Arc<dyn Fn(&Replica) -> Result<Box<dyn Model>, String> + Send + Sync>;

/// Where a worker's messages go. It must not block.
pub type MessageSink = Box<dyn FnMut(Message) + Send>;

/// The handle on a worker's thread. Dropping it stops the worker.
struct DeviceWorker {
    inputs: Sender<Input>,
    thread: JoinHandle<()>,
    progress: Arc<Progress>,
}

enum Input {
    Command(Command),
    Connect(MessageSink),
    Loaded(Replica, Result<Box<dyn Model>, String>),
    Compiled(u64, Vec<Compiled>),
    Stop,
}

impl DeviceWorker {
    fn spawn(loader: Loader) -> std::io::Result<Self> {
        let ((inputs, inbox), progress) = (mpsc::channel(), Arc::<Progress>::default());
        let (models, grammars) = (ModelManager::new(loader, inputs.clone()), Grammars::spawn(inputs.clone())?);
        let steps = Steps { models, grammars, sink: Box::new(drop), progress: Arc::clone(&progress) };
        let thread = thread::Builder::new().name("worker".into()).spawn(move || steps.run(&inbox))?;
        Ok(Self { inputs, thread, progress })
    }

    fn connect(&self, sink: MessageSink) {
        let _ = self.inputs.send(Input::Connect(sink));
    }

    fn obey(&self, command: Command) {
        let _ = self.inputs.send(Input::Command(command));
    }

    fn has_crashed(&self) -> bool {
        self.thread.is_finished()
    }

    /// How many calls in a row, this one included, have found the worker in the same layer of one step.
    fn stalled_checks(&self) -> u32 {
        self.progress.0.fetch_update(Relaxed, Relaxed, |count| (count > 0).then_some(count + 1)).unwrap_or(0)
    }
}

impl Drop for DeviceWorker {
    fn drop(&mut self) {
        let _ = self.inputs.send(Input::Stop);
    }
}

/// 0 between steps. A step sets it to 1 at every layer, and whoever watches counts it up.
#[derive(Default)]
struct Progress(AtomicU32);

struct Steps {
    models: ModelManager,
    grammars: Grammars,
    sink: MessageSink,
    progress: Arc<Progress>,
}

impl Steps {
    fn run(mut self, inbox: &Receiver<Input>) {
        // Inputs that were read in the middle of a step.
        let mut early = VecDeque::new();
        // The start of the first step that the gateway has had no vitals of.
        let mut untold_since: Option<Instant> = None;
        loop {
            let is_due = |since: &mut Instant| {
                since.elapsed() >= STATS_INTERVAL || self.models.engines().all(|engine| engine.urgency().is_none())
            };
            if untold_since.take_if(is_due).is_some() {
                (self.sink)(Message::Stats(self.models.take_stats()));
            }
            let input = early.pop_front().or_else(|| inbox.try_recv().ok());
            if input.as_ref().is_some_and(needs_the_device) {
                self.models.finish_launched(&mut self.sink);
            }
            match input {
                Some(Input::Stop) => return,
                Some(Input::Command(command)) => self.obey(command),
                Some(Input::Loaded(replica, outcome)) => self.models.receive(replica, outcome, &mut self.sink),
                Some(Input::Compiled(epoch, compiled)) => self.start_compiled(epoch, compiled),
                Some(Input::Connect(sink)) => {
                    self.grammars.cancel_all();
                    self.models.engines().for_each(|engine| engine.end_all(&mut Report::new()));
                    self.sink = sink;
                }
                None => match self.models.next_turn() {
                    None => early.extend(inbox.recv()),
                    Some(engine) => {
                        untold_since.get_or_insert_with(Instant::now);
                        self.progress.0.store(1, Relaxed);
                        engine.step(&mut |report| send(&mut self.sink, report), &mut |priority| {
                            self.progress.0.store(1, Relaxed);
                            early.extend(inbox.try_iter());
                            early.iter().any(|input| outranks(input, priority))
                        });
                        self.progress.0.store(0, Relaxed);
                        if engine.is_lost() {
                            return;
                        }
                    }
                },
            }
        }
    }

    fn obey(&mut self, command: Command) {
        let mut report = Report::new();
        match command {
            Command::Start(sequences) => {
                let (bound, free): (Vec<_>, _) = sequences.into_iter().partition(|sequence| sequence.grammar.is_some());
                free.into_iter().for_each(|sequence| self.start(sequence, None, &mut report));
                if !bound.is_empty() {
                    self.grammars.compile(bound);
                }
            }
            Command::SetVocabulary { model, token_bytes } => self.grammars.learn(model, token_bytes),
            Command::Cancel(id) if self.grammars.cancel(id) => report.push((id, Update::Ended(Ending::Cancelled))),
            Command::Cancel(id) => {
                self.models.engines().for_each(|engine| engine.end(id, Ending::Cancelled, &mut report))
            }
            Command::SetReplicas(replicas) => {
                self.grammars.keep(&replicas);
                self.models.hold(replicas, &mut self.sink);
            }
            Command::Shutdown => self.obey(Command::SetReplicas(Vec::new())),
        }
        send(&mut self.sink, report);
    }

    fn start_compiled(&mut self, epoch: u64, compiled: Vec<Compiled>) {
        let mut report = Report::new();
        for (sequence, constraint) in self.grammars.receive(epoch, compiled) {
            match constraint {
                Ok(constraint) => self.start(sequence, Some(constraint), &mut report),
                Err(problem) => report.push((sequence.id, Update::Ended(Ending::Unenforceable(problem)))),
            }
        }
        send(&mut self.sink, report);
    }

    fn start(&mut self, sequence: Sequence, constraint: Option<Constraint>, report: &mut Report) {
        if let Some(engine) = self.models.engine(&sequence.model) {
            engine.start(sequence, constraint, report);
        } else {
            let ending = Ending::Failed(format!("the model `{}` is not loaded", sequence.model));
            report.push((sequence.id, Update::Ended(ending)));
        }
    }
}

fn send(sink: &mut MessageSink, report: Report) {
    if !report.is_empty() {
        sink(Message::Report(report));
    }
}

/// A step that has been launched must end first, or it would be billed for the time that this input takes.
fn needs_the_device(input: &Input) -> bool {
    matches!(input, Input::Loaded(..) | Input::Command(Command::SetReplicas(_) | Command::Shutdown))
}

fn outranks(input: &Input, priority: Priority) -> bool {
    match input {
        Input::Command(Command::Start(sequences)) => sequences.iter().any(|sequence| sequence.priority < priority),
        Input::Compiled(_, compiled) => compiled.iter().any(|(sequence, _)| sequence.priority < priority),
        _ => false,
    }
}
