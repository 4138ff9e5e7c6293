use aloft_types::{Answer, ApiError, Delta, Event, FinishReason, Part, Usage};
use serde_json::{Value, json};

use crate::blocks::{self, Blocks, PLACEHOLDER_SIGNATURE, Step};
use crate::{Frame, Heading, Render};

pub struct Reply {
    max_tokens: usize,
    stops: Vec<String>,
    streamed: Blocks,
}

impl Reply {
    pub fn new(max_tokens: usize, stops: Vec<String>) -> Self {
        Self { max_tokens, stops, streamed: Blocks::default() }
    }

    fn ending(&self, finish: Option<FinishReason>, usage: &Usage) -> Value {
        let reason = finish.map(|finish| match finish {
            FinishReason::Stop => "end_turn",
            FinishReason::StopString(_) => "stop_sequence",
            FinishReason::Length if usage.completion_tokens < self.max_tokens => "model_context_window_exceeded",
            FinishReason::Length => "max_tokens",
            FinishReason::ToolCalls => "tool_use",
            FinishReason::Filtered => "refusal",
        });
        let sequence = if let Some(FinishReason::StopString(which)) = finish { self.stops.get(which) } else { None };
        json!({ "stop_reason": reason, "stop_sequence": sequence, "stop_details": null, "container": null })
    }

    fn message(&self, heading: &Heading, blocks: &[Delta], finish: Option<FinishReason>, usage: &Usage) -> Value {
        let content: Value = blocks.iter().map(|delta| block(heading, delta)).collect();
        let mut message = json!({ "id": heading.id, "type": "message", "role": "assistant", "model": heading.model, "content": content });
        for (key, value) in self.ending(finish, usage).as_object().into_iter().flatten() {
            message[key] = value.clone();
        }
        message["usage"] = usage_fields(usage);
        message
    }

    fn step_frames(&self, heading: &Heading, step: &Step<'_>) -> Vec<Frame> {
        let grow = |index, delta| Frame::typed("content_block_delta", json!({ "index": index, "delta": delta }));
        let sign = |index, signature| grow(index, json!({ "type": "signature_delta", "signature": signature }));
        match *step {
            Step::Open(index) => {
                let part = self.streamed.0.blocks[index].part.clone();
                let empty = block(heading, &Delta { signature: Some("".into()), ..Delta::new(part, "") });
                vec![Frame::typed("content_block_start", json!({ "index": index, "content_block": empty }))]
            }
            Step::Grow(index, Delta { part, text, .. }) => {
                let delta = match part {
                    Part::Text => json!({ "type": "text_delta", "text": text }),
                    Part::Reasoning => json!({ "type": "thinking_delta", "thinking": text }),
                    Part::Arguments(_) => json!({ "type": "input_json_delta", "partial_json": text }),
                };
                vec![grow(index, delta)]
            }
            Step::Sign(index, signature) => vec![sign(index, signature)],
            Step::Close(index) => {
                let Delta { part, signature, .. } = &self.streamed.0.blocks[index];
                let is_unsigned = *part == Part::Reasoning && signature.is_none();
                let stop = Frame::typed("content_block_stop", json!({ "index": index }));
                is_unsigned.then(|| sign(index, PLACEHOLDER_SIGNATURE)).into_iter().chain([stop]).collect()
            }
        }
    }
}

impl Render for Reply {
    fn whole(&self, heading: &Heading, answer: &Answer) -> String {
        let (blocks, finish) = blocks::of(answer);
        self.message(heading, &blocks, finish, &answer.usage).to_string()
    }

    /// How much of the prompt is cached is not known yet, so every count comes at the end.
    fn opening_frames(&mut self, heading: &Heading) -> Vec<Frame> {
        vec![Frame::typed("message_start", json!({ "message": self.message(heading, &[], None, &Usage::default()) }))]
    }

    fn frames(&mut self, heading: &Heading, event: &Event) -> Vec<Frame> {
        let Event::Done(usage) = event else {
            return self.streamed.follow(event).iter().flat_map(|step| self.step_frames(heading, step)).collect();
        };
        let ending = json!({ "delta": self.ending(self.streamed.0.finish, usage), "usage": usage_fields(usage) });
        vec![Frame::typed("message_delta", ending), Frame::typed("message_stop", json!({}))]
    }

    fn failure_frames(&mut self, heading: &Heading, error: &ApiError) -> Vec<Frame> {
        vec![Frame { name: Some("error"), data: super::error(error, heading.request_id()).to_string() }]
    }
}

fn block(heading: &Heading, Delta { part, text, signature, .. }: &Delta) -> Value {
    match part {
        // Anthropic's schema requires `citations`, and the AI SDK refuses a null there.
        Part::Text => json!({ "type": "text", "text": text, "citations": [] }),
        Part::Reasoning => {
            json!({ "type": "thinking", "thinking": text, "signature": signature.as_deref().unwrap_or(PLACEHOLDER_SIGNATURE) })
        }
        Part::Arguments(call) => {
            // `input` must be an object, even where the model's arguments were cut short or ill-formed.
            let unreadable = || if text.is_empty() { json!({}) } else { json!({ "invalid_json": text }) };
            let input = serde_json::from_str(text).ok().filter(Value::is_object).unwrap_or_else(unreadable);
            let id = heading.call_id("toolu", 0, call);
            json!({ "type": "tool_use", "id": id, "name": call.name, "input": input, "caller": { "type": "direct" } })
        }
    }
}

/// Here `input_tokens` leaves out those that were cached.
fn usage_fields(usage: &Usage) -> Value {
    let mut fields = json!({
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens_details": { "thinking_tokens": usage.reasoning_tokens },
        "cache_creation": null,
        "inference_geo": null,
        "server_tool_use": null,
        "service_tier": "standard",
    });
    if let Some(cost) = usage.cost {
        fields["cost"] = cost.usd().into();
    }
    fields
}
