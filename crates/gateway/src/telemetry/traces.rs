//! A span for each request, in the trace that its `traceparent` names. No span holds a client's text.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use aloft_ledger::RequestRow;
use aloft_registry::Tracing;
use aloft_types::{ErrorKind, NanoUsd};
use axum::http::HeaderMap;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span, SpanKind, Status, TraceContextExt, Tracer, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{Sampler, SdkTracer, SdkTracerProvider};

const HEADERS: [&str; 2] = ["traceparent", "tracestate"];
const FLUSH_LIMIT: Duration = Duration::from_secs(3);

/// Spans leave from a thread of their own, and are dropped if the collector falls behind.
pub struct Traces {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

pub struct Trace {
    context: Context,
    tracer: SdkTracer,
    started_at: SystemTime,
}

/// What a request's span says beyond its row in the ledger.
pub struct TraceOutcome<'a> {
    pub worker: Option<&'a str>,
    pub cost: Option<NanoUsd>,
    pub error: Option<ErrorKind>,
}

impl Traces {
    pub fn start(settings: &Tracing) -> Result<Self, String> {
        aloft_link::choose_tls_provider();
        let exporter = SpanExporter::builder().with_http().with_endpoint(&settings.otlp_url).build();
        let resource = match std::env::var_os("OTEL_SERVICE_NAME") {
            Some(_) => Resource::builder(),
            None => Resource::builder().with_service_name("aloft"),
        };
        let provider = SdkTracerProvider::builder()
            .with_batch_exporter(
                exporter.map_err(|error| format!("cannot send traces to {}: {error}", settings.otlp_url))?,
            )
            .with_sampler(Sampler::ParentBased(Box::new(Sampler::TraceIdRatioBased(settings.sample))))
            .with_resource(resource.build())
            .build();
        Ok(Self { tracer: provider.tracer("aloft"), provider })
    }

    /// A `traceparent` that cannot be read starts a new trace.
    pub fn begin(&self, route: &str, operation: &'static str, headers: &HeaderMap) -> Trace {
        let header = |name: &str| Some((name.to_owned(), headers.get(name)?.to_str().ok()?.to_owned()));
        let carrier: HashMap<_, _> = HEADERS.into_iter().filter_map(header).collect();
        let (parent, started_at) = (TraceContextPropagator::new().extract(&carrier), SystemTime::now());
        let attributes = [
            KeyValue::new("http.request.method", "POST"),
            KeyValue::new("http.route", route.to_owned()),
            KeyValue::new("gen_ai.operation.name", operation),
        ];
        let span =
            self.tracer.span_builder(format!("POST {route}")).with_kind(SpanKind::Server).with_attributes(attributes);
        let span = span.with_start_time(started_at).start_with_context(&self.tracer, &parent);
        Trace { context: parent.with_span(span), tracer: self.tracer.clone(), started_at }
    }

    pub async fn flush(&self) {
        let provider = self.provider.clone();
        let _ = tokio::task::spawn_blocking(move || provider.shutdown_with_timeout(FLUSH_LIMIT)).await;
    }
}

impl Trace {
    pub fn id(&self) -> String {
        self.context.span().span_context().trace_id().to_string()
    }

    pub fn headers(&self) -> HeaderMap {
        let mut carrier = HashMap::new();
        TraceContextPropagator::new().inject_context(&self.context, &mut carrier);
        carrier.retain(|_, value| !value.is_empty());
        HeaderMap::try_from(&carrier).unwrap_or_default()
    }

    pub fn end(&self, request: &RequestRow, TraceOutcome { worker, cost, error }: TraceOutcome<'_>) {
        let span = self.context.span();
        if !span.is_recording() {
            return;
        }
        let RequestRow { id, labels, outcome, cache, queued, first_token, total, measures, .. } = request;
        span.set_attributes([
            KeyValue::new("gen_ai.request.model", labels.model.clone()),
            KeyValue::new("gen_ai.usage.input_tokens", measures.input_tokens as i64),
            KeyValue::new("gen_ai.usage.output_tokens", measures.output_tokens as i64),
            KeyValue::new("aloft.request_id", id.clone()),
            KeyValue::new("aloft.workload", labels.workload.clone()),
            KeyValue::new("aloft.outcome", outcome.clone()),
        ]);
        span.set_attributes(cache.clone().map(|cache| KeyValue::new("aloft.cache", cache)));
        span.set_attributes(worker.map(|worker| KeyValue::new("aloft.worker", worker.to_owned())));
        span.set_attributes(cost.map(|cost| KeyValue::new("aloft.cost_usd", cost.usd())));
        if let Some(kind) = error.filter(|kind| kind.status() >= 500) {
            span.set_attribute(KeyValue::new("error.type", kind.code()));
            span.set_status(Status::error(kind.code()));
        }

        // The names of the prefill and decode spans are released interface.
        let stages = [
            ("queue", Some(Duration::ZERO), *queued),
            ("read prompt", *queued, *first_token),
            ("write answer", *first_token, Some(*total)),
        ];
        for (name, start, end) in stages {
            if let Some((start, end)) = start.zip(end) {
                let stage = self.tracer.span_builder(name).with_start_time(self.started_at + start);
                stage
                    .start_with_context(&self.tracer, &self.context)
                    .end_with_timestamp(self.started_at + end.max(start));
            }
        }
        span.end_with_timestamp(self.started_at + *total);
    }
}
