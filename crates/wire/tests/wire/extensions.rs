//! The fields that vLLM, SGLang, llama-server and LiteLLM add to OpenAI's.

use aloft_types::EngineKind::{self, LlamaServer, Sglang, Vllm};
use aloft_types::{Answer, ApiError, Choice, Delta, Format, Part, Pattern};
use aloft_wire::{Endpoint, Envelope};
use serde_json::{Value, json};

use crate::openai::{body, chat, parse};

fn prefilled(last: Value) -> Value {
    json!([{ "role": "user", "content": "hi" }, last])
}

/// What an engine that renders the request is sent.
fn job(engine: EngineKind, endpoint: Endpoint, changes: &Value) -> Result<Value, ApiError> {
    let (request, _) = Envelope::parse(endpoint, body(changes).to_string().as_bytes())?.for_engine(engine, "w")?;
    Ok(serde_json::from_str(&request.jobs[0].body).unwrap())
}

#[test]
fn every_spelling_of_a_constraint_means_the_same() {
    let schema = json!({ "type": "integer" });
    let standard = chat(json!({ "response_format": { "type": "json_schema", "json_schema": { "schema": schema } } }));
    for spelling in [
        json!({ "response_format": { "type": "json_object", "schema": schema } }),
        json!({ "json_schema": schema }),
        json!({ "json_schema": schema.to_string() }),
        json!({ "guided_json": schema, "response_format": { "type": "json_object" } }),
        json!({ "structured_outputs": { "json": schema, "regex": null } }),
    ] {
        assert_eq!(chat(spelling), standard);
    }
    assert_eq!(chat(json!({ "structured_outputs": { "json_object": true } })).format, Format::Object);
    for (keys, value, pattern) in [
        ("regex guided_regex", json!("a+"), Pattern::Regex("a+".into())),
        ("grammar guided_grammar ebnf", json!("g"), Pattern::Grammar("g".into())),
        ("guided_choice", json!(["a"]), Pattern::Choice(vec!["a".into()])),
    ] {
        let nested = keys.split(' ').next().unwrap().trim_start_matches("guided_");
        let spellings = keys.split(' ').map(|key| json!({ key: value }));
        for spelling in spellings.chain([json!({ "structured_outputs": { nested: value } })]) {
            assert_eq!(chat(spelling).format, Format::Pattern(pattern.clone()));
        }
    }
}

#[test]
fn synonyms_make_the_same_request() {
    let answer = json!({ "role": "assistant", "content": "A" });
    for (one, other) in [
        (json!({ "repeat_penalty": 1.5 }), json!({ "repetition_penalty": 1.5 })),
        (json!({ "n_predict": 5 }), json!({ "max_tokens": 5 })),
        (json!({ "no_stop_trim": true }), json!({ "include_stop_str_in_output": true })),
        (json!({ "reasoning": { "effort": "low" } }), json!({ "reasoning_effort": "low" })),
        (
            json!({ "thinking": { "type": "disabled" } }),
            json!({ "chat_template_kwargs": { "enable_thinking": false } }),
        ),
        (
            json!({ "messages": prefilled(json!({ "role": "assistant", "content": "A", "prefix": true })) }),
            json!({ "messages": prefilled(answer), "continue_final_message": true, "add_generation_prompt": false }),
        ),
    ] {
        assert_eq!(chat(one.clone()), chat(other));
        assert_ne!(chat(one), chat(json!({})));
    }
    assert_eq!(parse(Endpoint::Completions, &json!({ "n_predict": -1 })).unwrap().max_tokens, None);
}

#[test]
fn other_servers_defaults_change_nothing() {
    let defaults = json!({
        "min_tokens": 0, "stop_token_ids": [], "use_beam_search": false, "length_penalty": 1.0, "bad_words": [],
        "skip_special_tokens": true, "spaces_between_special_tokens": true, "add_generation_prompt": true,
        "add_special_tokens": false, "structured_outputs": {}, "chat_template_kwargs": {}, "vllm_xargs": {},
        "separate_reasoning": true, "no_stop_trim": false, "typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5.0,
        "dry_multiplier": 0.0, "xtc_probability": 0.0, "top_n_sigma": -1, "repeat_last_n": 64, "repeat_penalty": 1.0,
        "n_predict": -1, "n_cmpl": 1, "grammar": "", "lora": [], "reasoning_format": "auto", "cache_prompt": true,
        "thinking_budget_tokens": -1, "guardrails": [], "extra_body": {}, "drop_params": true, "num_retries": 2,
    });
    assert_eq!(chat(defaults.clone()), chat(json!({})));
    for engine in [Vllm, Sglang, LlamaServer] {
        job(engine, Endpoint::Chat, &defaults).unwrap();
    }
}

