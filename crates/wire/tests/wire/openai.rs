use aloft_types::{ApiError, Input, Prompt, Request, Role};
use aloft_wire::{Endpoint, Envelope};
use serde_json::{Value, json};

pub fn body(changes: &Value) -> Value {
    let mut body = json!({ "model": "m", "messages": [{ "role": "user", "content": "hi" }], "prompt": "hi" });
    body.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    body
}

pub fn parse(endpoint: Endpoint, changes: &Value) -> Result<Request, ApiError> {
    Ok(Envelope::parse(endpoint, body(changes).to_string().as_bytes())?.translate(8)?.0)
}

pub fn chat(changes: Value) -> Request {
    parse(Endpoint::Chat, &changes).unwrap()
}

const OPTIONAL: &str = "n stop seed stream stream_options temperature top_p top_k min_p presence_penalty frequency_penalty \
    repetition_penalty logit_bias logprobs top_logprobs max_tokens max_completion_tokens echo ignore_eos tools \
    tool_choice response_format suffix best_of metadata structured_outputs guided_json guided_choice grammar min_tokens \
    stop_token_ids chat_template_kwargs continue_final_message documents n_predict";

#[test]
fn nulls_unknown_fields_and_requests_for_nothing_change_nothing() {
    let nulls: Value = OPTIONAL.split(' ').map(|key| (key, Value::Null)).collect();
    let idle = json!({
        "tools": [], "tool_choice": "auto", "response_format": { "type": "text" }, "modalities": ["text"], "suffix": "", "stop": "", "logprobs": false, "skip_special_tokens": true,
        "best_of": 1, "top_k": -1, "n": 1.0, "user": "u", "metadata": {}, "store": true, "novel": [1],
    });
    for endpoint in [Endpoint::Chat, Endpoint::Completions] {
        let plain = parse(endpoint, &json!({})).unwrap();
        assert_eq!(plain.max_tokens, (endpoint == Endpoint::Completions).then_some(16));
        assert_eq!([parse(endpoint, &nulls), parse(endpoint, &idle)], [Ok(plain.clone()), Ok(plain)]);
    }
}

#[test]
fn fields_are_honoured_in_each_of_their_forms() {
    assert_eq!(chat(json!({ "stop": "a" })).stop, ["a"]);
    assert_eq!(chat(json!({ "stop": ["a", "b"] })).stop, ["a", "b"]);
    assert_eq!(chat(json!({ "max_completion_tokens": 8 })).max_tokens, Some(8));
    assert_eq!(chat(json!({ "max_completion_tokens": 8, "max_tokens": 9 })).max_tokens, Some(8));
    assert_eq!(chat(json!({ "seed": -1 })).seed, Some(u64::MAX));

    let (text, tokens) = (|| Prompt::Text("a".into()), || Prompt::Tokens(vec![1, 2]));
    for (prompt, expected) in [
        (json!("a"), vec![text()]),
        (json!(["a", "a"]), vec![text(), text()]),
        (json!([1, 2]), vec![tokens()]),
        (json!([[1, 2], [1, 2]]), vec![tokens(), tokens()]),
    ] {
        assert_eq!(parse(Endpoint::Completions, &json!({ "prompt": prompt })).unwrap().input, Input::Prompts(expected));
    }
}

#[test]
fn every_text_part_is_kept_under_every_role() {
    let parts = json!([{ "type": "text", "text": "a" }, { "type": "text", "text": "b" }]);
    let mut messages: Vec<_> = ["developer", "system", "user", "assistant", "tool"]
        .map(|role| json!({ "role": role, "content": parts }))
        .into();
    let call = json!({ "id": "1", "type": "function", "function": { "name": "f", "arguments": "{}" } });
    messages.push(json!({ "role": "assistant", "content": null, "tool_calls": [call] }));
    let Input::Chat(conversation) = chat(json!({ "messages": messages })).input else { panic!() };
    assert!(conversation.messages[..5].iter().all(|message| message.content == "a\nb"));
    assert_eq!((conversation.messages[0].role, &*conversation.messages[5].tool_calls[0].name), (Role::System, "f"));
}

