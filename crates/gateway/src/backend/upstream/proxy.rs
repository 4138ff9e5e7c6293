//! One request to an upstream: trying a server, passing its reply on, and pricing what it did.

use std::sync::Arc;
use std::time::Duration;

use aloft_policy::{Estimate, FaultSource, Health};
use aloft_registry::Price;
use aloft_types::{ApiError, DeviceTime, ErrorKind, Event, NanoUsd, Span};
use aloft_wire::upstream::{self, Outgoing, Stream, UsageCounter};
use jiff::Timestamp;
use reqwest::Response;
use reqwest::header::{CONTENT_TYPE, RETRY_AFTER};
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use super::model::{Upstream, cause};
use crate::backend::request::{BackendRequest, Context, Fault, Retry, Settlement, UNCAPPED_ESTIMATE_TOKENS};
use crate::metering::MachineUsage;
use crate::stream::Origin;

const MAX_REPLY_BYTES: usize = 256 << 20;

pub struct Proxy<'a> {
    upstream: &'a Upstream,
    request: &'a Outgoing,
    context: Context<'a>,
    /// Of the latest attempt, unless that was refused, which costs the request nothing.
    settlement: Settlement,
    /// The client has had a part of a reply.
    has_begun: bool,
}

/// A request's time on one server. The times are readings of that server's shared clock.
struct Attempt<'a> {
    upstream: &'a Upstream,
    server: usize,
    entered: Duration,
    first_part: Option<Duration>,
    counter: UsageCounter,
    bytes: usize,
}

impl BackendRequest for Proxy<'_> {
    type Server = usize;
    type Target = usize;

    fn estimate(&self) -> Option<Estimate> {
        let Outgoing { choices, estimated_input_tokens: input_tokens, max_tokens, .. } = *self.request;
        let output_tokens = max_tokens.unwrap_or(UNCAPPED_ESTIMATE_TOKENS) * choices;
        let cost = match self.upstream.settings.price {
            Some(Price::Tokens(prices)) => prices.cost(input_tokens, output_tokens),
            Some(Price::Hourly(rate)) => rate.cost(self.upstream.servers.lock().estimate(input_tokens + output_tokens)),
            None => NanoUsd(0),
        };
        let [sequences, input_tokens, output_tokens] = [choices, input_tokens, output_tokens].map(|count| count as u64);
        Some(Estimate { sequences, input_tokens, output_tokens, cost })
    }

    fn retries(&self) -> usize {
        self.upstream.settings.retries
    }

    /// With nowhere else to turn, even an ejected server is worth asking.
    fn check_available(&self) -> Result<(), ApiError> {
        self.upstream.settings.fallback.as_ref().and_then(|_| self.upstream.outage()).map_or(Ok(()), Err)
    }

    async fn choose(&mut self, failed_on: &[usize]) -> Result<(usize, usize), ApiError> {
        let server = self.upstream.servers.lock().pick(Timestamp::now(), failed_on);
        Ok((server, server))
    }

    /// Dropping the connection is what passes a hang-up on.
    async fn attempt(&mut self, server: usize) -> Result<(), Fault> {
        self.settlement = Settlement::default();
        let mut attempt = Attempt::begin(self.upstream, server).map_err(Fault::fatal)?;
        let (outcome, was_interrupted) = tokio::select! {
            biased;
            error = self.context.interruption() => (Err(Fault::fatal(error)), true),
            outcome = self.ask(&mut attempt) => (outcome, false),
        };
        self.has_begun = attempt.first_part.is_some();
        let has_timed_out = outcome.as_ref().is_err_and(|fault| fault.error.kind == ErrorKind::UpstreamTimeout);
        if self.has_begun || was_interrupted || has_timed_out || outcome.is_ok() {
            self.settlement = attempt.settle(self.request, outcome.is_ok());
        }
        outcome
    }

    fn progress(&self) -> usize {
        self.has_begun.into()
    }

    fn can_resume(&self) -> bool {
        !self.has_begun
    }

    fn update_health(&self, server: usize, update: impl FnOnce(&mut Health)) {
        update(self.upstream.servers.lock().health_mut(server));
    }

    fn give_up(&self, error: ApiError, _failures: usize) -> ApiError {
        self.upstream.explain(error)
    }

    fn settle(self, _is_whole: bool) -> Settlement {
        self.settlement
    }
}

