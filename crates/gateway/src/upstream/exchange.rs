//! Getting one answer from an upstream: admit it, try its servers, and price what they did.

use std::sync::Arc;
use std::time::Duration;

use aloft_policy::Estimate;
use aloft_registry::Price;
use aloft_types::{ApiError, DeviceTime, ErrorKind, Event, NanoUsd, Span, Usage};
use aloft_wire::upstream::{self, Outgoing, Stream, UsageCounter};
use jiff::Timestamp;
use reqwest::Response;
use reqwest::header::{CONTENT_TYPE, RETRY_AFTER};
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout_at};

use super::{Upstream, cause};
use crate::cache::Flight;
use crate::generate::UNCAPPED_ESTIMATE_TOKENS;
use crate::record::{Leg, Record};
use crate::transcript::Origin;

const MAX_REPLY_BYTES: usize = 256 << 20;
/// Before asking the same server again. It doubles.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Runs as a task of its own. Dropping the connection is what passes a hang-up on.
pub async fn forward(upstream: Arc<Upstream>, request: Outgoing, flight: Flight, record: Record) {
    let exchange = Exchange { upstream: &upstream, request: &request, flight: &flight, record: &record };
    let mut visit = None;
    let outcome = tokio::select! {
        outcome = exchange.run(&mut visit) => outcome,
        error = flight.interruption(&record) => Err(error),
    };
    let usage = visit.map(|visit| visit.settle(&request, &record, outcome.is_ok()));
    flight.end(outcome.map(|()| (usage.unwrap_or_default(), true)), &record);
}

struct Exchange<'a> {
    upstream: &'a Upstream,
    request: &'a Outgoing,
    flight: &'a Flight,
    record: &'a Record,
}

/// A request's time on one server. The times are readings of that server's shared clock.
struct Visit<'a> {
    upstream: &'a Upstream,
    server: usize,
    entered: Duration,
    first_part: Option<Duration>,
    tally: UsageCounter,
    bytes: usize,
}

/// How an attempt failed.
struct Fault {
    error: ApiError,
    blame: Blame,
    retry: Retry,
}

#[derive(PartialEq)]
enum Retry {
    Anywhere,
    /// The same server would only do the same again, and might charge for it.
    Elsewhere,
    Never,
}

#[derive(PartialEq)]
enum Blame {
    Server,
    /// Some servers answer a bad request with 404 or 500. It is theirs only if another server does better.
    Unclear,
    Nobody,
}

impl<'a> Exchange<'a> {
    /// `visit` is the attempt under way. One that is refused costs the request nothing.
    async fn run(&self, visit: &mut Option<Visit<'a>>) -> Result<(), ApiError> {
        let Self { upstream, .. } = *self;
        let eject = |server, error: &ApiError| upstream.servers.lock().eject(Timestamp::now(), server, &error.message);
        let (mut tried, mut suspects) = (Vec::new(), Vec::new());
        // With nowhere else to turn, even an ejected server is worth asking.
        let outage = || upstream.outage().filter(|_| upstream.settings.fallback.is_some());
        self.reserve()?;
        outage().map_or(Ok(()), Err)?;
        let mut server = upstream.servers.lock().pick(Timestamp::now(), &tried);
        loop {
            tried.push(server);
            let Err(Fault { error, blame, retry }) = self.ask(visit.insert(Visit::begin(upstream, server)?)).await
            else {
                suspects.iter().filter(|(other, _)| *other != server).for_each(|(other, error)| eject(*other, error));
                return Ok(());
            };
            if error.kind.allows_fallback() {
                upstream.servers.lock().note_failure(server, &error.message);
            }
            match blame {
                Blame::Server => eject(server, &error),
                Blame::Unclear => suspects.push((server, error.clone())),
                Blame::Nobody => {}
            }
            server = upstream.servers.lock().pick(Timestamp::now(), &tried);
            let has_begun = visit.as_ref().is_some_and(|visit| visit.first_part.is_some());
            let may_pass = retry == Retry::Anywhere || (retry == Retry::Elsewhere && !tried.contains(&server));
            let is_final = has_begun || !may_pass || tried.len() > upstream.settings.retries || outage().is_some();
            if !(has_begun || is_final && error.kind == ErrorKind::UpstreamTimeout) {
                *visit = None;
            }
            if is_final {
                return Err(upstream.blame(error));
            } else if tried.contains(&server) {
                sleep(RETRY_PAUSE * (1 << (tried.len() - 1))).await;
            }
        }
    }

