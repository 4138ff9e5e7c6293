//! One model's adapters in memory, and the sequences that wait for theirs.
//!
//! An adapter loads when a sequence first needs it. When the budget is full, the one that was wanted longest ago goes. If
//! that one is in use, its new sequences wait until it has gone, so that no other adapter waits for ever.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::thread;

use aloft_engine::Engine;
use aloft_grammar::Masks;
use aloft_managed::AdapterLocator;
use aloft_types::model::{AdapterLoader, LoadedAdapter};
use aloft_types::protocol::{ADAPTER_FAILED, Adapter, Ending, Report, Sequence, SequenceId, Update};

use crate::input::Input;

const MOST_LOADS_AT_ONCE: usize = 4;

pub struct Adapters {
    loader: Option<AdapterLoader>,
    locate: AdapterLocator,
    inputs: Sender<Input>,
    /// By id.
    held: HashMap<Arc<str>, Held>,
    /// By priority, and then in order of arrival.
    waiting: Vec<(Arc<Adapter>, Sequence, Option<Masks>)>,
    starts: u64,
}

struct Held {
    /// `None` while it loads.
    weights: Option<LoadedAdapter>,
    bytes: u64,
    last_start: u64,
    is_leaving: bool,
}

impl Held {
    fn is_unused(&self) -> bool {
        self.weights.as_ref().is_some_and(|weights| Arc::strong_count(weights) == 1)
    }
}

impl Adapters {
    pub fn new(loader: Option<AdapterLoader>, locate: AdapterLocator, inputs: Sender<Input>) -> Self {
        Self { loader, locate, inputs, held: HashMap::new(), waiting: Vec::new(), starts: 0 }
    }

    /// [`Self::start_ready`] is to follow.
    pub fn enqueue(&mut self, adapter: Arc<Adapter>, sequence: Sequence, masks: Option<Masks>) {
        let place = self.waiting.partition_point(|(_, other, _)| other.priority <= sequence.priority);
        self.waiting.insert(place, (adapter, sequence, masks));
    }

    /// Ends the waiting sequences that are `chosen`.
    pub fn end(&mut self, chosen: impl Fn(SequenceId, &Adapter) -> bool, ending: &Ending, report: &mut Report) {
        let ended = self.waiting.extract_if(.., |(adapter, sequence, _)| chosen(sequence.id, adapter));
        report.extend(ended.map(|(_, sequence, _)| (sequence.id, Update::Ended(ending.clone()))));
    }

    pub fn receive(&mut self, id: &str, outcome: Result<LoadedAdapter, String>, report: &mut Report) {
        let Some(held) = self.held.get_mut(id).filter(|held| held.weights.is_none()) else { return };
        match outcome {
            Ok(weights) => held.weights = Some(weights),
            Err(problem) => {
                tracing::error!(adapter = id, problem, "cannot load");
                self.held.remove(id);
                // The base is not at fault, so its replica must not be ejected for this.
                let ending = Ending::BadSequence(format!("{ADAPTER_FAILED}: {problem}"));
                self.end(|_, adapter| &*adapter.id == id, &ending, report);
            }
        }
    }

    /// Gives the engine each sequence whose adapter is loaded, and begins the loads that there is room for.
    pub fn start_ready(&mut self, engine: &mut Engine, report: &mut Report) {
        let mut is_short_of_room = false;
        for (adapter, sequence, masks) in std::mem::take(&mut self.waiting) {
            match self.held.get_mut(&adapter.id) {
                Some(Held { weights: Some(weights), last_start, is_leaving, .. })
                    if !(*is_leaving && is_short_of_room) =>
                {
                    self.starts += 1;
                    (*last_start, *is_leaving) = (self.starts, false);
                    engine.start_with(Some(Arc::clone(weights)), sequence, masks, report);
                    continue;
                }
                // None may take the room that an earlier one is waiting for.
                None if !is_short_of_room => is_short_of_room = !self.try_load(&adapter, &sequence.model),
                _ => {}
            }
            self.waiting.push((adapter, sequence, masks));
        }
    }

    /// Unloads unused adapters that a smaller budget has no room for.
    pub fn shrink_to(&mut self, budget_bytes: u64) {
        self.make_room(0, budget_bytes);
    }

    fn try_load(&mut self, adapter: &Arc<Adapter>, model: &str) -> bool {
        let loads = self.held.values().filter(|held| held.weights.is_none()).count();
        if loads >= MOST_LOADS_AT_ONCE || !self.make_room(adapter.bytes, adapter.budget_bytes.max(adapter.bytes)) {
            return false;
        }
        // It counts as the newest, so that it is not unloaded before its sequence has started.
        self.held.insert(
            Arc::clone(&adapter.id),
            Held { weights: None, bytes: adapter.bytes, last_start: u64::MAX, is_leaving: false },
        );
        let (loader, locate, inputs) = (self.loader.clone(), Arc::clone(&self.locate), self.inputs.clone());
        let (adapter, model) = (Arc::clone(adapter), model.to_owned());
        thread::spawn(move || {
            let load = || {
                loader.ok_or("this model takes no adapters")?(&locate(&adapter.files)?)
                    .map_err(|error| error.to_string())
            };
            let outcome = catch_unwind(AssertUnwindSafe(load)).unwrap_or_else(|_| Err("the loader crashed".into()));
            let _ = inputs.send(Input::AdapterLoaded { model, id: Arc::clone(&adapter.id), outcome });
        });
        true
    }

    /// False if some must first finish their sequences.
    fn make_room(&mut self, bytes: u64, budget_bytes: u64) -> bool {
        let used = |held: &HashMap<_, Held>| held.values().map(|held| held.bytes).sum::<u64>() + bytes;
        let mut excess = used(&self.held).saturating_sub(budget_bytes);
        let mut oldest_first = Vec::from_iter(self.held.values_mut());
        oldest_first.sort_by_key(|held| (!held.is_unused(), held.last_start));
        for held in oldest_first {
            held.is_leaving = excess > 0;
            excess = excess.saturating_sub(held.bytes);
        }
        self.held.retain(|_, held| !(held.is_leaving && held.is_unused()));
        used(&self.held) <= budget_bytes
    }
}
