//! Carrying one request's sequences to their end, on as many replicas as it takes.
//!
//! A crash, a failed step, a preemption notice and a move to an emptier machine all look alike from here: an attempt
//! ends with some choices unfinished, and those start again elsewhere from the tokens that they have.

use std::sync::Arc;

use aloft_policy::{Admitted, Estimate, Health, ReplicaId, RouteRequest, Size};
use aloft_types::protocol::TokenBytes;
use aloft_types::{ApiError, DeviceTime, ErrorKind, NanoUsd, Usage};

use super::run::{Generation, MachineTime};
use crate::backend::request::{BackendRequest, Fault, Settlement};
use crate::cache::KnownVector;
use crate::metering::MachineUsage;
use crate::workers::{Assignment, InFlight};

/// After three failures in a row with no token between them, the request is the likely cause.
const RETRIES: usize = 2;

pub struct Failover<'a> {
    generation: Generation<'a>,
    /// `None` if every input's vector was in the cache.
    admitted: Option<(RouteRequest, Estimate)>,
    /// From its first attempt, which is after its budget has been reserved.
    in_flight: Option<InFlight<'a>>,
    /// For a request whose worker needs it.
    vocabulary: Option<Arc<TokenBytes>>,
}

impl<'a> Failover<'a> {
    /// Refuses a request that would wait too long.
    pub(super) fn admit(
        generation: Generation<'a>,
        size: Size,
        vocabulary: Option<Arc<TokenBytes>>,
    ) -> Result<Self, ApiError> {
        let Admitted { request, device_time } = generation.permit.admit(size, generation.patience())?;
        let estimate = Estimate {
            sequences: request.sequences as u64,
            input_tokens: request.input_tokens as u64,
            output_tokens: request.output_tokens as u64,
            cost: generation.model.rate.map(|rate| rate.cost(device_time)).unwrap_or_default(),
        };
        Ok(Self { generation, admitted: Some((request, estimate)), in_flight: None, vocabulary })
    }

    /// For a request whose every input was in the cache.
    pub(super) fn answered(generation: Generation<'a>) -> Self {
        Self { generation, admitted: None, in_flight: None, vocabulary: None }
    }

    fn usage(&self, machines: &[MachineUsage], is_whole: bool) -> Usage {
        let mut usage = Usage::default();
        for own in self.generation.choices.iter().map(|choice| choice.usage(is_whole)) {
            usage.prompt_tokens += own.prompt_tokens;
            usage.cached_tokens += own.cached_tokens;
            usage.completion_tokens += own.completion_tokens;
            usage.reasoning_tokens += own.reasoning_tokens;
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
        context.writer.keep_vectors(choices.iter().filter_map(|choice| {
            let (tokens, values) = choice.vector()?;
            let cost = usage.cost.unwrap_or_default().share(tokens.len() as u64, computed_tokens);
            let known = KnownVector { values, cost, origin: origin.clone() };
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
        let kv_tokens =
            choices.iter().filter(|choice| !choice.is_finished()).map(|choice| choice.least_kv_tokens()).max();
        tokio::select! {
            biased;
            error = context.interruption() => Err(error),
            assignment = in_flight.assign(kv_tokens.unwrap_or(0), failed_on) => match assignment {
                Ok(assignment) => Ok((assignment.route.replica, assignment)),
                Err(retry_after) => Err(model.shed(retry_after)),
            },
            error = self.generation.no_replica() => Err(error),
        }
    }

    async fn attempt(&mut self, assignment: Assignment) -> Result<(), Fault> {
        let in_flight = self.in_flight.as_ref().expect("an assignment comes from a request in flight");
        let kv_tokens = assignment.route.longest_sequence;
        let unfinished = self.generation.choices.iter_mut().enumerate().filter(|(_, choice)| !choice.is_finished());
        let sequences: Vec<_> = unfinished.map(|(number, choice)| (number, choice.remainder(kv_tokens))).collect();
        let count = sequences.len();
        self.generation.run(in_flight, assignment.start(sequences, self.vocabulary.as_ref()), count).await
    }

    fn progress(&self) -> usize {
        self.generation.outputs
    }

    fn can_resume(&self) -> bool {
        self.generation.choices.iter().all(|choice| choice.is_finished() || choice.can_resume())
    }

    fn update_health(&self, replica: ReplicaId, update: impl FnOnce(&mut Health)) {
        self.generation.model.workers.routing.update_health(replica, update);
    }

    fn give_up(&self, error: ApiError, failures: usize) -> ApiError {
        match error.kind {
            _ if error.kind.allows_fallback() && !self.can_resume() => {
                let message =
                    "this request had to move to another engine, and its logprobs cannot be resumed; send it again";
                ApiError::retryable(ErrorKind::WorkersLost, message)
            }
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
        // Those vectors are cached one by one, and so their reply need not be.
        let has_vectors = self.generation.choices.iter().any(|choice| choice.vector().is_some());
        if is_whole {
            let mut used = DeviceTime::default();
            for time in times {
                used += time.used;
            }
            permit.learn(&usage, used);
            if has_vectors && is_repeatable {
                self.keep_vectors(&usage);
            }
        }
        Settlement {
            usage: Some(usage),
            machines,
            is_repeatable: is_repeatable && !has_vectors && self.admitted.is_some(),
        }
    }
}
