//! One request to an upstream: trying a server, passing its reply on, and pricing what it did.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use aloft_policy::{Estimate, Health};
use aloft_registry::Price;
use aloft_types::{ApiError, ErrorKind, Event, NanoUsd, Span};
use aloft_wire::upstream::{self, Amendment, Outgoing, Stream, UsageCounter};
use aloft_wire::{Endpoint, least_parsed_bytes, parsed_bytes};
use hyper::header::CONTENT_TYPE;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::client::{self, MAX_AMENDMENTS, Response, next_bytes};
use super::fault;
use super::host::Visit;
use super::model::Upstream;
use super::queue::Slot;
use crate::backend::request::{BackendRequest, Context, Fault, Retry, Settlement, UNCAPPED_ESTIMATE_TOKENS};
use crate::ids::REQUEST_ID;
use crate::metering::MachineUsage;
use crate::resources::Hold;
use crate::stream::Origin;

/// A longer `Retry-After` is not waited out, but passed on to the client.
const MAX_RETRY_WAIT: Duration = Duration::from_secs(10);
/// In the queue. A batch's line is then tried again, on whichever version of its model is current.
const LINE_WAIT_LIMIT: Duration = Duration::from_secs(60);
/// The longest that one stream holds its server back, in all. A slow client must not keep a slot for ever, so after
/// this its stream is buffered. A client that has stopped reading is disconnected sooner.
const PAUSE_LIMIT: Duration = Duration::from_secs(150);

pub struct Proxy<'a> {
    upstream: &'a Upstream,
    request: Cow<'a, Outgoing>,
    context: Context<'a>,
    slot: Option<Slot<'a>>,
    /// Those that this request's refusals have called for.
    amendments: Vec<Amendment>,
    pauses: Vec<Pause>,
    /// Of the latest attempt, unless that was refused, which costs the request nothing.
    settlement: Settlement,
    /// The client has had a part of a reply.
    has_begun: bool,
}

/// A server's `Retry-After`.
struct Pause {
    server: usize,
    until: Instant,
    error: ApiError,
}

/// A request's time on one server.
struct Attempt<'a> {
    upstream: &'a Upstream,
    server: usize,
    visit: Visit<'a>,
    counter: UsageCounter,
    bytes: usize,
    /// The server has accepted the request, and so may charge for it.
    was_answered: bool,
    has_begun: bool,
    is_cacheable: bool,
    retry_after: Option<Duration>,
}

impl BackendRequest for Proxy<'_> {
    type Server = usize;
    type Target = usize;

    fn estimate(&self) -> Option<Estimate> {
        let Outgoing { choices, estimated_input_tokens: input_tokens, max_tokens, .. } = *self.request;
        let output_tokens = max_tokens.unwrap_or(UNCAPPED_ESTIMATE_TOKENS) * choices;
        let cost = match self.upstream.settings.price {
            Some(Price::Tokens(prices)) => prices.cost(input_tokens, 0, output_tokens),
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
        if self.slot.is_none() {
            self.slot = Some(self.wait_for_slot().await?);
        }
        self.upstream.pick(failed_on).map(|server| (server, server))
    }

    /// Dropping the connection is what passes a hang-up on.
    async fn attempt(&mut self, server: usize) -> Result<(), Fault> {
        self.settlement = Settlement::default();
        self.wait_out_pause(server).await.map_err(Fault::fatal)?;
        let mut attempt = Attempt::begin(self.upstream, server, &self.request)?;
        let context = self.context;
        let (outcome, was_interrupted) = tokio::select! {
            biased;
            error = context.interruption() => (Err(Fault::fatal(error)), true),
            outcome = self.ask_and_amend(&mut attempt) => (outcome, false),
        };
        self.has_begun = attempt.has_begun;
        let has_timed_out = outcome.as_ref().is_err_and(|fault| fault.error.kind == ErrorKind::UpstreamTimeout);
        if attempt.was_answered || was_interrupted || has_timed_out {
            self.settlement = attempt.settle(&self.request, outcome.is_ok());
        }
        outcome.map_err(|fault| self.heed_retry_after(&attempt, fault))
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
        if let (Some(Price::Tokens(prices)), Some(usage)) = (self.upstream.settings.price, self.settlement.usage) {
            let [uncached, cached] = [0, usage.cached_tokens].map(|cached| prices.cost(usage.prompt_tokens, cached, 0));
            self.context.meter.update(|stats| stats.saved = NanoUsd(uncached.0.saturating_sub(cached.0)));
        }
        self.settlement
    }
}

