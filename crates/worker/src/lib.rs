//! Runs models for a gateway: commands come in, reports go out.
//!
//! All of a worker's models take turns on one thread. The machine does one step at a time, so no
//! moment of its time is charged twice.

mod engine;
mod generation;
mod logits;
mod sampler;

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::Duration;

use aloft_types::protocol::{Command, Ending, Report, Update};

pub use engine::Engine;

#[derive(Default)]
pub struct Worker {
    engines: BTreeMap<String, Engine>,
}

impl Worker {
    pub fn add(&mut self, model: &str, engine: Engine) {
        self.engines.insert(model.to_owned(), engine);
    }

    /// Works until the sender of `commands` is dropped. `send` must not block.
    pub fn run(mut self, commands: &Receiver<Command>, mut send: impl FnMut(Report)) {
        let mut turns = self.engines.keys().cloned().collect::<Vec<_>>().into_iter().cycle();
        loop {
            let command = if self.engines.values().all(Engine::is_idle) {
                commands.recv().map_err(|_| TryRecvError::Disconnected)
            } else {
                commands.try_recv()
            };
            match command {
                Ok(command) => send(self.obey(command)),
                Err(TryRecvError::Empty) => {
                    if let Some(engine) = turns.next().and_then(|model| self.engines.get_mut(&model)) {
                        engine.step(&mut send);
                    }
                }
                Err(TryRecvError::Disconnected) => return,
            }
        }
    }

    fn obey(&mut self, command: Command) -> Report {
        let mut report = Report::new();
        match command {
            Command::Start(sequences) => {
                for sequence in sequences {
                    if let Some(engine) = self.engines.get_mut(&sequence.model) {
                        engine.start(sequence, &mut report);
                    } else {
                        let ending = Ending::Failed(format!("the model `{}` is not loaded", sequence.model));
                        report.push((sequence.id, Update::Ended { ending, used: Duration::ZERO }));
                    }
                }
            }
            Command::Cancel(id) => {
                self.engines.values_mut().for_each(|engine| engine.end(id, Ending::Cancelled, &mut report));
            }
        }
        report
    }
}