impl<'a> Proxy<'a> {
    pub fn new(upstream: &'a Upstream, request: &'a Outgoing, context: Context<'a>) -> Self {
        Self { upstream, request, context, settlement: Settlement::default(), has_begun: false }
    }

    async fn ask(&self, attempt: &mut Attempt<'_>) -> Result<(), Fault> {
        let Self { upstream, request, .. } = *self;
        let limit = if request.stream { upstream.settings.stream_timeout } else { upstream.settings.timeout };
        let url = upstream.urls[&(attempt.server, request.endpoint.path())].clone();
        let sent = upstream
            .client
            .post(url)
            .header("x-request-id", self.context.meter.request_id())
            .headers(self.context.meter.trace_headers())
            .body(request.body.clone());
        let deadline = Deadline::after(limit);
        let mut response = deadline.wait(sent.send()).await?;
        let is_stream =
            response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"));
        if is_stream && response.status().is_success() {
            // They keep a buffer of their own alive.
            response.headers_mut().clear();
            return self.pass_stream_on(attempt, response, deadline).await;
        }
        let mut body = Vec::new();
        while let Some(bytes) = deadline.wait(response.chunk()).await? {
            attempt.count(bytes.len())?;
            body.extend(bytes);
        }
        if !response.status().is_success() {
            return Err(refusal(&response, &body));
        }
        let reply =
            upstream::whole(request.endpoint, &body).map_err(|problem| failure(problem, FaultSource::Unclear))?;
        self.write(attempt, [(String::from_utf8_lossy(&body).into(), reply)]);
        Ok(())
    }

    async fn pass_stream_on(
        &self,
        attempt: &mut Attempt<'_>,
        mut response: Response,
        mut deadline: Deadline,
    ) -> Result<(), Fault> {
        let (mut stream, mut chunks) = (Stream::new(self.request.choices), Vec::new());
        while !stream.is_closed()
            && let Some(bytes) = deadline.wait(response.chunk()).await?
        {
            attempt.count(bytes.len())?;
            let outcome = stream.read(&bytes, &mut chunks);
            if !chunks.is_empty() {
                self.write(attempt, chunks.drain(..).map(|chunk| (upstream::text(&chunk).into(), chunk)));
                deadline = Deadline::after(deadline.limit);
            }
            outcome.map_err(|problem| failure(problem, FaultSource::Unclear))?;
        }
        if stream.is_whole() { Ok(()) } else { Err(failure("ended its stream in mid-answer", FaultSource::Server)) }
    }

    /// Each part is its text, and what that says.
    fn write(&self, attempt: &mut Attempt<'_>, parts: impl IntoIterator<Item = (Arc<str>, Value)>) {
        if attempt.first_part.is_none() {
            attempt.first_part = Some(attempt.clock());
            self.context.meter.note_first_token();
            self.context.writer.accept(Origin {
                worker: self.upstream.worker_id(attempt.server),
                fingerprint: None,
                is_cached: false,
            });
        }
        let counted = parts.into_iter().inspect(|(_, part)| attempt.counter.add(part));
        self.context.writer.write(&mut counted.map(|(text, _)| Event::Passthrough(text)).collect());
    }
}

impl<'a> Attempt<'a> {
    fn begin(upstream: &'a Upstream, server: usize) -> Result<Self, ApiError> {
        let (mut servers, most) = (upstream.servers.lock(), upstream.settings.max_requests);
        if (0..upstream.bills.len()).map(|server| servers.in_flight(server)).sum::<usize>() >= most {
            return Err(ApiError::retryable(ErrorKind::QueueFull, format!("has its max_requests = {most} in flight")));
        }
        let entered = servers.enter(Timestamp::now(), server);
        Ok(Self { upstream, server, entered, first_part: None, counter: UsageCounter::default(), bytes: 0 })
    }

