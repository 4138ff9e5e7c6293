//! Runs models for a gateway: commands come in, reports go out.
//!
//! All of a worker's models take turns on one thread. The machine does one step at a time, so no
//! moment of its time is charged twice.

mod engine;
mod generation;
mod logits;
mod sampler;

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, TryRecvError};

use aloft_types::Priority;
use aloft_types::protocol::{Command, Ending, Report, Update};

pub use engine::{Engine, measure_speed};

#[derive(Default)]
pub struct Worker {
    /// By name. The one that has waited longest for a step is first.
    engines: Vec<(String, Engine)>,
}

impl Worker {
    pub fn add(&mut self, model: &str, engine: Engine) {
        self.engines.push((model.to_owned(), engine));
    }

    /// Works until the sender of `commands` is dropped. `send` must not block.
    pub fn run(mut self, commands: &Receiver<Command>, mut send: impl FnMut(Report)) {
        // Commands that were read in the middle of a step.
        let mut inbox = VecDeque::new();
        loop {
            let command = inbox.pop_front().map_or_else(|| commands.try_recv(), Ok);
            match (command, self.next_engine()) {
                (Ok(command), _) => send(self.obey(command)),
                (Err(TryRecvError::Empty), None) => inbox.extend(commands.recv()),
                (Err(TryRecvError::Empty), Some(index)) => {
                    self.engines[index].1.step(&mut send, &mut |priority| {
                        inbox.extend(commands.try_iter());
                        inbox.iter().any(|command| outranks(command, priority))
                    });
                    self.engines[index..].rotate_left(1);
                }
                (Err(TryRecvError::Disconnected), _) => return,
            }
        }
    }

    fn next_engine(&self) -> Option<usize> {
        let busy = self.engines.iter().enumerate().filter_map(|(index, (_, engine))| Some((engine.urgency()?, index)));
        busy.min().map(|(_, index)| index)
    }

    fn obey(&mut self, command: Command) -> Report {
        let mut report = Report::new();
        match command {
            Command::Start(sequences) => {
                for sequence in sequences {
                    if let Some((_, engine)) = self.engines.iter_mut().find(|(name, _)| *name == sequence.model) {
                        engine.start(sequence, &mut report);
                    } else {
                        let ending = Ending::Failed(format!("the model `{}` is not loaded", sequence.model));
                        report.push((sequence.id, Update::Ended(ending)));
                    }
                }
            }
            Command::Cancel(id) => {
                self.engines.iter_mut().for_each(|(_, engine)| engine.end(id, Ending::Cancelled, &mut report));
            }
        }
        report
    }
}

fn outranks(command: &Command, priority: Priority) -> bool {
    matches!(command, Command::Start(sequences) if sequences.iter().any(|sequence| sequence.priority < priority))
}
