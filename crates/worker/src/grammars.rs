//! Sequences that wait for their grammar to be compiled, and for its first mask.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use aloft_grammar::{LazyCompiler, Masks, Pool};
use aloft_types::protocol::{Replica, Sequence, SequenceId, TokenBytes};

use crate::input::Input;

pub struct Grammars {
    pool: Arc<Pool>,
    /// By model.
    compilers: HashMap<String, Arc<LazyCompiler>>,
    awaited: HashMap<SequenceId, (Sequence, Masks)>,
    inputs: Sender<Input>,
}

impl Grammars {
    pub fn new(pool: Arc<Pool>, inputs: Sender<Input>) -> Self {
        Self { pool, compilers: HashMap::new(), awaited: HashMap::new(), inputs }
    }

    pub fn learn(&mut self, model: String, token_bytes: Arc<TokenBytes>) {
        self.compilers.entry(model).or_insert_with(|| LazyCompiler::start(&self.pool, token_bytes));
    }

    pub fn keep(&mut self, replicas: &[Replica]) {
        self.compilers.retain(|model, _| replicas.iter().any(|replica| replica.model == *model));
    }

    /// [`Input::MaskReady`] follows.
    pub fn compile(&mut self, sequence: Sequence, grammar: Arc<str>) -> Result<(), String> {
        let Sequence { id, priority, .. } = sequence;
        let compiler = self.compilers.get(&sequence.model).ok_or("the worker does not have the model's vocabulary")?;
        let inputs = self.inputs.clone();
        let wake = move || _ = inputs.send(Input::MaskReady(id, priority));
        let lane = self.pool.lane(&sequence.workload, priority);
        let masks = Masks::start(lane, Arc::clone(compiler), grammar, &sequence.generated, wake.clone());
        if !masks.wake_when_ready() {
            wake();
        }
        self.awaited.insert(id, (sequence, masks));
        Ok(())
    }

    /// False if the sequence was not here.
    pub fn cancel(&mut self, id: SequenceId) -> bool {
        self.awaited.remove(&id).is_some()
    }

    pub fn cancel_all(&mut self) {
        self.awaited.clear();
    }

    /// An earlier connection may have used the same id, so the mask is checked.
    pub fn take_if_ready(&mut self, id: SequenceId) -> Option<(Sequence, Masks)> {
        let (_, masks) = self.awaited.get(&id)?;
        if masks.wake_when_ready() { None } else { self.awaited.remove(&id) }
    }
}
