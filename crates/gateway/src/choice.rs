//! One choice of an answer: a worker's updates in, events out.

use std::sync::Arc;

use aloft_text::Transcriber;
use aloft_types::protocol::{Ending, Score, Sequence, SequenceId, Update};
use aloft_types::{ApiError, Delta, DeviceTime, ErrorKind, Event, FinishReason, Input, Request, TokenId};

use crate::ServedModel;

pub struct Choice<'a> {
    model: &'a ServedModel,
    index: usize,
    id: SequenceId,
    end_tokens: Vec<TokenId>,
    is_chat: bool,
    transcriber: Transcriber<'a>,
    /// The prompt, until it has been written out.
    echo: Option<Echo<'a>>,
    /// The client has had this choice's last event. The worker may still be a step or two ahead.
    finished: bool,
    /// The worker has let go of it.
    pub ended: bool,
    pub used: DeviceTime,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
}

struct Echo<'a> {
    tokens: Arc<[TokenId]>,
    text: Option<&'a str>,
    scores: Option<Vec<Score>>,
}

impl<'a> Choice<'a> {
    pub fn new(model: &'a ServedModel, request: &'a Request, index: usize, sequence: &Sequence) -> Self {
        let (vocabulary, stops) = (model.loaded.text.vocabulary(), request.stop.clone());
        let (transcriber, text) = match &request.input {
            Input::Chat(_) => (Transcriber::fresh(vocabulary, stops), None),
            Input::Prompts(prompts) => {
                (Transcriber::continuing(vocabulary, stops), prompts[index / request.choices].text())
            }
        };
        Self {
            model,
            index,
            id: sequence.id,
            end_tokens: sequence.end_tokens.clone(),
            is_chat: matches!(request.input, Input::Chat(_)),
            transcriber,
            echo: request.echo.then(|| Echo {
                tokens: sequence.prompt.clone(),
                text,
                scores: sequence.score_prompt.then(Vec::new),
            }),
            finished: false,
            ended: false,
            used: DeviceTime::default(),
            cached_tokens: 0,
            completion_tokens: 0,
        }
    }

    pub fn cancel(&self) {
        if !self.ended {
            self.model.worker.cancel(self.id);
        }
    }

    pub fn apply(&mut self, update: Update, events: &mut Vec<Event>) -> Result<(), ApiError> {
        self.ended |= matches!(update, Update::Ended(_));
        match update {
            Update::Used(time) => self.used += time,
            _ if self.finished => {}
            Update::Started { cached_tokens } => self.cached_tokens = cached_tokens,
            Update::PromptScore(score) => {
                if let Some(Echo { scores: Some(scores), .. }) = &mut self.echo {
                    scores.push(score);
                }
            }
            Update::Token { id, score } => self.token(id, score, events),
            Update::Ended(Ending::Finished(reason)) => self.finish(reason, events),
            Update::Ended(Ending::Cancelled) => return Err(cancelled()),
            Update::Ended(Ending::Failed(reason)) => {
                return Err(ApiError::new(ErrorKind::Internal, format!("the model failed: {reason}")));
            }
        }
        Ok(())
    }

    /// The token that ends an answer is counted, but is no part of its text. It has a logprob in text
    /// completions, whose clients count on one for each token, and none in chat, as at OpenAI.
    fn token(&mut self, id: TokenId, score: Option<Score>, events: &mut Vec<Event>) {
        self.completion_tokens += 1;
        self.write_echo(events);
        if !self.end_tokens.contains(&id) {
            let delta = self.transcriber.push(id, score);
            self.write(delta, events);
        } else if !self.is_chat {
            self.write(self.transcriber.unwritten(id, score), events);
        }
        if self.transcriber.stopped() {
            self.finish(FinishReason::Stop, events);
            self.cancel();
        }
    }

    fn finish(&mut self, reason: FinishReason, events: &mut Vec<Event>) {
        self.write_echo(events);
        let held_back = self.transcriber.finish();
        self.write(held_back, events);
        events.push(Event::Finish { choice: self.index, reason });
        self.finished = true;
    }

    fn write_echo(&mut self, events: &mut Vec<Event>) {
        if let Some(Echo { tokens, text, scores }) = self.echo.take() {
            let delta = self.transcriber.echo(&tokens, text, scores);
            self.write(delta, events);
        }
    }

    fn write(&self, delta: Delta, events: &mut Vec<Event>) {
        if delta != Delta::default() {
            events.push(Event::Delta { choice: self.index, delta });
        }
    }
}

/// Ends an answer that nobody is reading.
pub fn cancelled() -> ApiError {
    ApiError::new(ErrorKind::Unavailable, "the request was cancelled")
}
