//! The models that a worker has, brought into line with those that it is told to have.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::thread;
use std::time::Instant;

use aloft_grammar::Masks;
use aloft_managed::AdapterLocator;
use aloft_types::WorkerStats;
use aloft_types::model::{LoadedAdapter, Model, ModelError, Speed};
use aloft_types::protocol::{Ending, LoadTimes, Message, Replica, Report, Sequence, SequenceId, Update};

use crate::adapters::Adapters;
use crate::input::{Input, Loader, MessageSink, Weights, send};
use crate::watchdog::Watchdog;
use aloft_engine::{DraftModel, Engine, measure_speed};

pub struct ModelManager {
    loaded: Vec<LoadedModel>,
    wanted: Vec<Replica>,
    /// One at a time, so that a load that is no longer wanted is dropped before the next takes memory.
    is_loading: bool,
    loader: Loader,
    locate: AdapterLocator,
    inputs: Sender<Input>,
    watchdog: Arc<Watchdog>,
}

struct LoadedModel {
    replica: Replica,
    engine: Engine,
    adapters: Adapters,
    speed: Speed,
    times: LoadTimes,
}

impl ModelManager {
    pub fn new(loader: Loader, locate: AdapterLocator, inputs: Sender<Input>, watchdog: Arc<Watchdog>) -> Self {
        Self { loaded: Vec::new(), wanted: Vec::new(), is_loading: false, loader, locate, inputs, watchdog }
    }

    pub fn engines(&mut self) -> impl Iterator<Item = &mut Engine> {
        self.loaded.iter_mut().map(|loaded| &mut loaded.engine)
    }

    pub fn has(&mut self, model: &str) -> bool {
        self.find(model).is_some()
    }

    pub fn start(&mut self, sequence: Sequence, masks: Option<Masks>, report: &mut Report) {
        match (self.find(&sequence.model), sequence.adapter.clone()) {
            (Some(loaded), Some(adapter)) => loaded.adapters.enqueue(adapter, sequence, masks),
            (Some(loaded), None) => loaded.engine.start(sequence, masks, report),
            (None, _) => report.push((sequence.id, Update::Ended(Ending::NotLoaded))),
        }
    }

    /// Starts the sequences whose adapters have loaded. Any step or command may have made room for one.
    pub fn start_ready(&mut self, sink: &mut MessageSink) {
        let mut report = Report::new();
        self.loaded.iter_mut().for_each(|loaded| loaded.adapters.start_ready(&mut loaded.engine, &mut report));
        send(sink, report);
    }

    pub fn receive_adapter(
        &mut self,
        model: &str,
        id: &str,
        outcome: Result<LoadedAdapter, String>,
        sink: &mut MessageSink,
    ) {
        let mut report = Report::new();
        if let Some(loaded) = self.find(model) {
            loaded.adapters.receive(id, outcome, &mut report);
        }
        send(sink, report);
    }

    pub fn cancel(&mut self, id: SequenceId, report: &mut Report) {
        for LoadedModel { engine, adapters, .. } in &mut self.loaded {
            adapters.end(|own, _| own == id, &Ending::Cancelled, report);
            engine.end(id, Ending::Cancelled, report);
        }
    }

    /// For a connection that has ended, and can be told nothing.
    pub fn cancel_all(&mut self) {
        self.loaded.iter_mut().for_each(|loaded| loaded.end_all(&Ending::Cancelled, &mut Report::new()));
    }

    pub fn finish_launched(&mut self, sink: &mut MessageSink) {
        for engine in self.engines().filter(|engine| engine.has_launched()) {
            engine.allow_overlap(false);
            engine.step(&mut |report| send(sink, report), &mut |_| false);
        }
    }

    pub fn take_stats(&mut self) -> WorkerStats {
        let mut stats = WorkerStats::default();
        for LoadedModel { replica, engine, .. } in &mut self.loaded {
            stats.activity += engine.take_activity();
            stats.kv_pages.push((replica.model.clone(), engine.load().pages_held));
        }
        stats
    }

    /// Memory is given up before any is taken: it unloads, then shrinks, then grows, and then loads.
    pub fn set_replicas(&mut self, wanted: Vec<Replica>, sink: &mut MessageSink) {
        self.wanted = wanted;
        let mut report = Report::new();
        let mut kept = Vec::new();
        for loaded in std::mem::take(&mut self.loaded) {
            match self.wanted.iter().find(|wanted| wanted.model == loaded.replica.model) {
                Some(wanted) => kept.push((loaded, wanted)),
                None => loaded.unload(&mut report),
            }
        }
        kept.sort_by_key(|(loaded, wanted)| wanted.kv_pages > loaded.replica.kv_pages);
        for (mut loaded, wanted) in kept {
            self.watchdog.note_progress();
            if let Err(error) = loaded.resize(wanted, &mut report) {
                let problem = format!("its KV cache could not be resized: {error}");
                tracing::error!(model = wanted.model, problem, "loading again");
                sink(Message::Unloaded { model: wanted.model.clone(), problem });
                loaded.unload(&mut report);
            } else {
                sink(loaded.announcement());
                self.loaded.push(loaded);
            }
        }
        send(sink, report);
        self.load_next();
    }

