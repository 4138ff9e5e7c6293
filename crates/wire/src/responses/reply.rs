use aloft_types::{Answer, ApiError, Delta, ErrorKind, Event, FinishReason, Usage};
use serde_json::{Value, json};

use super::output::{Output, Place, StreamEvent};
use super::toolset::{self, Toolset};
use crate::blocks::{self, Blocks, Step};
use crate::{Frame, Heading, Render, openai};

pub struct Reply {
    /// A response repeats its request's settings.
    settings: Value,
    output: Output,
    streamed: Blocks,
    frames_sent: usize,
}

impl Reply {
    /// `body` has been validated.
    pub fn new(body: &Value, toolset: Toolset) -> Self {
        let usual = json!({
            "instructions": null, "previous_response_id": null, "max_output_tokens": null, "max_tool_calls": null,
            "temperature": 1.0, "top_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0, "top_logprobs": 0,
            "tool_choice": "auto", "parallel_tool_calls": true, "truncation": "disabled", "store": true,
            "background": false, "metadata": {}, "safety_identifier": null, "prompt_cache_key": null,
        });
        let mut settings = over(usual, body);
        let offered = body["tools"].as_array().into_iter().flatten().filter(|tool| !toolset::is_hosted(tool));
        settings["tools"] = offered.map(repeated_tool).collect();
        settings["text"] = over(json!({ "format": { "type": "text" } }), &body["text"]);
        settings["reasoning"] = over(json!({ "effort": null, "summary": null }), &body["reasoning"]);
        settings["service_tier"] = "default".into();
        Self { settings, output: Output::new(body, toolset), streamed: Blocks::default(), frames_sent: 0 }
    }

    /// With no `usage`, it is still in progress.
    fn response(
        &self,
        heading: &Heading,
        blocks: &[Delta],
        finish: Option<FinishReason>,
        usage: Option<&Usage>,
    ) -> Value {
        let shortfall = shortfall(finish);
        let status = if usage.is_none() { "in_progress" } else { status_of(finish) };
        let output = blocks.iter().enumerate().map(|(index, block)| {
            self.output.item(
                Place { heading, index },
                block,
                if index + 1 == blocks.len() { status } else { "completed" },
            )
        });
        let mut response = json!({
            "id": heading.id, "object": "response", "created_at": heading.created, "status": status,
            "completed_at": heading.completed.filter(|_| status == "completed"), "model": heading.model,
            "output": output.collect::<Value>(), "error": null,
            "incomplete_details": shortfall.map(|reason| json!({ "reason": reason })), "usage": usage.map(usage_fields),
        });
        for (key, value) in self.settings.as_object().into_iter().flatten() {
            response[key] = value.clone();
        }
        response
    }

    fn events(&mut self, heading: &Heading, step: &Step<'_>) -> Vec<StreamEvent> {
        let (Step::Open(index) | Step::Grow(index, _) | Step::Sign(index, _) | Step::Close(index)) = *step;
        let Blocks(choice) = &self.streamed;
        let (place, block) = (Place { heading, index }, &choice.blocks[index]);
        match *step {
            Step::Open(_) => self.output.opened(place, &block.part),
            Step::Grow(_, delta) => self.output.grown(place, block, delta),
            // The finished item has it.
            Step::Sign(..) => Vec::new(),
            Step::Close(_) => self.output.closed(place, block, status_of(choice.finish)),
        }
    }

    fn numbered(&mut self, events: impl IntoIterator<Item = StreamEvent>) -> Vec<Frame> {
        let frame = |(name, mut fields): (_, Value)| {
            fields["sequence_number"] = self.frames_sent.into();
            self.frames_sent += 1;
            Frame::typed(name, fields)
        };
        events.into_iter().map(frame).collect()
    }
}

impl Render for Reply {
    fn whole(&self, heading: &Heading, answer: &Answer) -> String {
        let (blocks, finish) = blocks::of(answer);
        self.response(heading, &blocks, finish, Some(&answer.usage)).to_string()
    }

    fn opening_frames(&mut self, heading: &Heading) -> Vec<Frame> {
        let fields = json!({ "response": self.response(heading, &[], None, None) });
        self.numbered([("response.created", fields.clone()), ("response.in_progress", fields)])
    }

    fn frames(&mut self, heading: &Heading, event: &Event) -> Vec<Frame> {
        let events: Vec<_> = if let Event::Done(usage) = event {
            let Blocks(choice) = &self.streamed;
            let name = if shortfall(choice.finish).is_some() { "response.incomplete" } else { "response.completed" };
            vec![(name, json!({ "response": self.response(heading, &choice.blocks, choice.finish, Some(usage)) }))]
        } else {
            self.streamed.follow(event).iter().flat_map(|step| self.events(heading, step)).collect()
        };
        self.numbered(events)
    }

    /// OpenAI's schema has the error's fields at the top of the event, and its SDKs raise on an `error` within.
    fn failure_frames(&mut self, heading: &Heading, error: &ApiError) -> Vec<Frame> {
        let mut fields = openai::error(error);
        for key in ["code", "message", "param"] {
            fields[key] = fields["error"][key].clone();
        }
        let mut response = self.response(heading, &self.streamed.0.blocks, None, None);
        let code = match error.kind {
            // OpenAI's schema does not list it, but OpenAI sends it, and Codex compacts on it.
            ErrorKind::ContextLengthExceeded => error.kind.code(),
            kind if kind.status() == 429 => "rate_limit_exceeded",
            _ => "server_error",
        };
        response["status"] = "failed".into();
        response["error"] = json!({ "code": code, "message": error.message });
        self.numbered([("error", fields), ("response.failed", json!({ "response": response }))])
    }
}

fn repeated_tool(own: &Value) -> Value {
    match own["type"].as_str() {
        Some("function") | None => over(
            json!({ "type": "function", "name": null, "description": null, "parameters": null, "strict": false }),
            own,
        ),
        Some(_) => own.clone(),
    }
}

/// `usual`, with each of its fields that `own` sets.
fn over(mut usual: Value, own: &Value) -> Value {
    let fields = usual.as_object_mut().into_iter().flatten();
    for (key, value) in fields.filter(|(key, _)| !own[key].is_null()) {
        *value = own[key].clone();
    }
    usual
}

fn shortfall(finish: Option<FinishReason>) -> Option<&'static str> {
    match finish? {
        FinishReason::Length => Some("max_output_tokens"),
        FinishReason::Filtered => Some("content_filter"),
        FinishReason::Stop | FinishReason::StopString(_) | FinishReason::ToolCalls => None,
    }
}

fn status_of(finish: Option<FinishReason>) -> &'static str {
    if shortfall(finish).is_some() { "incomplete" } else { "completed" }
}

/// A batch's usage has this shape too.
pub fn usage_fields(usage: &Usage) -> Value {
    let mut fields = json!({
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": { "cached_tokens": usage.cached_tokens, "cache_write_tokens": 0 },
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": { "reasoning_tokens": usage.reasoning_tokens },
        "total_tokens": usage.total_tokens(),
    });
    if let Some(cost) = usage.cost {
        fields["cost"] = cost.usd().into();
    }
    fields
}
