use aloft_types::{Answer, Delta, Event, FinishReason, Request, Usage};
use serde::Serialize;
use serde_json::{Value, json};

use super::logprobs::Logprobs;
use crate::{Endpoint, Envelope, Heading, Render};

pub struct Reply {
    endpoint: Endpoint,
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
    system_fingerprint: Option<&'a str>,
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

impl Render for Reply {
    fn whole(&self, heading: &Heading, answer: &Answer) -> String {
        let choices = answer
            .choices
            .iter()
            .enumerate()
            .map(|(index, choice)| self.choice(index, Some(&choice.content), choice.finish));
        self.body(heading, choices.collect(), Some(&answer.usage))
    }

    fn opening_frames(&self, heading: &Heading) -> Vec<String> {
        let greeting = |index| Choice {
            content: Content::Delta { role: Some("assistant"), content: Some("") },
            ..self.choice(index, None, None)
        };
        (0..self.choices)
            .filter(|_| self.endpoint == Endpoint::Chat)
            .map(|index| self.body(heading, vec![greeting(index)], None))
            .collect()
    }

    fn frames(&mut self, heading: &Heading, event: &Event) -> Vec<String> {
        match event {
            Event::Delta { choice, delta } => {
                vec![self.body(heading, vec![self.choice(*choice, Some(delta), None)], None)]
            }
            Event::Finish { choice, reason } => {
                vec![self.body(heading, vec![self.choice(*choice, None, Some(*reason))], None)]
            }
            Event::Done(usage) => {
                let usage = self.stream_usage.then(|| self.body(heading, Vec::new(), Some(usage)));
                usage.into_iter().chain(["[DONE]".to_owned()]).collect()
            }
            Event::Vector { .. } | Event::Foreign(_) => Vec::new(),
        }
    }
}

impl Reply {
    pub fn new(envelope: &Envelope, request: &Request) -> Self {
        let Envelope { endpoint, stream, stream_usage, .. } = *envelope;
        Self { endpoint, choices: request.sequences(), logprobs: request.logprobs.is_some(), stream, stream_usage }
    }

    fn choice<'a>(&self, index: usize, delta: Option<&'a Delta>, finish: Option<FinishReason>) -> Choice<'a> {
        let text = delta.map(|delta| delta.text.as_str());
        let tokens = delta.filter(|_| self.logprobs).map(|delta| &delta.logprobs[..]);
        let (content, logprobs) = match self.endpoint {
            Endpoint::Chat if self.stream => (Content::Delta { role: None, content: text }, tokens.map(Logprobs::chat)),
            Endpoint::Chat => (
                Content::Message { role: "assistant", content: text.unwrap_or(""), refusal: () },
                tokens.map(Logprobs::chat),
            ),
            _ => (Content::Text(text.unwrap_or("")), tokens.map(Logprobs::completion)),
        };
        let finish_reason = finish.map(|reason| match reason {
            FinishReason::Stop => "stop",
            FinishReason::Length => "length",
        });
        Choice { index, content, logprobs, finish_reason }
    }

    fn body(&self, heading: &Heading, choices: Vec<Choice<'_>>, usage: Option<&Usage>) -> String {
        let (Heading { id, created, model, fingerprint }, object) = (heading, self.endpoint.object(self.stream));
        let (system_fingerprint, usage) = (fingerprint.as_deref(), usage.map(usage_fields));
        let body = Body { id, object, created: *created, model, system_fingerprint, choices, usage };
        serde_json::to_string(&body).expect("every map in a reply has string keys")
    }
}

pub fn usage_fields(usage: &Usage) -> Value {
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