    fn reserve(&self) -> Result<(), ApiError> {
        let Outgoing { choices, estimated_input_tokens: input_tokens, max_tokens, .. } = *self.request;
        let output_tokens = max_tokens.unwrap_or(UNCAPPED_ESTIMATE_TOKENS) * choices;
        let cost = match self.upstream.settings.price {
            Some(Price::Tokens(prices)) => prices.cost(input_tokens, output_tokens),
            Some(Price::Hourly(rate)) => rate.cost(self.upstream.servers.lock().estimate(input_tokens + output_tokens)),
            None => NanoUsd(0),
        };
        let [sequences, input_tokens, output_tokens] = [choices, input_tokens, output_tokens].map(|count| count as u64);
        self.record.reserve(Estimate { sequences, input_tokens, output_tokens, cost })
    }

    async fn ask(&self, visit: &mut Visit<'_>) -> Result<(), Fault> {
        let Self { upstream, request, .. } = *self;
        let limit = if request.stream { upstream.settings.stream_timeout } else { upstream.settings.timeout };
        let url = upstream.urls[&(visit.server, request.endpoint.path())].clone();
        let sent = upstream
            .client
            .post(url)
            .header("x-request-id", self.record.request_id())
            .headers(self.record.trace_headers())
            .body(request.body.clone());
        let deadline = Deadline::after(limit);
        let mut response = deadline.wait(sent.send()).await?;
        let is_stream =
            response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"));
        if is_stream && response.status().is_success() {
            // They keep a buffer of their own alive.
            response.headers_mut().clear();
            return self.relay(visit, response, deadline).await;
        }
        let mut body = Vec::new();
        while let Some(bytes) = deadline.wait(response.chunk()).await? {
            visit.count(bytes.len())?;
            body.extend(bytes);
        }
        if !response.status().is_success() {
            return Err(Fault::refusal(&response, &body));
        }
        let reply =
            upstream::whole(request.endpoint, &body).map_err(|problem| Fault::failed(problem, Blame::Unclear))?;
        self.write(visit, [(String::from_utf8_lossy(&body).into(), reply)]);
        Ok(())
    }

    async fn relay(&self, visit: &mut Visit<'_>, mut response: Response, mut deadline: Deadline) -> Result<(), Fault> {
        let (mut stream, mut chunks) = (Stream::new(self.request.choices), Vec::new());
        while !stream.is_closed()
            && let Some(bytes) = deadline.wait(response.chunk()).await?
        {
            visit.count(bytes.len())?;
            let outcome = stream.read(&bytes, &mut chunks);
            if !chunks.is_empty() {
                self.write(visit, chunks.drain(..).map(|chunk| (upstream::text(&chunk).into(), chunk)));
                deadline = Deadline::after(deadline.limit);
            }
            outcome.map_err(|problem| Fault::failed(problem, Blame::Unclear))?;
        }
        if stream.is_whole() { Ok(()) } else { Err(Fault::failed("ended its stream in mid-answer", Blame::Server)) }
    }

    /// Each part is its text, and what that says.
    fn write(&self, visit: &mut Visit<'_>, parts: impl IntoIterator<Item = (Arc<str>, Value)>) {
        if visit.first_part.is_none() {
            visit.first_part = Some(visit.clock());
            self.record.note_first_token();
            self.flight.accept(Origin {
                worker: self.upstream.worker_id(visit.server),
                fingerprint: None,
                is_recalled: false,
            });
        }
        let counted = parts.into_iter().inspect(|(_, part)| visit.tally.add(part));
        self.flight.write(&mut counted.map(|(text, _)| Event::Passthrough(text)).collect());
    }
}