impl<'a> Proxy<'a> {
    pub fn new(upstream: &'a Upstream, request: &'a Outgoing, context: Context<'a>) -> Self {
        Self {
            upstream,
            request: Cow::Borrowed(request),
            context,
            slot: None,
            amendments: Vec::new(),
            pauses: Vec::new(),
            settlement: Settlement::default(),
            has_begun: false,
        }
    }

    async fn wait_for_slot(&self) -> Result<Slot<'a>, ApiError> {
        let (upstream, meter, entered) = (self.upstream, self.context.meter, Instant::now());
        let limit = if meter.is_batch_line() { LINE_WAIT_LIMIT } else { upstream.queue_timeout(meter.workload()) };
        let slot = tokio::select! {
            biased;
            slot = upstream.queue.wait(&meter.workload().settings.name, meter.priority(), limit) => slot?,
            error = self.context.interruption() => return Err(error),
        };
        if slot.has_waited {
            meter.update(|stats| stats.queued = Some(entered.elapsed()));
        }
        Ok(slot)
    }

    /// Notes when the server may be asked again, and takes its secrets out of its error.
    fn heed_retry_after(&mut self, attempt: &Attempt<'_>, mut fault: Fault) -> Fault {
        fault.error = self.upstream.client.redact(fault.error);
        if let Some(wait) = attempt.retry_after.filter(|_| fault.retry != Retry::Never) {
            fault.error.retry_after = Some(wait);
            self.pauses.push(Pause {
                server: attempt.server,
                until: Instant::now() + wait,
                error: fault.error.clone(),
            });
        }
        fault
    }

    /// An error if the pause is too long to wait for. A fallback can answer now, so with one any pause is.
    async fn wait_out_pause(&self, server: usize) -> Result<(), ApiError> {
        let Some(Pause { until, error, .. }) = self.pauses.iter().rfind(|pause| pause.server == server) else {
            return Ok(());
        };
        let may_fall_back = self.upstream.settings.fallback.is_some() && !self.context.meter.is_batch_line();
        let longest = if may_fall_back { Duration::ZERO } else { MAX_RETRY_WAIT };
        if *until > Instant::now() + longest {
            return Err(error.clone());
        }
        tokio::select! {
            () = sleep_until(*until) => Ok(()),
            error = self.context.interruption() => Err(error),
        }
    }

    async fn ask_and_amend(&mut self, attempt: &mut Attempt<'_>) -> Result<(), Fault> {
        loop {
            let Err(fault) = self.ask(attempt).await else {
                self.upstream.client.remember(&self.amendments);
                self.upstream.first_answered.get_or_init(|| self.request.endpoint);
                return Ok(());
            };
            if attempt.was_answered || self.amendments.len() == MAX_AMENDMENTS || !self.amend(&fault.error).await? {
                return Err(fault);
            }
        }
    }

    /// False if no other wording would escape this refusal.
    async fn amend(&mut self, refusal: &ApiError) -> Result<bool, Fault> {
        let (mut request, refusal) = (Outgoing::clone(&self.request), refusal.clone());
        let size = least_parsed_bytes(request.body.len());
        let amended = self.context.meter.resources().cpu.run_on_json(size, move || {
            let amendment = request.amendment_for(&refusal).inspect(|&amendment| request.amend(amendment));
            Ok(amendment.zip(Some(request)))
        });
        let Some((amendment, request)) = amended.await.map_err(Fault::fatal)? else { return Ok(false) };
        self.request = Cow::Owned(request);
        self.amendments.push(amendment);
        Ok(true)
    }

    async fn ask(&self, attempt: &mut Attempt<'_>) -> Result<(), Fault> {
        let (upstream, request) = (self.upstream, &self.request);
        let limit = if request.stream { upstream.settings.stream_timeout } else { upstream.settings.timeout };
        let mut sent = upstream.client.post(attempt.server, request);
        sent.headers_mut().extend(self.context.meter.request_id().try_into().ok().map(|id| (REQUEST_ID, id)));
        sent.headers_mut().extend(self.context.meter.trace_headers());
        let deadline = Deadline::after(limit);
        let mut response = deadline.wait(upstream.client.send(sent)).await?;
        let is_stream =
            response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"));
        if is_stream && response.status().is_success() {
            // They keep a buffer of their own alive.
            response.headers_mut().clear();
            return self.pass_stream_on(attempt, response, deadline).await;
        }
        let (resources, mut body) = (self.context.meter.resources(), Vec::new());
        let mut memory = resources.hold_answer(0);
        while let Some(bytes) = deadline.wait(next_bytes(&mut response)).await? {
            attempt.count(bytes.len())?;
            attempt.buffer(&mut memory, body.len() + bytes.len())?;
            body.extend_from_slice(&bytes);
        }
        match response.status().as_u16() {
            200..300 => {}
            status @ (404 | 405) => {
                let fault = fault::of_status(status, &body);
                return Err(Box::pin(fault::of_not_found(upstream, attempt.server, request.endpoint, fault)).await);
            }
            status => {
                attempt.retry_after = fault::retry_after(response.headers());
                return Err(fault::of_status(status, &body));
            }
        }
        let (endpoint, size) = (request.endpoint, least_parsed_bytes(body.len()));
        let read = resources.cpu.run_on_json(size, move || read_whole(endpoint, &body, memory)).await;
        let is_out_of_room = |error: &ApiError| matches!(error.kind, ErrorKind::BodyTooLarge | ErrorKind::RateLimited);
        attempt.was_answered = read.as_ref().is_err_and(is_out_of_room);
        let text;
        (text, attempt.counter, attempt.is_cacheable) = read.map_err(fault::in_reply)?;
        self.write(attempt, vec![Event::Passthrough(text)]);
        Ok(())
    }

    async fn pass_stream_on(
        &self,
        attempt: &mut Attempt<'_>,
        mut response: Response,
        mut deadline: Deadline,
    ) -> Result<(), Fault> {
        let (mut stream, mut chunks) = (Stream::new(self.request.choices), Vec::new());
        // Comments keep a stream alive, but not for ever.
        let comment_limit = self.upstream.settings.timeout.max(deadline.limit);
        let mut last_chunk_at = Instant::now();
        let (mut memory, mut may_pause_for) = (self.context.meter.resources().hold_answer(0), PAUSE_LIMIT);
        while !stream.is_closed()
            && let Some(bytes) = deadline.wait(next_bytes(&mut response)).await?
        {
            attempt.count(bytes.len())?;
            let outcome = stream.read(&bytes, &mut chunks);
            attempt.buffer(&mut memory, stream.pending_bytes())?;
            if !chunks.is_empty() {
                chunks.iter().for_each(|chunk| attempt.counter.add(chunk));
                let events = chunks.drain(..).map(|chunk| Event::Passthrough(upstream::text(&chunk).into()));
                self.write(attempt, events.collect());
                if !stream.is_closed() {
                    self.wait_for_client(&mut may_pause_for).await;
                }
                last_chunk_at = Instant::now();
            } else if !stream.is_closed() && last_chunk_at.elapsed() >= comment_limit {
                let problem = format!("sent only comments for {}", Span(comment_limit));
                return Err(fault::of_server(ApiError::new(ErrorKind::UpstreamTimeout, problem)));
            }
            outcome.map_err(fault::in_reply)?;
            deadline = Deadline::after(deadline.limit);
        }
        if stream.lacks_choices() {
            let message = format!("`{}` gave fewer choices than were asked for", self.upstream.settings.name);
            return Err(Fault::fatal(ApiError::new(ErrorKind::Unsupported, message).at("n")));
        }
        if !stream.is_whole() {
            return Err(fault::of_server(ApiError::new(ErrorKind::UpstreamFailed, "ended its stream in mid-answer")));
        }
        attempt.is_cacheable = stream.is_cacheable();
        Ok(())
    }

    /// Reads nothing more while the client is far behind, so that TCP holds the server back.
    async fn wait_for_client(&self, time_left: &mut Duration) {
        if !time_left.is_zero() && self.context.writer.backlog().is_some() {
            let paused_at = Instant::now();
            let _ = timeout(*time_left, self.context.writer.caught_up()).await;
            *time_left = time_left.saturating_sub(paused_at.elapsed());
        }
    }

    fn write(&self, attempt: &mut Attempt<'_>, mut events: Vec<Event>) {
        attempt.was_answered = true;
        if !std::mem::replace(&mut attempt.has_begun, true) {
            self.context.meter.note_first_token();
            let worker = attempt.visit.bill.id.as_str().into();
            self.context.writer.accept(Origin { worker, fingerprint: None, is_cached: false });
        }
        self.context.writer.write(&mut events);
    }
}