    fn clock(&self) -> Duration {
        self.upstream.servers.lock().clock(Timestamp::now(), self.server)
    }

    fn count(&mut self, bytes: usize) -> Result<(), Fault> {
        self.bytes += bytes;
        let too_much = || failure(format!("sent more than {} MiB", MAX_REPLY_BYTES >> 20), FaultSource::Other);
        (self.bytes <= MAX_REPLY_BYTES).then_some(()).ok_or_else(too_much)
    }

    fn settle(self, request: &Outgoing, is_whole: bool) -> Settlement {
        let (mut usage, share) = (self.counter.usage(request), self.clock() - self.entered);
        // An unstreamed answer does not show where prefill ended, so its time is divided by tokens.
        let by_tokens = share.mul_f64(usage.prompt_tokens as f64 / usage.total_tokens().max(1) as f64).min(share);
        let input = self.first_part.filter(|_| request.stream).map_or(by_tokens, |first| first - self.entered);
        let used =
            DeviceTime { input, output: share - input, prefill_tokens: usage.prompt_tokens - usage.cached_tokens };
        let mut machine = MachineUsage::timed(self.upstream.bills[self.server].clone(), used, usage.completion_tokens);
        if let Some(Price::Tokens(prices)) = self.upstream.settings.price {
            (machine.cost, machine.input_cost) =
                (prices.cost(usage.prompt_tokens, usage.completion_tokens), prices.cost(usage.prompt_tokens, 0));
        }
        if is_whole {
            self.upstream.servers.lock().learn(share, usage.total_tokens());
        }
        usage.cost = self.upstream.settings.price.map(|_| machine.cost);
        Settlement { usage: Some(usage), machines: vec![machine], is_repeatable: true }
    }
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        self.upstream.servers.lock().leave(Timestamp::now(), self.server);
    }
}

fn failure(problem: impl Into<String>, source: FaultSource) -> Fault {
    let retry = if source == FaultSource::Other { Retry::Never } else { Retry::Anywhere };
    Fault { error: ApiError::new(ErrorKind::UpstreamFailed, problem), source, retry }
}

fn refusal(response: &Response, body: &[u8]) -> Fault {
    let (status, mut error) = (response.status().as_u16(), upstream::refusal(response.status().as_u16(), body));
    let seconds = response.headers().get(RETRY_AFTER).and_then(|wait| wait.to_str().ok()?.parse::<u16>().ok());
    error.retry_after = seconds.map(|seconds| Duration::from_secs(seconds.into())).or(error.retry_after);
    let (source, retry) = match (status, error.kind) {
        (502.., _) => (FaultSource::Server, Retry::Anywhere),
        (500, _) => (FaultSource::Unclear, Retry::Anywhere),
        (_, ErrorKind::UpstreamBusy) => (FaultSource::Other, Retry::Anywhere),
        (_, ErrorKind::UpstreamFailed) => (FaultSource::Unclear, Retry::Elsewhere),
        _ => (FaultSource::Other, Retry::Never),
    };
    Fault { error, source, retry }
}

#[derive(Clone, Copy)]
struct Deadline {
    at: Instant,
    limit: Duration,
}

impl Deadline {
    fn after(limit: Duration) -> Self {
        Self { at: Instant::now() + limit, limit }
    }

    async fn wait<T>(self, step: impl Future<Output = reqwest::Result<T>>) -> Result<T, Fault> {
        let late = || ApiError::new(ErrorKind::UpstreamTimeout, format!("sent nothing for {}", Span(self.limit)));
        let outcome = timeout_at(self.at, step).await.map_err(|_| Fault {
            error: late(),
            source: FaultSource::Server,
            retry: Retry::Elsewhere,
        })?;
        outcome.map_err(|error| {
            let what = if error.is_connect() { "cannot be reached" } else { "broke off" };
            failure(format!("{what}: {}", cause(&error.without_url())), FaultSource::Server)
        })
    }
}