impl<'a> Visit<'a> {
    fn begin(upstream: &'a Upstream, server: usize) -> Result<Self, ApiError> {
        let (mut servers, most) = (upstream.servers.lock(), upstream.settings.max_requests);
        if (0..upstream.bills.len()).map(|server| servers.in_flight(server)).sum::<usize>() >= most {
            return Err(upstream
                .blame(ApiError::retryable(ErrorKind::QueueFull, format!("has its max_requests = {most} in flight"))));
        }
        let entered = servers.enter(Timestamp::now(), server);
        Ok(Self { upstream, server, entered, first_part: None, tally: UsageCounter::default(), bytes: 0 })
    }

    fn clock(&self) -> Duration {
        self.upstream.servers.lock().clock(Timestamp::now(), self.server)
    }

    fn count(&mut self, bytes: usize) -> Result<(), Fault> {
        self.bytes += bytes;
        let too_much = || Fault::failed(format!("sent more than {} MiB", MAX_REPLY_BYTES >> 20), Blame::Nobody);
        (self.bytes <= MAX_REPLY_BYTES).then_some(()).ok_or_else(too_much)
    }

    fn settle(self, request: &Outgoing, record: &Record, is_whole: bool) -> Usage {
        let (mut usage, share) = (self.tally.usage(request), self.clock() - self.entered);
        // An unstreamed answer does not show where reading ended, so its time is divided by tokens.
        let by_tokens = share.mul_f64(usage.prompt_tokens as f64 / usage.total_tokens().max(1) as f64).min(share);
        let input = self.first_part.filter(|_| request.stream).map_or(by_tokens, |first| first - self.entered);
        let used =
            DeviceTime { input, output: share - input, prefill_tokens: usage.prompt_tokens - usage.cached_tokens };
        let mut leg = Leg::timed(self.upstream.bills[self.server].clone(), used, usage.completion_tokens);
        if let Some(Price::Tokens(prices)) = self.upstream.settings.price {
            (leg.cost, leg.input_cost) =
                (prices.cost(usage.prompt_tokens, usage.completion_tokens), prices.cost(usage.prompt_tokens, 0));
        }
        if is_whole {
            self.upstream.servers.lock().answered(self.server, share, usage.total_tokens());
        }
        usage.cost = self.upstream.settings.price.map(|_| leg.cost);
        record.note(|facts| (facts.usage, facts.legs) = (Some(usage), vec![leg]));
        usage
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        self.upstream.servers.lock().leave(Timestamp::now(), self.server);
    }
}

impl Fault {
    fn failed(problem: impl Into<String>, blame: Blame) -> Self {
        let retry = if blame == Blame::Nobody { Retry::Never } else { Retry::Anywhere };
        Self { error: ApiError::new(ErrorKind::UpstreamFailed, problem), blame, retry }
    }

    fn refusal(response: &Response, body: &[u8]) -> Self {
        let (status, mut error) = (response.status().as_u16(), upstream::refusal(response.status().as_u16(), body));
        let seconds = response.headers().get(RETRY_AFTER).and_then(|wait| wait.to_str().ok()?.parse::<u16>().ok());
        error.retry_after = seconds.map(|seconds| Duration::from_secs(seconds.into())).or(error.retry_after);
        let (blame, retry) = match (status, error.kind) {
            (502.., _) => (Blame::Server, Retry::Anywhere),
            (500, _) => (Blame::Unclear, Retry::Anywhere),
            (_, ErrorKind::UpstreamBusy) => (Blame::Nobody, Retry::Anywhere),
            (_, ErrorKind::UpstreamFailed) => (Blame::Unclear, Retry::Elsewhere),
            _ => (Blame::Nobody, Retry::Never),
        };
        Self { error, blame, retry }
    }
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
            blame: Blame::Server,
            retry: Retry::Elsewhere,
        })?;
        outcome.map_err(|error| {
            let what = if error.is_connect() { "cannot be reached" } else { "broke off" };
            Fault::failed(format!("{what}: {}", cause(&error.without_url())), Blame::Server)
        })
    }
}