#[test]
fn what_aloft_cannot_do_is_refused_by_name_in_every_format() {
    for (changes, param) in [
        (json!({ "mirostat": 2 }), "mirostat"),
        (json!({ "typical_p": 0.9 }), "typical_p"),
        (json!({ "repeat_last_n": 64, "repeat_penalty": 1.1 }), "repeat_last_n"),
        (json!({ "prompt_logprobs": 0 }), "prompt_logprobs"),
        (json!({ "thinking_token_budget": 0 }), "thinking_token_budget"),
        (json!({ "stop_regex": "a" }), "stop_regex"),
        (json!({ "web_search_options": {} }), "web_search_options"),
        (json!({ "mock_response": "a" }), "mock_response"),
        (json!({ "structured_outputs": { "structural_tag": "{}" } }), "structured_outputs.structural_tag"),
        (json!({ "guided_choice": ["a"], "regex": "b" }), "regex"),
        (json!({ "stop_token_ids": vec![1; 257] }), "stop_token_ids"),
        (json!({ "continue_final_message": true }), "continue_final_message"),
    ] {
        for endpoint in [Endpoint::Chat, Endpoint::Completions, Endpoint::Responses, Endpoint::Messages] {
            let mut changes = changes.clone();
            changes["prompt"] = (endpoint != Endpoint::Responses).then_some("hi").into();
            (changes["input"], changes["max_tokens"]) = ("hi".into(), 1.into());
            let error = parse(endpoint, &changes).unwrap_err();
            assert_eq!((error.kind.status(), error.param.as_deref()), (400, Some(param)), "{endpoint:?}");
        }
    }
    let users = json!({ "messages": prefilled(json!({ "role": "user", "content": "A", "prefix": true })) });
    assert_eq!(parse(Endpoint::Chat, &users).unwrap_err().param.unwrap(), "messages[1].prefix");
}

