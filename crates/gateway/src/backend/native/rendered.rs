//! Admitting a request that a managed engine renders itself, and counting such a request's tokens.

use std::sync::Arc;
use std::time::Duration;

use aloft_policy::{RouteRequest, Size};
use aloft_types::protocol::{Sequence, Update};
use aloft_types::{ApiError, EngineKind, EngineRequest};
use aloft_wire::managed::Rendered;
use serde_json::Value;
use tokio::time::timeout;

use super::failover::Failover;
use super::model::NativeModel;
use super::rendered_choice::RenderedChoice;
use super::run::Generation;
use crate::accounts::WorkloadState;
use crate::backend::request::{Context, UNCAPPED_ESTIMATE_TOKENS};
use crate::workers::{Delivery, InFlight};

const COUNT_LIMIT: Duration = Duration::from_secs(10);

impl NativeModel {
    pub fn admit_rendered<'a>(&'a self, request: &'a Rendered, context: Context<'a>) -> Result<Failover<'a>, ApiError> {
        let arrival = context.arrival(request.jobs.len());
        let mut generation = Generation::new(self, context, self.enter_queue(&arrival, "n")?);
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
        let size = Size {
            sequences: request.jobs.len(),
            input_tokens: request.estimated_input_tokens,
            output_tokens: request.max_tokens.unwrap_or(UNCAPPED_ESTIMATE_TOKENS).min(self.context())
                * request.jobs.len(),
            prefixes: request.jobs[0].prefixes.clone(),
            ..Size::default()
        };
        Failover::admit(generation, size, None)
    }

    /// vLLM's own count, where a replica is ready.
    pub async fn count_rendered(
        &self,
        job: EngineRequest,
        workload: &WorkloadState,
    ) -> Result<Option<usize>, ApiError> {
        if self.engine() != Some(EngineKind::Vllm) || self.coverage().ready == 0 {
            return Ok(None);
        }
        let arrival = workload.arrival(1);
        let permit = self.enter_queue(&arrival, "messages")?;
        let route = permit.admit(Size { sequences: 1, ..Size::default() }, COUNT_LIMIT)?.request;
        let sequence = Sequence { workload: arrival.workload, request: Some(Arc::new(job)), ..self.blank_sequence() };
        let counted = timeout(COUNT_LIMIT, self.ask_for_count(route, sequence)).await;
        Ok(counted.ok().flatten())
    }

    async fn ask_for_count(&self, route: RouteRequest, sequence: Sequence) -> Option<usize> {
        let in_flight = InFlight::new(&self.workers, route);
        let mut attempt = in_flight.assign(0, &[]).await.start(vec![(0, sequence)], None);
        let mut deliveries = Vec::new();
        while attempt.receive(&mut deliveries).await {}
        deliveries.into_iter().find_map(|delivery| match delivery {
            Delivery::Update(_, Update::Chunk { json, .. }) => {
                Some(serde_json::from_str::<Value>(&json).ok()?["count"].as_u64()? as usize)
            }
            _ => None,
        })
    }
}
