//! An answer on its way to one client, in that client's format.

use std::sync::Arc;

use aloft_ledger::StoredResponse;
use aloft_types::{Answer, ApiError, Event};
use aloft_wire::{Endpoint, Envelope, Frame, Heading, Render};
use jiff::Timestamp;

use crate::accounts::WorkloadState;
use crate::answer::Begun;
use crate::cache::{CacheControl, CacheState};
use crate::catalog::Target;
use crate::record::Record;
use crate::transcript::Reader;
use crate::{Gateway, prompt};

pub(crate) struct Reply {
    pub cache: CacheState,
    pub worker: Arc<str>,
    endpoint: Endpoint,
    reader: Reader,
    render: Box<dyn Render>,
    heading: Heading,
    record: Record,
    /// The items that are stored with it. `None` unless it is to be stored.
    input: Option<String>,
    /// A stream is folded only if it is to be stored.
    answer: Answer,
}

impl Gateway {
    pub(crate) async fn reply(
        &self,
        mut envelope: Envelope,
        control: CacheControl,
        record: &Record,
    ) -> Result<Reply, ApiError> {
        let (endpoint, id) = (envelope.endpoint, record.request_id());
        self.recall_responses(&mut envelope, &record.tenant().workload.name).await?;
        let begun = self.begin(&envelope, control, record).await;
        let Begun { model, reader, render, cache, origin } = begun.map_err(|error| endpoint.rename(error))?;
        Ok(Reply {
            heading: envelope.heading(id, Timestamp::now().as_second(), &model, origin.fingerprint),
            input: envelope.is_to_be_stored().then(|| envelope.items(id).to_string()),
            worker: origin.worker,
            record: record.clone(),
            answer: Answer::default(),
            cache,
            endpoint,
            reader,
            render,
        })
    }

    /// The tokens of a request's prompt. For an upstream it is an estimate.
    pub(crate) async fn count_tokens(&self, mut envelope: Envelope, tenant: &WorkloadState) -> Result<usize, ApiError> {
        self.recall_responses(&mut envelope, &tenant.workload.name).await?;
        match self.target(&envelope.model).await? {
            Target::Upstream(upstream) => Ok(envelope.forward(&upstream.settings.model)?.0.estimated_input_tokens),
            Target::Served(model) => {
                model.check_endpoint(envelope.endpoint)?;
                let request = Arc::new(envelope.translate(model.hidden)?.0);
                let _seats = model.seat(&tenant.workload, &request)?;
                prompt::count(&model, &request, &tenant.tokenizing_turn)
                    .await
                    .map_err(|error| envelope.endpoint.rename(error))
            }
        }
    }
}

impl Reply {
    /// The caller commits the record before it passes this on.
    pub async fn whole(mut self) -> Result<String, ApiError> {
        loop {
            let event = self.next().await?;
            let is_last = matches!(event, Event::Done(_));
            self.answer.absorb(event);
            if is_last {
                return Ok(self.conclude());
            }
        }
    }

    pub fn opening_frames(&mut self) -> Vec<Frame> {
        self.render.opening_frames(&self.heading)
    }

    /// The next frames, and whether they are the last.
    pub async fn frames(&mut self) -> (Vec<Frame>, bool) {
        match self.next_streamed().await {
            Ok(event) => (self.render.frames(&self.heading, &event), matches!(event, Event::Done(_))),
            Err(error) => (self.render.failure_frames(&self.heading, &error), true),
        }
    }

    async fn next_streamed(&mut self) -> Result<Event, ApiError> {
        let event = self.next().await?;
        if self.input.is_some() {
            self.answer.absorb(event.clone());
        }
        if matches!(event, Event::Done(_)) {
            self.input.is_some().then(|| self.conclude());
            self.record.commit().await?;
        }
        Ok(event)
    }

    async fn next(&mut self) -> Result<Event, ApiError> {
        self.reader.next().await.map_err(|error| self.endpoint.rename(error))
    }

    /// Renders it whole. If it is to be stored, that is done with its row.
    fn conclude(&mut self) -> String {
        self.heading.completed = Some(Timestamp::now().as_second());
        let json = self.render.whole(&self.heading, &self.answer);
        if let Some(input) = self.input.take() {
            let stored = StoredResponse { id: self.heading.id.clone(), input, response: json.clone() };
            self.record.note(|facts| facts.response = Some(stored));
        }
        json
    }
}
