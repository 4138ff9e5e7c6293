//! The models that a worker has, brought into line with those that it is told to have.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::thread;

use aloft_types::WorkerStats;
use aloft_types::model::{Model, ModelError, Speed};
use aloft_types::protocol::{Ending, Message, Replica, Report};

use crate::input::{Input, Loader, MessageSink, send};
use crate::watchdog::Watchdog;
use aloft_engine::{Engine, measure_speed};

pub struct ModelManager {
    loaded: Vec<LoadedModel>,
    wanted: Vec<Replica>,
    /// One at a time, so that a load that is no longer wanted is dropped before the next takes memory.
    is_loading: bool,
    loader: Loader,
    inputs: Sender<Input>,
    watchdog: Arc<Watchdog>,
}

struct LoadedModel {
    replica: Replica,
    engine: Engine,
    speed: Speed,
}

impl ModelManager {
    pub fn new(loader: Loader, inputs: Sender<Input>, watchdog: Arc<Watchdog>) -> Self {
        Self { loaded: Vec::new(), wanted: Vec::new(), is_loading: false, loader, inputs, watchdog }
    }

    pub fn engines(&mut self) -> impl Iterator<Item = &mut Engine> {
        self.loaded.iter_mut().map(|loaded| &mut loaded.engine)
    }

    pub fn engine(&mut self, model: &str) -> Option<&mut Engine> {
        self.loaded.iter_mut().find(|loaded| loaded.replica.model == model).map(|loaded| &mut loaded.engine)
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

    pub fn receive(&mut self, replica: Replica, outcome: Result<Box<dyn Model>, String>, sink: &mut MessageSink) {
        self.is_loading = false;
        let wanted = self.wanted.iter().find(|wanted| wanted.model == replica.model);
        match wanted.map(|wanted| LoadedModel::new(wanted, outcome?, &self.watchdog)) {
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

    fn load_next(&mut self) {
        let missing =
            self.wanted.iter().find(|wanted| self.loaded.iter().all(|loaded| loaded.replica.model != wanted.model));
        let Some(replica) = missing.filter(|_| !self.is_loading).cloned() else { return };
        let (loader, inputs) = (Arc::clone(&self.loader), self.inputs.clone());
        self.is_loading = true;
        thread::spawn(move || {
            let outcome = catch_unwind(AssertUnwindSafe(|| loader(&replica)));
            let _ = inputs.send(Input::Loaded(replica, outcome.unwrap_or_else(|_| Err("the loader crashed".into()))));
        });
    }
}

impl LoadedModel {
    /// Measures on the thread that steps, where nothing else competes with it.
    fn new(replica: &Replica, mut model: Box<dyn Model>, watchdog: &Watchdog) -> Result<Self, String> {
        // Its share of the memory may have changed while it loaded.
        model.resize_cache(replica.kv_pages).map_err(|error| format!("its KV cache cannot be reserved: {error}"))?;
        let longest_prompt = replica.context.min(replica.batch.tokens);
        let speed = measure_speed(&mut *model, replica.kv_pages, longest_prompt, &|| watchdog.note_progress())
            .map_err(|error| format!("its first step failed: {error}"))?;
        let mut engine = Engine::new(model, replica.batch, replica.kv_pages);
        engine.expect_steps_of(speed.per_output_token);
        Ok(Self { replica: replica.clone(), engine, speed })
    }

    fn resize(&mut self, wanted: &Replica, report: &mut Report) -> Result<(), ModelError> {
        if (self.replica.batch, self.replica.kv_pages) != (wanted.batch, wanted.kv_pages) {
            self.engine.resize(wanted.batch, wanted.kv_pages, report)?;
        }
        self.replica = wanted.clone();
        Ok(())
    }

    fn unload(mut self, report: &mut Report) {
        self.engine.end_all(&Ending::NotLoaded, report);
        tracing::info!(model = self.replica.model, "unloaded");
    }

    fn announcement(&self) -> Message {
        Message::Loaded { model: self.replica.model.clone(), speed: self.speed, engine: None }
    }
}
