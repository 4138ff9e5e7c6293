//! A request that came in another format, written as a chat completion.

use aloft_types::{ContentPart, Conversation, Format, Message, Request, Role, Tool, ToolCall, ToolChoice, Tools};
use serde_json::{Map, Value, json};

use super::echo::{Echo, ReasoningField};
use crate::{Envelope, extensions, settings};

/// It holds only what the client asked for, since hosted APIs refuse fields that they do not know.
pub fn body(envelope: &Envelope, request: &Request) -> Value {
    let (own, empty) = (&envelope.body, Conversation::default());
    let Conversation { messages, tools, thinking, reasoning_effort, prefill, .. } =
        request.conversation().unwrap_or(&empty);
    let prefill = (!prefill.is_empty()).then(|| Message::new(Role::Assistant, prefill));
    // Servers of models that never reason refuse the field, so Anthropic's default of no thinking is not spelt out.
    let effort = match thinking.filter(|_| own["thinking"].is_object()) {
        Some(false) => Some("none"),
        Some(true) => reasoning_effort.as_deref().or(Some("medium")),
        None => reasoning_effort.as_deref(),
    };
    let mut body = json!({
        "messages": messages.iter().chain(&prefill).map(message).collect::<Value>(),
        "stream": envelope.stream,
        // More servers read this name than `max_completion_tokens`, and those that do not say so.
        "max_tokens": request.max_tokens,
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
    extensions::copy(envelope, &mut body);
    offer(tools, &mut body);
    if let Some(fields) = body.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    body
}

fn message(own: &Message) -> Value {
    let mut message = json!({ "role": own.role, "content": own.content });
    if !own.parts.is_empty() {
        message["content"] = own.parts.iter().map(part).collect();
    }
    if let Some(id) = &own.tool_call_id {
        message["tool_call_id"] = Echo::split(id).0.into();
    }

    let mut echoes: Vec<Echo> = own.signatures.iter().map(|signature| Echo::split(signature).1).collect();
    let mut calls = Vec::new();
    for ToolCall { id, name, arguments } in &own.tool_calls {
        let (id, mut echo) = Echo::split(id);
        let mut call = json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } });
        if calls.is_empty() {
            for late in &mut echoes {
                echo.call.append(&mut late.call);
            }
        }
        add_absent(&mut call, std::mem::take(&mut echo.call));
        calls.push(call);
        echoes.push(echo);
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    if let Some(reasoning) = own.reasoning.as_deref().filter(|reasoning| !reasoning.is_empty()) {
        add_reasoning(&mut message, reasoning, echoes.iter().find_map(|echo| echo.reasoning));
    }
    // Each echo has all the fields that had come by its time, so the longest is the latest.
    let fields = echoes.into_iter().map(|echo| echo.message);
    add_absent(&mut message, fields.max_by_key(|fields| json!(fields).to_string().len()).unwrap_or_default());
    message
}

fn part(part: &ContentPart) -> Value {
    match part {
        ContentPart::Text(text) => json!({ "type": "text", "text": text }),
        ContentPart::Image { url, detail: None } => json!({ "type": "image_url", "image_url": { "url": url } }),
        ContentPart::Image { url, detail } => {
            json!({ "type": "image_url", "image_url": { "url": url, "detail": detail } })
        }
    }
}

/// It goes where the upstream had it.
fn add_reasoning(message: &mut Value, reasoning: &str, field: Option<ReasoningField>) {
    match field {
        None => message["reasoning_content"] = reasoning.into(),
        Some(ReasoningField::Reasoning) => message["reasoning"] = reasoning.into(),
        Some(ReasoningField::Part) => add_thinking_part(message, json!(reasoning)),
        Some(ReasoningField::NestedPart) => add_thinking_part(message, json!([{ "type": "text", "text": reasoning }])),
    }
}

fn add_thinking_part(message: &mut Value, thinking: Value) {
    let mut parts = vec![json!({ "type": "thinking", "thinking": thinking })];
    match message["content"].take() {
        Value::Array(others) => parts.extend(others),
        text if text == "" => {}
        text => parts.push(json!({ "type": "text", "text": text })),
    }
    message["content"] = parts.into();
}

/// An echo has been through a client's hands, so it replaces nothing that aloft has checked.
fn add_absent(object: &mut Value, fields: Map<String, Value>) {
    for (key, value) in fields {
        if object[&key].is_null() {
            object[key] = value;
        }
    }
}

/// `own` is a response's `text.format`.
fn format(format: &Format, own: &Value) -> Value {
    match format {
        // A pattern comes from an extension, which is passed on as it is.
        Format::Text | Format::Pattern(_) => Value::Null,
        Format::Object => json!({ "type": "json_object" }),
        Format::Schema { schema, .. } => {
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