    pub fn receive(&mut self, replica: Replica, outcome: Result<Weights, String>, sink: &mut MessageSink) {
        self.is_loading = false;
        let wanted = self.wanted.iter().find(|wanted| wanted.model == replica.model);
        let ready = |wanted| {
            let weights = outcome?;
            let adapters = Adapters::new(weights.model.adapter_loader(), Arc::clone(&self.locate), self.inputs.clone());
            LoadedModel::new(wanted, weights, adapters, &self.watchdog)
        };
        match wanted.map(ready) {
            Some(Ok(loaded)) => {
                sink(loaded.announcement());
                self.loaded.push(loaded);
            }
            Some(Err(problem)) => {
                self.wanted.retain(|wanted| wanted.model != replica.model);
                sink(Message::LoadFailed { model: replica.model, problem });
            }
            None => {}
        }
        self.load_next();
    }

    fn find(&mut self, model: &str) -> Option<&mut LoadedModel> {
        self.loaded.iter_mut().find(|loaded| loaded.replica.model == model)
    }

    fn load_next(&mut self) {
        let missing =
            self.wanted.iter().find(|wanted| self.loaded.iter().all(|loaded| loaded.replica.model != wanted.model));
        let Some(replica) = missing.filter(|_| !self.is_loading).cloned() else { return };
        let (loader, inputs) = (Arc::clone(&self.loader), self.inputs.clone());
        self.is_loading = true;
        thread::spawn(move || {
            let load = || {
                let mut times = LoadTimes::default();
                let model = loader(&replica, &mut times)?;
                let draft = replica.of_draft().map(|draft| loader(&draft, &mut times)).transpose()?;
                Ok(Weights { model, draft, times })
            };
            let outcome = catch_unwind(AssertUnwindSafe(load));
            let _ = inputs
                .send(Input::Loaded(replica.into(), outcome.unwrap_or_else(|_| Err("the loader crashed".into()))));
        });
    }
}

impl LoadedModel {
    /// Measures on the thread that steps, where nothing else competes with it.
    fn new(
        replica: &Replica,
        Weights { mut model, draft, mut times }: Weights,
        adapters: Adapters,
        watchdog: &Watchdog,
    ) -> Result<Self, String> {
        let started = Instant::now();
        let speed = measure(replica, &mut *model, watchdog)?;
        let draft = draft.map(|mut draft| {
            let speed =
                measure(replica, &mut *draft, watchdog).map_err(|problem| format!("its draft model: {problem}"))?;
            Ok::<_, String>(DraftModel::new(draft, speed, replica.batch, replica.kv_pages))
        });
        let mut engine = Engine::new(model, replica.batch, replica.kv_pages);
        engine.expect_steps_of(speed.per_output_token);
        engine.speculate(speed, draft.transpose()?);
        times.warm_up = started.elapsed();
        Ok(Self { replica: replica.clone(), engine, adapters, speed, times })
    }

    fn resize(&mut self, wanted: &Replica, report: &mut Report) -> Result<(), ModelError> {
        if (self.replica.batch, self.replica.kv_pages) != (wanted.batch, wanted.kv_pages) {
            self.engine.resize(wanted.batch, wanted.kv_pages, report)?;
        }
        self.adapters.shrink_to(wanted.adapter_bytes);
        self.replica = wanted.clone();
        Ok(())
    }

    fn end_all(&mut self, ending: &Ending, report: &mut Report) {
        self.adapters.end(|_, _| true, ending, report);
        self.engine.end_all(ending, report);
    }

    fn unload(mut self, report: &mut Report) {
        self.end_all(&Ending::NotLoaded, report);
        tracing::info!(model = self.replica.model, "unloaded");
    }

    fn announcement(&self) -> Message {
        Message::Loaded { model: self.replica.model.clone(), speed: self.speed, engine: None, times: self.times }
    }
}

fn measure(replica: &Replica, model: &mut dyn Model, watchdog: &Watchdog) -> Result<Speed, String> {
    // Its share of the memory may have changed while it loaded.
    model.resize_cache(replica.kv_pages).map_err(|error| format!("its KV cache cannot be reserved: {error}"))?;
    let longest_prompt = replica.context.min(replica.batch.tokens);
    measure_speed(model, replica.kv_pages, longest_prompt, &|| watchdog.note_progress())
        .map_err(|error| format!("its first step failed: {error}"))
}
