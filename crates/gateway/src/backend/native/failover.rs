//! Carrying one request's sequences to their end, on as many replicas as it takes.
//!
//! A crash, a failed step, a preemption notice and a move to an emptier machine all look alike from here: an attempt
//! ends with some choices unfinished, and those start again elsewhere from the tokens that they have.

use std::sync::Arc;

use aloft_checkpoint::Task;
use aloft_policy::{Estimate, Health, ReplicaId, RouteRequest};
use aloft_types::protocol::TokenBytes;
use aloft_types::{ApiError, DeviceTime, ErrorKind, NanoUsd, Usage};

use super::choice::Choice;
use super::prompt::Fitted;
use super::run::{Generation, MachineTime};
use crate::backend::request::{BackendRequest, Fault, Settlement};
use crate::cache::KnownVector;
use crate::metering::MachineUsage;
use crate::workers::{Assignment, InFlight};

/// After three failures in a row with no token between them, the request is the likely cause.
const RETRIES: usize = 2;

pub struct Failover<'a> {
    generation: Generation<'a>,
    prompts: Vec<Fitted>,
    /// `None` if every input's vector was in the cache.
    admitted: Option<(RouteRequest, Estimate)>,
    /// From its first attempt, which is after its budget has been reserved.
    in_flight: Option<InFlight<'a>>,
    /// For a request with a grammar.
    vocabulary: Option<Arc<TokenBytes>>,
}

impl<'a> Failover<'a> {
    pub(super) fn new(
        generation: Generation<'a>,
        prompts: Vec<Fitted>,
        admitted: Option<(RouteRequest, Estimate)>,
        vocabulary: Option<Arc<TokenBytes>>,
    ) -> Self {
        Self { generation, prompts, admitted, in_flight: None, vocabulary }
    }

    fn usage(&self, machines: &[MachineUsage], is_whole: bool) -> Usage {
        let (mut usage, choices) = (Usage::default(), &self.generation.choices);
        for (prompt, choices) in self.prompts.iter().zip(choices.chunks(choices.len() / self.prompts.len())) {
            // A prompt counts once however many choices it has, and only as far as it was prefilled.
            let (cached, length) = (choices[0].cached_tokens.unwrap_or(0), prompt.tokens.len());
            usage.prompt_tokens += if is_whole { length } else { length.min(cached + choices[0].prefill_tokens) };
            usage.cached_tokens += cached;
            usage.completion_tokens += choices.iter().map(Choice::completion_tokens).sum::<usize>();
            usage.reasoning_tokens += choices.iter().map(|choice| choice.reasoning_tokens).sum::<usize>();
        }
        let is_priced = match machines {
            [] => self.generation.model.rate.is_some(),
            _ => machines.iter().any(|each| each.machine.rate.is_some()),
        };
        usage.cost = is_priced.then(|| NanoUsd(machines.iter().map(|each| each.cost.0).sum()));
        usage
    }

    fn keep_vectors(&self, usage: &Usage) {
        let Generation { model, context, choices, machines, .. } = &self.generation;
        let Some(origin) = machines.first().map(|first| model.origin(&first.host)) else { return };
        let workload = &context.meter.workload().settings.name;
        let computed_tokens = (usage.prompt_tokens - usage.cached_tokens) as u64;
        context.writer.keep_vectors(self.prompts.iter().zip(choices).filter_map(|(Fitted { tokens, .. }, choice)| {
            let cost = usage.cost.unwrap_or_default().share(tokens.len() as u64, computed_tokens);
            let known = KnownVector { values: choice.vector.clone()?, cost, origin: origin.clone() };
            Some((model.cache_key(workload, tokens), known))
        }));
    }
}

