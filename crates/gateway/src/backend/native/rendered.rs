//! Admitting a request that a managed engine renders itself, and asking that engine about tokens.

use std::sync::Arc;
use std::time::Duration;

use aloft_grammar::{Subject, Unenforced};
use aloft_policy::{Overflow, Patience};
use aloft_policy::{RouteRequest, Size};
use aloft_types::protocol::{Ending, Sequence, Update};
use aloft_types::{ApiError, Capability, EngineKind, EngineRequest, ErrorKind};
use aloft_wire::least_parsed_bytes;
use aloft_wire::managed::{Rendered, Schema};
use aloft_wire::upstream::{refusal, text};
use serde_json::Value;
use tokio::time::timeout;

use super::failover::Failover;
use super::model::NativeModel;
use super::rendered_choice::RenderedChoice;
use super::run::Generation;
use crate::accounts::WorkloadState;
use crate::backend::request::{Context, UNCAPPED_ESTIMATE_TOKENS};
use crate::workers::{Delivery, InFlight};

const ASK_LIMIT: Duration = Duration::from_secs(10);

impl NativeModel {
    /// Rewrites a request's schemas as ones that its engine takes, and notes what the engine will not enforce.
    pub fn adapt_schemas(&self, request: &mut Rendered) -> Result<(), ApiError> {
        let (engine, mut unenforced) = (self.engine(), Unenforced::default());
        request.edit_schemas(|schemas| {
            for Schema { tool, value, strict, is_binding } in schemas {
                // llama-server holds every call to a grammar, and fails on a schema that it cannot convert.
                if is_binding || engine == Some(EngineKind::LlamaServer) {
                    let subject = tool.as_deref().map_or(Subject::Answer, Subject::Tool);
                    *value = aloft_grammar::for_engine(engine, subject, value, strict, &mut unenforced)?;
                } else {
                    unenforced.add_all_tools();
                }
            }
            Ok(())
        })?;
        request.unenforced = unenforced.header();
        Ok(())
    }

    pub fn admit_rendered<'a>(&'a self, request: &'a Rendered, context: Context<'a>) -> Result<Failover<'a>, ApiError> {
        let arrival = context.arrival(request.jobs.len());
        let mut generation = Generation::new(self, context, self.enter_queue(&arrival, "n")?);
        context.writer.note_unenforced(request.unenforced.clone());
        let common = Sequence {
            workload: Arc::clone(&arrival.workload),
            cache_salt: request.cache_salt.as_deref().map(Arc::from),
            priority: arrival.priority,
            seed: request.seed.unwrap_or_else(|| fastrand::u64(..)),
            is_seeded: request.seed.is_some(),
            ..self.blank_sequence()
        };
        for (index, job) in request.jobs.iter().enumerate() {
            let sequence =
                Sequence { request: Some(Arc::clone(job)), choice: index % request.choices, ..common.clone() };
            generation.choices.push(Box::new(RenderedChoice::new(request, index, sequence)));
        }
        let prefixes = &request.jobs[0].prefixes;
        let size = Size {
            sequences: request.jobs.len(),
            input_tokens: request.estimated_input_tokens,
            output_tokens: request.max_tokens.unwrap_or(UNCAPPED_ESTIMATE_TOKENS).min(self.context())
                * request.jobs.len(),
            prefixes: self
                .adapter
                .as_ref()
                .map_or_else(|| prefixes.clone(), |adapter| prefixes.with_adapter(&adapter.id)),
            capabilities: self.adapter.iter().map(|_| Capability::Adapters).collect(),
            adapter: self.adapter.clone(),
            ..Size::default()
        };
        Failover::admit(generation, size, None)
    }

    /// vLLM's own count, where a replica is ready.
    pub async fn count_rendered(&self, prompt: Value, workload: &WorkloadState) -> Result<Option<usize>, ApiError> {
        if self.engine() != Some(EngineKind::Vllm) || self.coverage().ready == 0 {
            return Ok(None);
        }
        match self.ask_engine("/tokenize", prompt, workload).await {
            Ok(reply) => Ok(reply["count"].as_u64().map(|count| count as usize)),
            Err(error) if error.kind.status() == 429 => Err(error),
            Err(_) => Ok(None),
        }
    }

    /// Calls one of the engine's routes that runs no model.
    pub async fn ask_engine(&self, path: &str, body: Value, workload: &WorkloadState) -> Result<Value, ApiError> {
        let arrival = workload.arrival(1);
        let permit = self.enter_queue(&arrival, "model")?;
        let patience = Patience { wait_limit: ASK_LIMIT, overflow_limit: ASK_LIMIT, may_bridge: false };
        let route = permit.admit(Size { sequences: 1, ..Size::default() }, patience)?.request;
        let route = RouteRequest { overflow: Overflow::Queue, ..route };
        let cpu = workload.resources().cpu;
        let body = cpu.run(false, move |_| Ok(text(&body))).await?;
        let job = EngineRequest { path: path.into(), body, prefixes: Default::default() };
        let sequence = Sequence {
            workload: arrival.workload,
            request: Some(Arc::new(job)),
            adapter: None,
            ..self.blank_sequence()
        };
        let reply = timeout(ASK_LIMIT, self.run_once(route, sequence)).await;
        let reply = reply.map_err(|_| self.no_worker(Some(ASK_LIMIT)))??;
        cpu.run_on_json(least_parsed_bytes(reply.len()), move || Ok(serde_json::from_str(&reply).unwrap_or_default()))
            .await
    }

    async fn run_once(&self, route: RouteRequest, sequence: Sequence) -> Result<Arc<str>, ApiError> {
        let in_flight = InFlight::new(&self.workers, route);
        let mut attempt = in_flight
            .assign(0, &[])
            .await
            .map_err(|retry_after| self.shed(retry_after))?
            .start(vec![(0, sequence)], None);
        let mut deliveries = Vec::new();
        while attempt.receive(&mut deliveries).await {}
        let outcome = deliveries.into_iter().find_map(|delivery| match delivery {
            Delivery::Update(_, Update::Chunk { json, .. }) => Some(Ok(json)),
            Delivery::Update(_, Update::Ended(Ending::Refused { status, body })) => {
                Some(Err(refusal(status, body.as_bytes())))
            }
            _ => None,
        });
        outcome.unwrap_or_else(|| Err(ApiError::retryable(ErrorKind::WorkersLost, "the model's engine did not answer")))
    }
}
