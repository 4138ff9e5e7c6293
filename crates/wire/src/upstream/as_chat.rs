//! A request that came in another format, written as a chat completion.

use aloft_types::{Conversation, Format, Message, Request, Role, Tool, ToolCall, ToolChoice, Tools};
use serde_json::{Value, json};

use crate::{Envelope, settings};

/// It holds only what the client asked for, since hosted APIs refuse fields that they do not know.
pub fn body(envelope: &Envelope, request: &Request) -> Value {
    let (own, empty) = (&envelope.body, Conversation::default());
    let Conversation { messages, tools, thinking, prefill } = request.conversation().unwrap_or(&empty);
    let prefill = (!prefill.is_empty()).then(|| Message::new(Role::Assistant, prefill));
    // Servers of models that never reason refuse the field, so Anthropic's default of no thinking is not spelt out.
    let switch = thinking.filter(|_| own["thinking"].is_object()).map(|is_on| if is_on { "medium" } else { "none" });
    let effort = own["reasoning"]["effort"].as_str().or(switch);
    let mut body = json!({
        "model": envelope.model,
        "messages": messages.iter().chain(&prefill).map(message).collect::<Value>(),
        "stream": envelope.stream,
        "max_completion_tokens": request.max_tokens,
        "stop": (!request.stop.is_empty()).then_some(&request.stop),
        "logprobs": request.logprobs.map(|_| true),
        "top_logprobs": request.logprobs.filter(|&alternatives| alternatives > 0),
        "response_format": format(&request.format, &own["text"]["format"]),
        "reasoning_effort": effort,
        // vLLM's words for a prefill. A server that refuses them would not have honoured it.
        "continue_final_message": prefill.as_ref().map(|_| true),
        "add_generation_prompt": prefill.as_ref().map(|_| false),
    });
    for key in settings::KEYS {
        body[key] = own[key].clone();
    }
    offer(tools, &mut body);
    if let Some(fields) = body.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    body
}

fn message(Message { role, content, tool_calls, tool_call_id, .. }: &Message) -> Value {
    let mut message = json!({ "role": role, "content": content });
    let call = |ToolCall { id, name, arguments }: &ToolCall| json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } });
    if !tool_calls.is_empty() {
        message["tool_calls"] = tool_calls.iter().map(call).collect();
    }
    if let Some(id) = tool_call_id {
        message["tool_call_id"] = id.as_str().into();
    }
    message
}

/// `own` is a response's `text.format`.
fn format(format: &Format, own: &Value) -> Value {
    match format {
        Format::Text => Value::Null,
        Format::Object => json!({ "type": "json_object" }),
        Format::Schema(schema) => {
            let (name, strict) = (own["name"].as_str().unwrap_or("answer"), own.is_null() || own["strict"] == true);
            json!({ "type": "json_schema", "json_schema": { "name": name, "strict": strict, "schema": schema } })
        }
    }
}

fn offer(Tools { offered, choice, single }: &Tools, body: &mut Value) {
    let definition = |tool: &Tool| {
        let mut definition = tool.definition();
        if tool.strict {
            definition["function"]["strict"] = true.into();
        }
        definition
    };
    body["tools"] = (!offered.is_empty()).then(|| offered.iter().map(definition).collect::<Value>()).into();
    body["parallel_tool_calls"] = single.then_some(false).into();
    body["tool_choice"] = match choice {
        ToolChoice::Auto => Value::Null,
        ToolChoice::Required => "required".into(),
        ToolChoice::Named(name) => json!({ "type": "function", "function": { "name": name } }),
    };
}