#[test]
fn a_bad_or_unsupported_field_is_named() {
    let image = json!([{ "role": "user", "content": [{ "type": "text", "text": "a" }, { "type": "image_url", "image_url": {} }] }]);
    let chat_fields = [
        ("model", json!(null), ""),
        ("messages", json!([]), ""),
        ("messages", json!("hi"), ""),
        ("messages", json!([{ "role": "robot", "content": "a" }]), "[0].role"),
        ("messages", json!([{ "role": "user" }]), "[0].content"),
        ("messages", image, "[0].content[1]"),
        ("n", json!(0), ""),
        ("n", json!(1.5), ""),
        ("max_tokens", json!(-1), ""),
        ("max_completion_tokens", json!(1e30), ""),
        ("temperature", json!("hot"), ""),
        ("top_p", json!(1.1), ""),
        ("repetition_penalty", json!(0), ""),
        ("stream", json!("yes"), ""),
        ("stream_options", json!({ "include_usage": 1 }), ".include_usage"),
        ("stop", json!(["a", ""]), "[1]"),
        ("stop", json!(vec!["a"; 17]), ""),
        ("logit_bias", json!({ "cat": 1 }), ""),
        ("logit_bias", json!({ "5": 101 }), ".5"),
        ("top_logprobs", json!(2), ""),
        ("tools", json!([{ "type": "function" }]), "[0].function"),
        ("tools", json!([{ "type": "custom" }]), "[0].type"),
        ("tools", json!([{ "function": { "name": "a b" } }]), "[0].function.name"),
        (
            "tools",
            json!([{ "function": { "name": "f", "parameters": { "type": "array" } } }]),
            "[0].function.parameters.type",
        ),
        ("tools", json!([{ "function": { "name": "f" } }, { "function": { "name": "f" } }]), ""),
        ("tool_choice", json!("required"), ""),
        ("tool_choice", json!({ "type": "function", "function": { "name": "f" } }), ""),
        ("functions", json!([{ "name": "f" }]), ""),
        ("response_format", json!({ "type": "json_schema", "json_schema": { "name": "a" } }), ".json_schema.schema"),
        ("response_format", json!({ "type": "regex" }), ".type"),
        ("reasoning_effort", json!("lots"), ""),
        ("chat_template_kwargs", json!({ "messages": [1] }), ".messages"),
        ("metadata", json!({ "tags": [1] }), ".tags[0]"),
        ("metadata", json!({ "a": "x".repeat(513) }), ""),
        ("bad_words", json!(["a"]), ""),
        ("add_generation_prompt", json!("no"), ""),
        ("echo", json!(true), ""),
        ("guided_json", json!("{"), ""),
    ];
    let completion_fields = [
        ("prompt", json!([]), ""),
        ("prompt", json!([1, -2]), "[1]"),
        ("logprobs", json!(21), ""),
        ("suffix", json!(1), ""),
        ("best_of", json!(3), ""),
    ];
    for (endpoint, fields) in [(Endpoint::Chat, &chat_fields[..]), (Endpoint::Completions, &completion_fields)] {
        for (key, value, rest) in fields {
            let (error, param) = (parse(endpoint, &json!({ *key: value })).unwrap_err(), format!("{key}{rest}"));
            assert!(error.kind.status() == 400 && error.message.contains(&param), "{error:?}");
            assert_eq!(error.param, Some(param));
        }
    }
}

#[test]
fn any_value_in_any_field_is_taken_or_refused_by_name() {
    fn any(random: &mut fastrand::Rng, depth: usize) -> Value {
        let words = [
            "role",
            "content",
            "type",
            "text",
            "user",
            "assistant",
            "tool_calls",
            "function",
            "7",
            "",
            "name",
            "id",
            "format",
            "json_schema",
            "schema",
            "tool_use",
            "tool_result",
            "function_call",
            "allowed_tools",
        ];
        match random.u8(..if depth == 0 { 4 } else { 6 }) {
            0 => random.choice([json!(null), json!(true), json!(false)]).unwrap(),
            1 => random.choice([json!(0), json!(1), json!(-1), json!(0.5), json!(1e300), json!(u64::MAX)]).unwrap(),
            2 | 3 => json!(random.choice(words)),
            4 => (0..random.usize(..3)).map(|_| any(random, depth - 1)).collect(),
            _ => (0..random.usize(..4)).map(|_| (random.choice(words).unwrap(), any(random, depth - 1))).collect(),
        }
    }
    let mut random = fastrand::Rng::with_seed(8);
    for key in OPTIONAL.split(' ').chain([
        "model",
        "messages",
        "prompt",
        "input",
        "text",
        "system",
        "thinking",
        "reasoning",
        "output_config",
    ]) {
        for endpoint in [Endpoint::Chat, Endpoint::Completions, Endpoint::Responses, Endpoint::Messages].repeat(300) {
            let prompt = (endpoint != Endpoint::Responses).then_some("hi");
            if let Err(error) =
                parse(endpoint, &json!({ "input": "hi", "prompt": prompt, "max_tokens": 1, key: any(&mut random, 4) }))
            {
                assert!(
                    error.kind.status() < 500 && error.param.as_ref().unwrap().starts_with(key),
                    "{key}: {error:?}"
                );
            }
        }
    }
}
