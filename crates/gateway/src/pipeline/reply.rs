//! An answer on its way to one client, in that client's format.

use std::sync::Arc;

use aloft_ledger::{StoredKind, StoredResponse};
use aloft_types::{Answer, ApiError, Event};
use aloft_wire::{Endpoint, Envelope, Frame, Heading, Render, least_parsed_bytes};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::metering::RequestMeter;
use crate::resources::{Held, Hold};
use crate::storage::{Claim, Room};
use crate::stream::{CacheState, EventLog, EventReader, event_bytes};

/// Dropping an answer's last reply cancels the answer.
pub struct Reply {
    pub cache: CacheState,
    pub worker: Arc<str>,
    endpoint: Endpoint,
    reader: EventReader,
    /// The answer was generated for another request, which paid for it.
    is_reused: bool,
    render: Arc<Mutex<Box<dyn Render>>>,
    heading: Heading,
    meter: RequestMeter,
    /// The items that are stored with it, and where. `None` unless it is to be stored.
    input: Option<(String, Arc<Room>)>,
    /// A stream is folded only if it is to be stored.
    answer: Answer,
    /// Counts `answer`.
    memory: Hold,
    /// The memory of the request, parts of which a reply may repeat.
    request_bytes: usize,
}

impl Reply {
    /// Waits until the answer in `log` has passed every check.
    pub(super) async fn begin(
        envelope: &Arc<Held<Envelope>>,
        model: &str,
        log: watch::Receiver<EventLog>,
        cache: CacheState,
        render: Box<dyn Render>,
        meter: &RequestMeter,
        room: &Arc<Room>,
    ) -> Result<Self, ApiError> {
        meter.update(|stats| stats.cache = Some(cache));
        let mut reader = EventReader::new(log);
        let origin = reader.accepted().await?;
        let is_reused = cache == CacheState::Hit;
        let cache = if origin.is_cached { CacheState::Hit } else { cache };
        meter.update(|stats| (stats.cache, stats.worker) = (Some(cache), Some(Arc::clone(&origin.worker))));
        let (id, resources, request_bytes) = (meter.request_id(), meter.resources(), envelope.memory.bytes());
        let mut input = None;
        if envelope.is_to_be_stored() {
            let (envelope, id) = (Arc::clone(envelope), id.to_owned());
            input = Some(resources.cpu.run_on_json(request_bytes, move || Ok(envelope.items(&id).to_string())).await?);
        }
        Ok(Self {
            cache,
            worker: origin.worker,
            endpoint: envelope.endpoint,
            reader,
            is_reused,
            render: Arc::new(Mutex::new(render)),
            heading: envelope.heading(id, Timestamp::now().as_second(), model, origin.fingerprint),
            meter: meter.clone(),
            input: input.map(|items| (items, Arc::clone(room))),
            answer: Answer::default(),
            memory: resources.hold_answer(0),
            request_bytes,
        })
    }

    /// The caller commits the meter before it passes this on.
    pub async fn whole(mut self) -> Result<Held<String>, ApiError> {
        loop {
            let event = self.next().await?;
            let is_last = matches!(event, Event::Done(_));
            self.absorb(event)?;
            if is_last {
                let json = self.conclude().await?;
                self.memory.force(json.len());
                return Ok(Held { value: json, memory: self.memory });
            }
        }
    }

    /// The parts of the request's schemas that the answer is not held to.
    pub fn unenforced(&self) -> Option<Arc<str>> {
        self.reader.unenforced()
    }

    pub fn opening_frames(&mut self) -> Vec<Frame> {
        self.render.lock().opening_frames(&self.heading)
    }

    /// The next frames, and whether they are the last.
    pub async fn frames(&mut self) -> (Vec<Frame>, bool) {
        match self.next_streamed().await {
            Ok(event) => (self.render.lock().frames(&self.heading, &event), matches!(event, Event::Done(_))),
            Err(error) => (self.render.lock().failure_frames(&self.heading, &error), true),
        }
    }

    async fn next_streamed(&mut self) -> Result<Event, ApiError> {
        let event = self.next().await?;
        if self.input.is_some() {
            self.absorb(event.clone())?;
        } else if self.endpoint == Endpoint::Responses {
            // Its renderer keeps the text, which its last frames repeat.
            self.count(&event)?;
        }
        if matches!(event, Event::Done(_)) {
            if self.input.is_some() {
                self.conclude().await?;
            }
            self.meter.commit().await?;
        }
        Ok(event)
    }

    async fn next(&mut self) -> Result<Event, ApiError> {
        let event = self.reader.next().await.inspect_err(|error| self.meter.note_failure(error));
        let mut event = event.map_err(|error| self.endpoint.rename(error))?;
        if self.is_reused {
            self.meter.note_first_token();
        }
        if let Event::Done(usage) = &mut event {
            if self.is_reused {
                self.meter.update(|stats| stats.saved = usage.cost.unwrap_or_default());
                *usage = usage.reused();
            }
            self.meter.update(|stats| (stats.usage, stats.outcome) = (Some(*usage), Some(Ok(()))));
        }
        Ok(event)
    }

    fn absorb(&mut self, event: Event) -> Result<(), ApiError> {
        self.count(&event).map(|()| self.answer.absorb(event))
    }

    /// An answer that has been billed as whole is never refused.
    fn count(&mut self, event: &Event) -> Result<(), ApiError> {
        if matches!(event, Event::Done(_)) {
            return Ok(());
        }
        self.memory.grow(event_bytes(event)).inspect_err(|error| self.meter.note_failure(error))
    }

    /// Renders it whole. If it is to be stored, that is done with its row.
    async fn conclude(&mut self) -> Result<String, ApiError> {
        self.heading.completed = Some(Timestamp::now().as_second());
        let (render, heading) = (Arc::clone(&self.render), self.heading.clone());
        let (answer, size) = (std::mem::take(&mut self.answer), least_parsed_bytes(self.memory.bytes()));
        let job = move || Ok(render.lock().whole(&heading, &answer));
        let json = self.meter.resources().cpu.run_on_json(size + self.request_bytes, job).await?;
        if let Some((input, room)) = self.input.take() {
            let stored = StoredResponse { id: self.heading.id.clone(), input, response: json.clone() };
            let workload = &self.meter.workload().settings.name;
            let taken = room.take(workload, StoredKind::Responses, stored.bytes() as u64, Claim::Begun);
            taken.inspect_err(|error| self.meter.note_failure(error))?;
            self.meter.workload().share.ledger.add(stored.bytes());
            self.meter.update(|stats| stats.response = Some(stored));
        }
        Ok(json)
    }
}