impl BackendRequest for Failover<'_> {
    type Server = ReplicaId;
    type Target = Assignment;

    fn estimate(&self) -> Option<Estimate> {
        self.admitted.as_ref().map(|(_, estimate)| *estimate)
    }

    fn retries(&self) -> usize {
        RETRIES
    }

    fn check_available(&self) -> Result<(), ApiError> {
        let (model, Some((request, _))) = (self.generation.model, &self.admitted) else { return Ok(()) };
        let (routing, name) = (&model.workers.routing, model.name());
        if request.capabilities != Default::default() && routing.lacks(request.model, request.capabilities) {
            let message =
                format!("no worker that has `{name}` supports {}; upgrade aloft on one", request.capabilities);
            Err(ApiError::retryable(ErrorKind::NoWorker, message))
        } else if self.generation.may_fall_back()
            && let Some(problem) = routing.outage(request.model)
        {
            Err(ApiError::retryable(
                ErrorKind::NoWorker,
                format!("every replica of `{name}` is ejected: one {problem}"),
            ))
        } else {
            Ok(())
        }
    }

    async fn choose(&mut self, failed_on: &[ReplicaId]) -> Result<(ReplicaId, Assignment), ApiError> {
        let Generation { model, context, ref choices, .. } = self.generation;
        let (request, _) = self.admitted.as_ref().expect("a request with no estimate is never attempted");
        let in_flight = self.in_flight.get_or_insert_with(|| InFlight::new(&model.workers, request.clone()));
        let kv_tokens = choices.iter().filter(|choice| !choice.finished).map(Choice::least_kv_tokens).max();
        tokio::select! {
            biased;
            error = context.interruption() => Err(error),
            assignment = in_flight.assign(kv_tokens.unwrap_or(0), failed_on) => Ok((assignment.route.replica, assignment)),
            error = self.generation.no_replica() => Err(error),
        }
    }

    async fn attempt(&mut self, assignment: Assignment) -> Result<(), Fault> {
        let in_flight = self.in_flight.as_ref().expect("an assignment comes from a request in flight");
        let kv_tokens = assignment.route.kv_tokens;
        let sequences: Vec<_> =
            self.generation.choices.iter_mut().filter_map(|choice| choice.remainder(kv_tokens)).collect();
        let count = sequences.len();
        self.generation.run(in_flight, assignment.start(sequences, self.vocabulary.as_ref()), count).await
    }

    fn progress(&self) -> usize {
        self.generation.outputs
    }

    fn can_resume(&self) -> bool {
        true
    }

    fn update_health(&self, replica: ReplicaId, update: impl FnOnce(&mut Health)) {
        self.generation.model.workers.routing.update_health(replica, update);
    }

    fn give_up(&self, error: ApiError, failures: usize) -> ApiError {
        match error.kind {
            ErrorKind::ModelFailed => ApiError { message: format!("the model {error}"), ..error },
            ErrorKind::WorkersLost if failures > RETRIES => {
                let message = format!(
                    "{failures} workers in a row were lost while running this request, so it is not tried again"
                );
                ApiError::new(ErrorKind::WorkersLost, message)
            }
            ErrorKind::WorkersLost if error.retry_after.is_none() => {
                ApiError::retryable(ErrorKind::WorkersLost, format!("a worker {error}"))
            }
            _ => error,
        }
    }

    fn settle(self, is_whole: bool) -> Settlement {
        let Generation { model, machines: times, permit, .. } = &self.generation;
        let price = |time: &MachineTime| MachineUsage::timed(time.host.bill.clone(), time.used, time.output_tokens);
        let machines: Vec<_> = times.iter().map(price).collect();
        let usage = self.usage(&machines, is_whole);
        // An answer that crossed from one kind of worker to another would not come again.
        let is_repeatable =
            times.windows(2).all(|pair| model.fingerprint(&pair[0].host) == model.fingerprint(&pair[1].host));
        let is_encoder = model.task != Task::Generate;
        if is_whole {
            let mut used = DeviceTime::default();
            for time in times {
                used += time.used;
            }
            permit.learn(&usage, used);
            if is_encoder && is_repeatable {
                self.keep_vectors(&usage);
            }
        }
        Settlement { usage: Some(usage), machines, is_repeatable: is_repeatable && !is_encoder }
    }
}