impl<'a> Attempt<'a> {
    fn begin(upstream: &'a Upstream, server: usize, request: &Outgoing) -> Result<Self, Fault> {
        let Some(visit) = upstream.hosts[server].visit(request.estimated_input_tokens) else {
            let error = ApiError::retryable(ErrorKind::NoWorker, "has had its server drained");
            return Err(Fault { retry: Retry::Migrate, ..Fault::fatal(error) });
        };
        upstream.servers.lock().enter(server);
        let counter = UsageCounter::default();
        Ok(Self {
            upstream,
            server,
            visit,
            counter,
            bytes: 0,
            was_answered: false,
            has_begun: false,
            is_cacheable: false,
            retry_after: None,
        })
    }

    fn count(&mut self, bytes: usize) -> Result<(), Fault> {
        self.bytes += bytes;
        client::check_size(self.bytes).map_err(Fault::fatal)
    }

    /// Counts the part of the reply that cannot be passed on yet.
    fn buffer(&mut self, memory: &mut Hold, bytes: usize) -> Result<(), Fault> {
        memory.resize(bytes).inspect_err(|_| self.was_answered = true).map_err(Fault::fatal)
    }

    fn settle(&mut self, request: &Outgoing, is_whole: bool) -> Settlement {
        let mut usage = self.counter.usage(request);
        let used = self.visit.end(usage.prompt_tokens - usage.cached_tokens, usage.completion_tokens);
        let mut machine = MachineUsage::timed(self.visit.bill.clone(), used, usage.completion_tokens);
        if let Some(Price::Tokens(prices)) = self.upstream.settings.price {
            machine.cost = prices.cost(usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens);
            machine.input_cost = prices.cost(usage.prompt_tokens, usage.cached_tokens, 0);
        }
        if is_whole {
            self.upstream.servers.lock().learn(used.total(), usage.total_tokens());
        }
        usage.cost = self.upstream.settings.price.map(|_| machine.cost);
        Settlement { usage: Some(usage), machines: vec![machine], is_repeatable: self.is_cacheable }
    }
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        self.upstream.servers.lock().leave(self.server);
    }
}

/// A reply that is not a stream: its text, its tokens, and whether it may be cached. `memory` counts its parsing.
fn read_whole(endpoint: Endpoint, body: &[u8], mut memory: Hold) -> Result<(Arc<str>, UsageCounter, bool), ApiError> {
    let text = Arc::from(str::from_utf8(body).unwrap_or_default());
    let outline = upstream::without_vectors(endpoint, &text);
    // A request is parsed and copied, and a reply only parsed.
    memory.resize(body.len().max(parsed_bytes(outline.as_bytes()) / 2))?;
    let (reply, mut counter) = (client::whole(endpoint, outline.as_bytes())?, UsageCounter::default());
    counter.add(&reply);
    Ok((text, counter, upstream::is_cacheable(&reply)))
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

    async fn wait<T>(self, step: impl Future<Output = Result<T, ApiError>>) -> Result<T, Fault> {
        let outcome = timeout_at(self.at, step).await.map_err(|_| client::silent_for(self.limit));
        outcome.flatten().map_err(fault::of_server)
    }
}