#[test]
fn an_engine_gets_each_field_in_its_own_words() {
    let schema = json!({ "type": "integer" });
    let prefix = prefilled(json!({ "role": "assistant", "content": "A", "prefix": true }));
    let switch = json!({ "enable_thinking": true, "reasoning_effort": "low" });
    for (engine, changes, path, expected) in [
        (Vllm, json!({ "guided_regex": "a" }), "/structured_outputs/regex", json!("a")),
        (Vllm, json!({ "json_schema": schema }), "/response_format/json_schema/schema", schema.clone()),
        (
            Vllm,
            json!({ "structured_outputs": { "structural_tag": "t" } }),
            "/structured_outputs/structural_tag",
            json!("t"),
        ),
        (Vllm, json!({ "repeat_penalty": 2 }), "/repetition_penalty", json!(2)),
        (Vllm, json!({ "n_predict": 2 }), "/max_tokens", json!(2)),
        (Vllm, json!({ "messages": prefix }), "/continue_final_message", json!(true)),
        (Vllm, json!({ "bad_words": ["a"] }), "/bad_words", json!(["a"])),
        (Sglang, json!({ "structured_outputs": { "grammar": "g" } }), "/ebnf", json!("g")),
        (Sglang, json!({ "include_stop_str_in_output": true }), "/no_stop_trim", json!(true)),
        (Sglang, json!({ "thinking": { "type": "enabled" } }), "/chat_template_kwargs/enable_thinking", json!(true)),
        (LlamaServer, json!({ "guided_choice": ["a", "\""] }), "/grammar", json!(r#"root ::= "a" | "\"""#)),
        (LlamaServer, json!({ "repetition_penalty": 2 }), "/repeat_penalty", json!(2)),
        (LlamaServer, json!({ "reasoning_effort": "low" }), "/chat_template_kwargs", switch),
        (LlamaServer, json!({ "novel": 1 }), "/novel", json!(1)),
    ] {
        assert_eq!(job(engine, Endpoint::Chat, &changes).unwrap().pointer(path), Some(&expected), "{changes}");
    }
    assert_eq!(
        job(LlamaServer, Endpoint::Completions, &json!({ "guided_json": schema })).unwrap()["json_schema"],
        schema
    );
}

#[test]
fn what_an_engine_would_ignore_is_refused_by_name() {
    for (engine, key, value) in [
        (Vllm, "mirostat", json!(2)),
        (Vllm, "return_token_ids", json!(true)),
        (Vllm, "functions", json!([{ "name": "f" }])),
        (Sglang, "bad_words", json!(["a"])),
        (Sglang, "suffix", json!("a")),
        (LlamaServer, "min_tokens", json!(1)),
        (LlamaServer, "guided_regex", json!("a")),
    ] {
        let error = job(engine, Endpoint::Completions, &json!({ key: value })).unwrap_err();
        assert_eq!((error.kind.code(), error.param.as_deref()), ("unsupported_parameter", Some(key)));
    }
}

#[test]
fn a_constraint_that_is_empty_or_misspelt_is_refused() {
    for (changes, param) in [
        (json!({ "guided_choice": [] }), "guided_choice"),
        (json!({ "structured_outputs": { "choice": [] } }), "structured_outputs.choice"),
        (json!({ "structured_outputs": { "choices": ["a"] } }), "structured_outputs.choices"),
    ] {
        let envelope = Envelope::parse(Endpoint::Chat, body(&changes).to_string().as_bytes()).unwrap();
        assert_eq!(envelope.translate(0).err().unwrap().param.as_deref(), Some(param));
    }
}

/// The reply of aloft's own engine, or the field that is refused.
fn reply(endpoint: Endpoint, changes: Value, choice: Choice) -> Result<Value, String> {
    let mut request = body(&changes);
    (request["input"], request["query"]) = ("a".into(), "a".into());
    let envelope = Envelope::parse(endpoint, request.to_string().as_bytes()).unwrap();
    let (_, render) = envelope.translate(2).map_err(|error| error.param.unwrap())?;
    let answer = Answer { choices: vec![choice], ..Answer::default() };
    Ok(serde_json::from_str(&render.whole(&envelope.heading("1", 0, "m", None), &answer)).unwrap())
}

#[test]
fn vllms_fields_for_encoders_are_honoured_or_refused() {
    let vector = || Choice { vector: [3.0, 4.0].into(), ..Choice::default() };
    let embed =
        |changes| reply(Endpoint::Embeddings, changes, vector()).map(|reply| reply["data"][0]["embedding"].clone());
    assert_eq!(embed(json!({ "add_special_tokens": true, "truncation_side": "right" })), Ok(json!([3.0, 4.0])));
    assert_eq!(embed(json!({ "normalize": true })), Ok(json!([0.6, 0.8])));
    for (key, value) in
        [("normalize", json!(false)), ("add_special_tokens", json!(false)), ("truncation_side", json!("left"))]
    {
        assert_eq!(embed(json!({ key: value })), Err(key.into()));
    }
    let raw = reply(Endpoint::Rerank, json!({ "documents": ["b"], "use_activation": false }), vector()).unwrap();
    assert_eq!(raw["results"][0]["relevance_score"], 3.0);
    let left = json!({ "input": "a", "truncation_side": "left" });
    assert!(job(Vllm, Endpoint::Embeddings, &left).is_ok() && job(LlamaServer, Endpoint::Embeddings, &left).is_err());
}

#[test]
fn reasoning_is_left_out_of_a_reply_on_request() {
    let choice = || Choice {
        blocks: vec![Delta::new(Part::Reasoning, "Hm"), Delta::new(Part::Text, "Hi")],
        ..Choice::default()
    };
    for (shows, expected) in [(true, json!("Hm")), (false, Value::Null)] {
        let reply = reply(Endpoint::Chat, json!({ "include_reasoning": shows }), choice()).unwrap();
        assert_eq!(reply["choices"][0]["message"]["reasoning_content"], expected);
    }
}

#[test]
fn litellms_labels_and_cache_directives_are_read() {
    let read = |changes: Value| Envelope::parse(Endpoint::Chat, body(&changes).to_string().as_bytes()).unwrap();
    let own = read(json!({ "metadata": { "job": "7", "nightly": true } }));
    assert_eq!(read(json!({ "tags": ["job:7"], "litellm_metadata": { "tags": ["nightly"] } })).tags, own.tags);
    assert_eq!(read(json!({ "tags": [{ "of": "another program" }] })).tags, read(json!({})).tags);
    let fresh = read(json!({ "cache": { "no-cache": true, "no-store": false, "ttl": 60 } }));
    assert_eq!(fresh.cache_directives().collect::<Vec<_>>(), ["no-cache"]);
}

#[test]
fn an_image_in_a_chats_tool_result_becomes_a_note_for_an_upstream_that_cannot_see() {
    let image = json!([{ "type": "image_url", "image_url": { "url": "data:," } }]);
    let messages = prefilled(json!({ "role": "tool", "tool_call_id": "c", "content": image }));
    let envelope =
        Envelope::parse(Endpoint::Chat, body(&json!({ "messages": messages })).to_string().as_bytes()).unwrap();
    let (mut request, _) = envelope.forward("m").unwrap();
    while let Some(amendment) = request.amendment_for(&ApiError::invalid("messages", "m is not a multimodal model")) {
        request.amend(amendment);
    }
    assert!(request.body.contains("An image was left out") && !request.body.contains("image_url"), "{}", request.body);
}
