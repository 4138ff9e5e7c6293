use aloft_types::{Answer, ApiError, Delta, Event, FinishReason, Part, Usage};
use serde_json::{Value, json};

use crate::blocks::{self, Blocks, Step};
use crate::openai::{self, Logprobs};
use crate::{Frame, Heading, Render};

pub struct Reply {
    /// A response repeats its request's settings.
    settings: Value,
    streamed: Blocks,
    frames_sent: usize,
}

impl Reply {
    /// `body` has been validated.
    pub fn new(body: &Value) -> Self {
        let usual = json!({
            "instructions": null, "previous_response_id": null, "max_output_tokens": null, "max_tool_calls": null,
            "temperature": 1.0, "top_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0, "top_logprobs": 0,
            "tool_choice": "auto", "parallel_tool_calls": true, "truncation": "disabled", "store": true,
            "background": false, "metadata": {}, "safety_identifier": null, "prompt_cache_key": null,
        });
        let mut settings = over(usual, body);
        let tool =
            json!({ "type": "function", "name": null, "description": null, "parameters": null, "strict": false });
        settings["tools"] = body["tools"].as_array().into_iter().flatten().map(|own| over(tool.clone(), own)).collect();
        settings["text"] = over(json!({ "format": { "type": "text" } }), &body["text"]);
        settings["reasoning"] = over(json!({ "effort": null, "summary": null }), &body["reasoning"]);
        settings["service_tier"] = "default".into();
        Self { settings, streamed: Blocks::default(), frames_sent: 0 }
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
            item(heading, index, block, if index + 1 == blocks.len() { status } else { "completed" })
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

    fn events(&self, heading: &Heading, step: &Step<'_>) -> Vec<(&'static str, Value)> {
        let (Step::Open(index) | Step::Grow(index, _) | Step::Sign(index, _) | Step::Close(index)) = *step;
        let block = &self.streamed.0.blocks[index];
        let about_item = |item: Value| json!({ "output_index": index, "item": item });
        let within = |mut fields: Value| {
            fields["item_id"] = item_id(heading, index, &block.part).into();
            fields["output_index"] = index.into();
            if !matches!(block.part, Part::Arguments(_)) {
                fields["content_index"] = 0.into();
            }
            fields
        };
        let about_part = |name, block: &Delta| content(block).map(|part| (name, within(json!({ "part": part }))));
        match *step {
            Step::Open(_) => {
                let empty = Delta::new(block.part.clone(), "");
                let mut added = item(heading, index, &empty, "in_progress");
                if let Some(content) = added.get_mut("content") {
                    *content = json!([]);
                }
                let added = ("response.output_item.added", about_item(added));
                [added].into_iter().chain(about_part("response.content_part.added", &empty)).collect()
            }
            Step::Grow(_, Delta { part, text, logprobs, .. }) => vec![match part {
                Part::Text => {
                    let fields = json!({ "delta": text, "logprobs": Logprobs::entries(logprobs) });
                    ("response.output_text.delta", within(fields))
                }
                Part::Reasoning => ("response.reasoning_text.delta", within(json!({ "delta": text }))),
                Part::Arguments(_) => ("response.function_call_arguments.delta", within(json!({ "delta": text }))),
            }],
            // The finished item has it.
            Step::Sign(..) => Vec::new(),
            Step::Close(_) => {
                let Delta { part, text, logprobs, .. } = block;
                let (name, fields) = match part {
                    Part::Text => {
                        ("response.output_text.done", json!({ "text": text, "logprobs": Logprobs::entries(logprobs) }))
                    }
                    Part::Reasoning => ("response.reasoning_text.done", json!({ "text": text })),
                    Part::Arguments(call) => {
                        ("response.function_call_arguments.done", json!({ "name": call.name, "arguments": text }))
                    }
                };
                let done = about_item(item(heading, index, block, status_of(self.streamed.0.finish)));
                let part_done = about_part("response.content_part.done", block);
                [(name, within(fields))]
                    .into_iter()
                    .chain(part_done)
                    .chain([("response.output_item.done", done)])
                    .collect()
            }
        }
    }

    fn numbered(&mut self, events: impl IntoIterator<Item = (&'static str, Value)>) -> Vec<Frame> {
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
        let code = if error.kind.status() == 429 { "rate_limit_exceeded" } else { "server_error" };
        response["status"] = "failed".into();
        response["error"] = json!({ "code": code, "message": error.message });
        self.numbered([("error", fields), ("response.failed", json!({ "response": response }))])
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

/// It holds the response's own id, which is how a later request's reference to it is looked up.
fn item_id(heading: &Heading, index: usize, part: &Part) -> String {
    let prefix = match part {
        Part::Text => "msg",
        Part::Reasoning => "rs",
        Part::Arguments(_) => "fc",
    };
    format!("{prefix}_{}_{index}", heading.request_id())
}

fn item(heading: &Heading, index: usize, block: &Delta, status: &str) -> Value {
    let id = item_id(heading, index, &block.part);
    match &block.part {
        Part::Text => {
            json!({ "id": id, "type": "message", "status": status, "role": "assistant", "content": [content(block)] })
        }
        Part::Reasoning => {
            let mut item =
                json!({ "id": id, "type": "reasoning", "status": status, "summary": [], "content": [content(block)] });
            if let Some(signature) = block.signature.as_deref() {
                item["encrypted_content"] = signature.into();
            }
            item
        }
        Part::Arguments(call) => json!({
            "id": id, "type": "function_call", "status": status,
            "call_id": heading.call_id("call", 0, call), "name": call.name, "arguments": block.text,
        }),
    }
}

fn content(Delta { part, text, logprobs, .. }: &Delta) -> Option<Value> {
    match part {
        Part::Text => Some(
            json!({ "type": "output_text", "text": text, "annotations": [], "logprobs": Logprobs::entries(logprobs) }),
        ),
        Part::Reasoning => Some(json!({ "type": "reasoning_text", "text": text })),
        Part::Arguments(_) => None,
    }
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
