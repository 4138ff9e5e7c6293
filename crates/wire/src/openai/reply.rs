use aloft_types::{Answer, Delta, Event, FinishReason, Usage};
use serde::Serialize;
use serde_json::{Value, json};

use super::logprobs::Logprobs;
use super::{Call, Endpoint};

/// Writes one call's answer as JSON text: whole, or as the frames of a stream.
pub struct Reply {
    endpoint: Endpoint,
    id: String,
    created: i64,
    model: String,
    fingerprint: String,
    choices: usize,
    logprobs: bool,
    stream: bool,
    stream_usage: bool,
}

#[derive(Serialize)]
struct Body<'a> {
    id: &'a str,
    object: &'static str,
    created: i64,
    model: &'a str,
    system_fingerprint: &'a str,
    choices: Vec<Choice<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
}

#[derive(Serialize)]
struct Choice<'a> {
    index: usize,
    #[serde(flatten)]
    content: Content<'a>,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Content<'a> {
    Text(&'a str),
    Message {
        role: &'static str,
        content: &'a str,
        refusal: (),
    },
    Delta {
        #[serde(skip_serializing_if = "Option::is_none")]
        role: Option<&'static str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        content: Option<&'a str>,
    },
}

impl Reply {
    /// `created` is in Unix seconds, and `model` is the one that answers.
    pub fn new(call: &Call, request_id: &str, created: i64, model: &str) -> Self {
        let prefix = if call.endpoint == Endpoint::Chat { "chatcmpl" } else { "cmpl" };
        Self {
            endpoint: call.endpoint,
            id: format!("{prefix}-{request_id}"),
            created,
            model: model.to_owned(),
            fingerprint: String::new(),
            choices: call.request.sequences(),
            logprobs: call.request.logprobs.is_some(),
            stream: call.stream,
            stream_usage: call.stream_usage,
        }
    }

    /// It is known only once a worker has the request.
    #[must_use]
    pub fn with_fingerprint(self, fingerprint: String) -> Self {
        Self { fingerprint, ..self }
    }

    pub fn whole(&self, answer: &Answer) -> String {
        let choices = answer
            .choices
            .iter()
            .enumerate()
            .map(|(index, choice)| self.choice(index, Some(&choice.content), choice.finish));
        self.body(choices.collect(), Some(&answer.usage))
    }

    /// The frames that come before any event.
    pub fn opening_frames(&self) -> Vec<String> {
        let greeting = |index| Choice {
            content: Content::Delta { role: Some("assistant"), content: Some("") },
            ..self.choice(index, None, None)
        };
        (0..self.choices)
            .filter(|_| self.endpoint == Endpoint::Chat)
            .map(|index| self.body(vec![greeting(index)], None))
            .collect()
    }

    pub fn frames(&self, event: &Event) -> Vec<String> {
        match event {
            Event::Delta { choice, delta } => vec![self.body(vec![self.choice(*choice, Some(delta), None)], None)],
            Event::Finish { choice, reason } => vec![self.body(vec![self.choice(*choice, None, Some(*reason))], None)],
            Event::Done(usage) => {
                let usage = self.stream_usage.then(|| self.body(Vec::new(), Some(usage)));
                usage.into_iter().chain(["[DONE]".to_owned()]).collect()
            }
        }
    }

    fn choice<'a>(&self, index: usize, delta: Option<&'a Delta>, finish: Option<FinishReason>) -> Choice<'a> {
        let text = delta.map(|delta| delta.text.as_str());
        let tokens = delta.filter(|_| self.logprobs).map(|delta| &delta.logprobs[..]);
        let (content, logprobs) = match self.endpoint {
            Endpoint::Completions => (Content::Text(text.unwrap_or("")), tokens.map(Logprobs::completion)),
            Endpoint::Chat if self.stream => (Content::Delta { role: None, content: text }, tokens.map(Logprobs::chat)),
            Endpoint::Chat => (
                Content::Message { role: "assistant", content: text.unwrap_or(""), refusal: () },
                tokens.map(Logprobs::chat),
            ),
        };
        let finish_reason = finish.map(|reason| match reason {
            FinishReason::Stop => "stop",
            FinishReason::Length => "length",
        });
        Choice { index, content, logprobs, finish_reason }
    }

    fn body(&self, choices: Vec<Choice<'_>>, usage: Option<&Usage>) -> String {
        let object = match self.endpoint {
            Endpoint::Completions => "text_completion",
            Endpoint::Chat if self.stream => "chat.completion.chunk",
            Endpoint::Chat => "chat.completion",
        };
        let Self { id, model, fingerprint, .. } = self;
        let usage = usage.map(usage_fields);
        let body = Body { id, object, created: self.created, model, system_fingerprint: fingerprint, choices, usage };
        serde_json::to_string(&body).expect("every map in a reply has string keys")
    }
}

fn usage_fields(usage: &Usage) -> Value {
    let mut fields = json!({
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens(),
        "prompt_tokens_details": { "cached_tokens": usage.cached_tokens },
    });
    if let Some(cost) = usage.cost {
        fields["cost"] = cost.usd().into();
    }
    fields
}
