//! What is asked of a backend before a request is admitted, whichever kind it is.

use std::sync::Arc;

use aloft_registry::{Batches, UpstreamKind};
use aloft_types::{ApiError, ErrorKind, Priority, Request, SamplingDefaults};
use aloft_wire::managed::Rendered;
use aloft_wire::upstream::Outgoing;
use aloft_wire::{Encoder, Envelope, Render, is_openai_embedder};

use super::native::NativeModel;
use super::upstream::Upstream;
use crate::accounts::WorkloadState;
use crate::cache::{CacheKey, cache_key};
use crate::resources::{Cpu, Held};

#[derive(Clone)]
pub enum Backend {
    Native(Arc<NativeModel>),
    Upstream(Arc<Upstream>),
}

/// A request, checked and put into its backend's terms.
pub struct Prepared {
    /// `None` if it would not get the same answer again.
    pub key: Option<CacheKey>,
    pub render: Box<dyn Render>,
    pub work: Work,
}

/// What to do if the cache lacks the answer.
pub enum Work {
    Native {
        model: Arc<NativeModel>,
        request: Arc<Request>,
        is_streamed: bool,
    },
    /// For a managed engine to render.
    Rendered {
        model: Arc<NativeModel>,
        request: Rendered,
    },
    /// It never becomes a [`Request`], since the fields that aloft does not know must pass through.
    Upstream {
        upstream: Arc<Upstream>,
        request: Outgoing,
    },
}

impl Prepared {
    fn with_schemas_adapted(mut self) -> Result<Self, ApiError> {
        if let Work::Rendered { model, request } = &mut self.work {
            model.adapt_schemas(request)?;
        }
        Ok(self)
    }
}

impl Work {
    /// The memory that it holds and that does not follow from the size of its request.
    pub fn extra_bytes(&self) -> usize {
        if let Self::Rendered { request, .. } = self { request.bytes() } else { 0 }
    }
}

impl Backend {
    pub async fn prepare(
        &self,
        envelope: &Arc<Held<Envelope>>,
        workload: &Arc<str>,
        cpu: Cpu<'_>,
    ) -> Result<Prepared, ApiError> {
        let (backend, envelope, workload) = (self.clone(), Arc::clone(envelope), Arc::clone(workload));
        let (priority, size, has_ids) = (cpu.priority, envelope.memory.bytes(), envelope.has_cl100k_ids());
        let job = move || {
            let plain = envelope.for_encoder(backend.encoder())?;
            let prepared = backend.translate(&plain.with_sampling(backend.sampling()), &workload, priority)?;
            Ok(Prepared { render: envelope.in_dialect(prepared.render)?, ..prepared })
        };
        // The long jobs are boxed, so that the futures of other requests stay small.
        let prepared =
            if has_ids { Box::pin(cpu.run(true, move |_| job())).await? } else { cpu.run_on_json(size, job).await? };
        if matches!(&prepared.work, Work::Rendered { request, .. } if request.has_schemas) {
            return Box::pin(cpu.run(true, |_| prepared.with_schemas_adapted())).await;
        }
        Ok(prepared)
    }

    fn sampling(&self) -> &SamplingDefaults {
        match self {
            Self::Native(model) => &model.sampling,
            Self::Upstream(upstream) => &upstream.settings.sampling,
        }
    }

    fn encoder(&self) -> Encoder {
        match self {
            Self::Native(model) => Encoder {
                can_truncate: model.settings.can_truncate(),
                truncates: model.settings.truncate,
                reads_cl100k: false,
            },
            Self::Upstream(upstream) => {
                let aloft_registry::Upstream { kind, model, truncate, .. } = &upstream.settings;
                Encoder {
                    can_truncate: *kind == UpstreamKind::Vllm,
                    truncates: *truncate,
                    reads_cl100k: *kind == UpstreamKind::Generic && is_openai_embedder(model),
                }
            }
        }
    }

    fn translate(&self, envelope: &Envelope, workload: &str, priority: Priority) -> Result<Prepared, ApiError> {
        match self {
            Self::Native(model) => {
                let Some((request, render)) = model.translate(envelope)? else {
                    let engine = model.engine().expect("aloft's own engine renders nothing");
                    let (mut request, render) = envelope.for_engine(engine, workload)?;
                    let key = request.identity.take().map(|question| model.cache_key(workload, question));
                    return Ok(Prepared { key, render, work: Work::Rendered { model: Arc::clone(model), request } });
                };
                let key = request.is_repeatable().then(|| model.cache_key(workload, &request));
                let work =
                    Work::Native { model: Arc::clone(model), request: request.into(), is_streamed: envelope.stream };
                Ok(Prepared { key, render, work })
            }
            Self::Upstream(upstream) => {
                let (mut request, render) = envelope.forward(&upstream.settings.model)?;
                let key = request.identity.take().map(|question| cache_key(workload, upstream.identity(), question));
                upstream.adapt(&mut request, workload, priority)?;
                Ok(Prepared { key, render, work: Work::Upstream { upstream: Arc::clone(upstream), request } })
            }
        }
    }

    /// The tokens of a request's prompt. It is an estimate for an upstream that cannot count them.
    pub async fn count_tokens(
        &self,
        envelope: &Arc<Held<Envelope>>,
        workload: &WorkloadState,
    ) -> Result<usize, ApiError> {
        let (cpu, size) = (workload.resources().cpu, envelope.memory.bytes());
        let count = match self.prepare(envelope, &workload.settings.name, cpu).await?.work {
            Work::Native { model, request, .. } => model.count_tokens(&request, workload).await,
            Work::Rendered { model, request } => {
                let estimate = request.estimated_input_tokens;
                let prompt = cpu.run_on_json(size, move || Ok(request.prompt())).await?;
                model.count_rendered(prompt, workload).await.map(|count| count.unwrap_or(estimate))
            }
            Work::Upstream { upstream, request } => {
                let estimate = request.estimated_input_tokens;
                let prompt = cpu.run_on_json(size, move || Ok(request.prompt())).await?;
                upstream.count_tokens(&prompt, workload).await.map(|count| count.unwrap_or(estimate))
            }
        };
        count.map_err(|error| envelope.rename(error))
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Native(model) => model.name(),
            Self::Upstream(upstream) => &upstream.settings.name,
        }
    }

    pub fn fallback(&self) -> Option<&str> {
        match self {
            Self::Native(model) => model.settings.fallback.as_deref(),
            Self::Upstream(upstream) => upstream.settings.fallback.as_deref(),
        }
    }

    pub fn context(&self) -> Option<usize> {
        match self {
            Self::Native(model) => Some(model.context()),
            Self::Upstream(upstream) => upstream.settings.context,
        }
    }

    /// How many of a workload's batch lines keep it full, with some in hand for the sequences that end.
    pub fn room_for_lines(&self, settings: &Batches) -> usize {
        match self {
            Self::Native(model) => {
                let coverage = model.coverage();
                (coverage.max_batch_sequences * coverage.instances * 5).div_ceil(4)
            }
            Self::Upstream(upstream) => settings.upstream_requests.min(upstream.settings.max_requests.div_ceil(2)),
        }
    }

    pub fn check_ready(&self) -> Result<(), ApiError> {
        match self {
            Self::Native(model) if model.coverage().ready == 0 => Err(model.no_worker(None)),
            Self::Native(_) => Ok(()),
            Self::Upstream(upstream) => {
                upstream.outage().map_or(Ok(()), |error| Err(ApiError { kind: ErrorKind::Unavailable, ..error }))
            }
        }
    }
}
