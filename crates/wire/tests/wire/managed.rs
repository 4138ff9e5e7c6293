//! Requests that a managed engine renders, and answers that it gives again after a failover.

use aloft_types::EngineKind;
use aloft_wire::managed::{Diverged, Rendered, Transcript};
use aloft_wire::{Endpoint, Envelope};
use serde_json::{Value, json};

fn rendered(endpoint: Endpoint, mut body: Value) -> Result<Rendered, String> {
    body["model"] = "m".into();
    let envelope = Envelope::parse(endpoint, body.to_string().as_bytes()).unwrap();
    envelope.for_engine(EngineKind::Vllm, "w").map(|(request, _)| request).map_err(|error| error.message)
}

fn with_part(part: Value) -> Result<Rendered, String> {
    rendered(Endpoint::Chat, json!({ "messages": [{ "role": "user", "content": [part] }] }))
}

#[test]
fn each_choice_of_each_prompt_is_a_streamed_job_without_the_fields_that_reach_outside_it() {
    let body =
        json!({ "prompt": ["a", "b"], "n": 2, "seed": 7, "cache_salt": "theirs", "priority": -9, "min_tokens": 1 });
    let request = rendered(Endpoint::Completions, body).unwrap();
    let bodies: Vec<Value> = request.jobs.iter().map(|job| serde_json::from_str(&job.body).unwrap()).collect();
    let job = |prompt| json!({ "prompt": prompt, "min_tokens": 1, "stream": true, "stream_options": { "include_usage": true } });
    assert_eq!((bodies, request.seed), (["a", "a", "b", "b"].map(job).into(), Some(7)));
    assert_eq!(rendered(Endpoint::Completions, json!({ "prompt": [1, 2] })).unwrap().jobs.len(), 1);
    let refused = rendered(Endpoint::Chat, json!({ "chat_template_kwargs": { "chat_template": "{{ 1 }}" } }));
    assert!(refused.is_err_and(|message| message.contains("chat_template_kwargs.chat_template")));
}

#[test]
fn nothing_that_an_engine_would_fetch_gets_through() {
    let url = "http://127.0.0.1:1/a";
    for part in [
        json!({ "type": "image_url", "image_url": { "url": url } }),
        json!({ "type": "text", "text": "", "uuid": "1", "image_url": url }),
        json!({ "image_url": { "url": "file:///etc/passwd" } }),
        json!({ "type": "video_url", "video_url": { "url": url } }),
        json!({ "type": "image_embeds", "image_embeds": "AAAA" }),
    ] {
        assert!(with_part(part.clone()).is_err(), "{part}");
    }
    assert!(rendered(Endpoint::Embeddings, json!({ "input": [{ "image": url }] })).is_err());

    let inline = json!({ "type": "image_url", "uuid": "theirs", "image_url": { "url": "data:image/png;base64,AA" } });
    let request = with_part(inline).unwrap();
    assert!(request.estimated_input_tokens > 1_000 && !request.jobs[0].body.contains("theirs"));
}

/// An answer of reasoning, text and two calls, cut into chunks at random. Each time its calls have new ids.
fn answer(random: &mut fastrand::Rng) -> Vec<Value> {
    let mut pieces = |text: &str| {
        let letters: Vec<char> = text.chars().collect();
        letters.chunks(random.usize(1..=letters.len())).map(String::from_iter).collect::<Vec<_>>()
    };
    let mut deltas = vec![json!({ "role": "assistant", "content": "" })];
    deltas.extend(pieces("Hmm, é…").into_iter().map(|text| json!({ "reasoning": text })));
    deltas.extend(pieces("日本語 text").into_iter().map(|text| json!({ "content": text })));
    for (index, name) in ["first", "second"].into_iter().enumerate() {
        let id = format!("call-{}", fastrand::u64(..));
        deltas.push(
            json!({ "tool_calls": [{ "index": index, "id": id, "type": "function", "function": { "name": name } }] }),
        );
        let arguments = pieces(r#"{"a": "ü"}"#).into_iter();
        deltas.extend(
            arguments.map(|text| json!({ "tool_calls": [{ "index": index, "function": { "arguments": text } }] })),
        );
    }
    let last = json!({ "delta": {}, "finish_reason": "tool_calls" });
    deltas.into_iter().map(|delta| json!({ "delta": delta })).chain([last]).collect()
}

#[test]
fn wherever_an_answer_is_cut_off_the_client_gets_each_part_once() {
    let mut random = fastrand::Rng::with_seed(18);
    for _ in 0..500 {
        let (mut transcript, mut sent) = (Transcript::default(), Vec::new());
        for attempts_left in (0..random.usize(1..5)).rev() {
            let mut choices = answer(&mut random);
            choices.truncate(if attempts_left > 0 { random.usize(..choices.len()) } else { usize::MAX });
            transcript.start_again();
            sent.extend(
                choices
                    .into_iter()
                    .filter_map(|mut choice| transcript.keep_new(&mut choice).unwrap().then_some(choice)),
            );
        }
        let all = |path: &str| sent.iter().filter_map(|choice| choice.pointer(path)?.as_str()).collect::<Vec<_>>();
        let paths = ["role", "reasoning", "content", "tool_calls/0/function/name", "tool_calls/0/function/arguments"];
        let expected = ["assistant", "Hmm, é…", "日本語 text", "firstsecond", r#"{"a": "ü"}{"a": "ü"}"#];
        assert_eq!(paths.map(|path| all(&format!("/delta/{path}")).concat()), expected);
        assert_eq!((all("/delta/tool_calls/0/id").len(), all("/finish_reason").len()), (2, 1));
    }
}

#[test]
fn an_answer_that_differs_stops_short_or_spills_a_call_into_its_text_has_diverged() {
    let call = json!({ "delta": { "tool_calls": [{ "index": 0, "function": { "name": "f", "arguments": "{" } }] } });
    let text = |text: &str| json!({ "delta": { "content": text } });
    for (mut first, mut again) in [
        (text("é"), text("è")),
        (text("ab"), json!({ "delta": { "content": "a" }, "finish_reason": "stop" })),
        (call, text("<tool_call>")),
    ] {
        let mut transcript = Transcript::default();
        assert_eq!(transcript.keep_new(&mut first), Ok(true));
        transcript.start_again();
        assert_eq!(transcript.keep_new(&mut again), Err(Diverged));
    }
}
