//! Compiling grammars on a thread of their own, so that no stream waits for another's schema.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use aloft_grammar::{Compiler, STACK_BYTES};
use aloft_types::protocol::{Replica, Sequence, SequenceId, TokenBytes};

use crate::input::{Compiled, Input};

pub struct Grammars {
    orders: Sender<Order>,
    /// Sequences that are with the compiler, and still wanted.
    awaited: HashSet<SequenceId>,
    /// Counts connections. Another gateway may use the same ids.
    epoch: u64,
}

enum Order {
    Learn(String, Arc<TokenBytes>),
    Keep(Vec<String>),
    Compile(u64, Vec<Sequence>),
}

impl Grammars {
    pub fn spawn(inputs: Sender<Input>) -> std::io::Result<Self> {
        let (orders, inbox) = mpsc::channel();
        thread::Builder::new().name("grammars".into()).stack_size(STACK_BYTES).spawn(move || run(&inbox, &inputs))?;
        Ok(Self { orders, awaited: HashSet::new(), epoch: 0 })
    }

    pub fn learn(&self, model: String, token_bytes: Arc<TokenBytes>) {
        let _ = self.orders.send(Order::Learn(model, token_bytes));
    }

    pub fn keep(&self, replicas: &[Replica]) {
        let _ = self.orders.send(Order::Keep(replicas.iter().map(|replica| replica.model.clone()).collect()));
    }

    /// They come back as [`Input::Compiled`].
    pub fn compile(&mut self, sequences: Vec<Sequence>) {
        self.awaited.extend(sequences.iter().map(|sequence| sequence.id));
        let _ = self.orders.send(Order::Compile(self.epoch, sequences));
    }

    /// False if it was not with the compiler.
    pub fn cancel(&mut self, id: SequenceId) -> bool {
        self.awaited.remove(&id)
    }

    pub fn cancel_all(&mut self) {
        self.awaited.clear();
        self.epoch += 1;
    }

    /// Those that have not been cancelled meanwhile.
    pub fn receive(&mut self, epoch: u64, mut compiled: Vec<Compiled>) -> Vec<Compiled> {
        compiled.retain(|(sequence, _)| epoch == self.epoch && self.awaited.remove(&sequence.id));
        compiled
    }
}

fn run(inbox: &Receiver<Order>, inputs: &Sender<Input>) {
    let mut compilers: HashMap<String, Result<Compiler, String>> = HashMap::new();
    for order in inbox {
        match order {
            Order::Learn(model, token_bytes) => {
                _ = compilers.entry(model).or_insert_with(|| Compiler::new(&token_bytes))
            }
            Order::Keep(models) => compilers.retain(|model, _| models.contains(model)),
            Order::Compile(epoch, sequences) => {
                let compile = |sequence: Sequence| {
                    let constraint = match (compilers.get_mut(&sequence.model), &sequence.grammar) {
                        (Some(Ok(compiler)), Some(grammar)) => compiler.start(grammar, &sequence.generated),
                        (Some(Err(problem)), _) => Err(problem.clone()),
                        _ => Err("the worker does not have the model's vocabulary".into()),
                    };
                    (sequence, constraint)
                };
                let _ = inputs.send(Input::Compiled(epoch, sequences.into_iter().map(compile).collect()));
            }
        }
    }
}
