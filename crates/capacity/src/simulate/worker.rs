//! A machine's worker. It loads one model at a time in the background, and its loaded models take turns at steps.

use aloft_policy::RequestId;

use super::engine::{Engine, Request, Steps};
use crate::profile::Profile;

/// A model that the controller wants on a machine.
#[derive(Clone, Copy)]
pub struct Replica<'a> {
    pub model: usize,
    pub profile: &'a Profile,
    pub kv_tokens: usize,
}

#[derive(Default)]
pub struct Worker<'a> {
    wanted: Vec<Replica<'a>>,
    loading: Option<usize>,
    /// The one whose turn was longest ago is first.
    engines: Vec<Engine<'a>>,
    /// The steps under way, and their model.
    running: Option<(usize, Steps)>,
}

impl<'a> Worker<'a> {
    /// Unloads and resizes at once. Returns the requests of the models that have gone.
    pub fn set_replicas(&mut self, wanted: Vec<Replica<'a>>) -> Vec<Request> {
        let mut displaced = Vec::new();
        for mut engine in std::mem::take(&mut self.engines) {
            match wanted.iter().find(|replica| replica.model == engine.model) {
                Some(replica) => {
                    engine.kv_tokens = replica.kv_tokens;
                    self.engines.push(engine);
                }
                None => {
                    self.running.take_if(|(model, _)| *model == engine.model);
                    displaced.extend(engine.into_requests());
                }
            }
        }
        self.wanted = wanted;
        displaced
    }

    /// The model that it begins to load, if it is free to and lacks one.
    pub fn begin_load(&mut self) -> Option<usize> {
        if self.loading.is_some() {
            return None;
        }
        self.loading = self.wanted.iter().map(|replica| replica.model).find(|&model| !self.has(model));
        self.loading
    }

    /// The model that it has loaded, if that is still wanted.
    pub fn end_load(&mut self) -> Option<Replica<'a>> {
        let model = self.loading.take()?;
        let replica = *self.wanted.iter().find(|replica| replica.model == model)?;
        self.engines.push(Engine::new(model, replica.profile, replica.kv_tokens));
        Some(replica)
    }

    pub fn has(&self, model: usize) -> bool {
        self.engines.iter().any(|engine| engine.model == model)
    }

    pub fn waiting(&self) -> impl Iterator<Item = &Request> {
        self.engines.iter().flat_map(Engine::waiting)
    }

    /// The request's model must be loaded. Returns the time at which the worker's steps now end, if that has changed.
    pub fn add(&mut self, now: f64, request: Request) -> Option<f64> {
        let engine = self.engines.iter_mut().find(|engine| engine.model == request.model);
        let can_join = engine.expect("the router sends requests only to loaded models").add(request);
        if can_join || self.running.is_none() { self.interrupt(now) } else { None }
    }

    pub fn take(&mut self, id: RequestId) -> Option<Request> {
        self.engines.iter_mut().find_map(|engine| engine.take(id))
    }

    /// Plans afresh after the current step. Returns the time at which its steps now end, if that has changed.
    pub fn interrupt(&mut self, now: f64) -> Option<f64> {
        let Some((_, steps)) = &mut self.running else { return self.begin(now) };
        let begun = ((now - steps.began) / steps.seconds) as u64 + 1;
        if begun >= steps.count {
            return None;
        }
        steps.count = begun;
        Some(steps.end())
    }

    /// Gives the next model with work its turn, and returns when that ends. One that is alone keeps the turn.
    pub fn begin(&mut self, now: f64) -> Option<f64> {
        let index = self.engines.iter().position(Engine::has_work)?;
        let is_alone = !self.engines[index + 1..].iter().any(Engine::has_work);
        self.engines[index..].rotate_left(1);
        let engine = self.engines.last_mut()?;
        let steps = engine.begin(now, if is_alone { u64::MAX } else { 1 })?;
        self.running = Some((engine.model, steps));
        Some(steps.end())
    }

    /// Ends the steps under way if they are due, and returns them with their model. See [`Engine::end`].
    pub fn end(
        &mut self,
        now: f64,
        prefilled: impl FnMut(&Request, usize),
        finished: &mut Vec<Request>,
    ) -> Option<(usize, Steps)> {
        let (model, steps) = self.running.take_if(|(_, steps)| steps.end() <= now)?;
        self.engines.iter_mut().find(|engine| engine.model == model)?.end(steps, prefilled, finished);
        Some((model, steps))
    }
}
