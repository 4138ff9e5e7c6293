use aloft_testkit::{fixture, read_json, tiny};
use aloft_text::{ChatTemplate, Overrides};
use aloft_types::{ErrorKind, Message, Role, ToolCall};
use serde_json::{Value, json};

use crate::{encode, load, load_with, user};

#[test]
fn templates_render_byte_for_byte_as_in_transformers() {
    let fixture: Value = read_json(&fixture("templates.json"));
    for case in fixture["cases"].as_array().unwrap() {
        // The guard gets these past the trial at load, whose one message they cannot index.
        let source =
            format!("{{% if tools %}}{}{{% endif %}}", case["template"].as_str().unwrap().trim_end_matches('\n'));
        let template = ChatTemplate::compile(&source, [("bos_token".into(), "<s>".into())].into()).unwrap();
        assert_eq!(template.render(&fixture["variables"]).unwrap(), case["text"], "{source}");
    }
}

#[test]
fn a_broken_template_fails_at_load() {
    let endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
    for source in ["{% for message in messages %}", "{{ messages | no_such_filter }}", endless] {
        let error = load(&[("chat_template.jinja", json!(source))]).err().unwrap().to_string();
        assert!(error.contains("chat_template.jinja: the chat template is broken"), "{error}");
    }
}

#[test]
fn a_templates_own_exception_is_the_clients_error() {
    let text = load(&[("chat_template.jinja", json!("{{ raise_exception('start with a system message') }}"))]).unwrap();
    let error = encode(&text, &user("hi")).unwrap_err();
    assert_eq!(error.kind, ErrorKind::InvalidValue);
    assert!(error.message.ends_with(": start with a system message"), "{error}");
}

#[test]
fn the_template_is_found_wherever_it_is_kept() {
    let named = json!({ "chat_template": [{ "name": "tool_use", "template": "no" }, { "name": "default", "template": "yes" }] });
    for file in [("chat_template.jinja", json!("\u{feff}yes\n")), ("tokenizer_config.json", named)] {
        assert_eq!(encode(&load(&[file]).unwrap(), &user("hi")).unwrap(), tiny::bytes("yes"));
    }
    let for_processor =
        [("tokenizer_config.json", json!({})), ("chat_template.json", json!({ "chat_template": "yes" }))];
    assert_eq!(encode(&load(&for_processor).unwrap(), &user("hi")).unwrap(), tiny::bytes("yes"));
    let base_model = load(&[("tokenizer_config.json", json!({}))]).unwrap();
    assert!(encode(&base_model, &user("hi")).unwrap_err().message.contains("no chat template"));
}

#[test]
fn earlier_tool_calls_reach_the_template_as_objects() {
    let source = "{% for m in messages if m.tool_calls %}{{ m.tool_calls[0].function.arguments | tojson }}{% endfor %}";
    let text = load(&[("chat_template.jinja", json!(source))]).unwrap();
    for (arguments, rendered) in [(r#"{"z":1,"a":"<"}"#, r#"{"z": 1, "a": "<"}"#), ("", "{}"), ("{oops", r#""{oops""#)]
    {
        let mut conversation = user("hi");
        let call = ToolCall { id: "1".into(), name: "f".into(), arguments: arguments.into() };
        conversation.messages.push(Message { tool_calls: vec![call], ..Message::new(Role::Assistant, "") });
        assert_eq!(encode(&text, &conversation).unwrap(), tiny::bytes(rendered));
    }
}

#[test]
fn an_operators_template_replaces_the_models_own() {
    let broken = [("chat_template.jinja", json!("{%")), ("additional_chat_templates/tool_use.jinja", json!("{%"))];
    let with = |source| {
        load_with(&broken, Overrides { chat_template: Some(("own.jinja".as_ref(), source)), ..Overrides::default() })
    };
    assert_eq!(encode(&with("yes").unwrap(), &user("hi")).unwrap(), tiny::bytes("yes"));
    assert!(with("{{").err().unwrap().to_string().starts_with("own.jinja: the chat template is broken"));
}

#[test]
fn sampling_defaults_are_read_only_when_they_are_asked_for() {
    let read = |config: Option<Value>, generation_config| {
        let files = Vec::from_iter(config.map(|config| ("generation_config.json", config)));
        let text = load_with(&files, Overrides { generation_config, ..Overrides::default() })
            .map_err(|error| error.problem)?;
        Ok::<Value, String>(text.sampling_defaults().iter().map(|(key, value)| (key, value.clone())).collect())
    };
    let (usual, too_hot) = (json!({ "temperature": 0.6, "top_k": 20 }), json!({ "temperature": 9 }));
    assert_eq!(read(Some(usual.clone()), true), Ok(usual));
    assert_eq!(read(Some(json!({ "do_sample": false, "temperature": 0.6 })), true), Ok(json!({ "temperature": 0.0 })));
    assert_eq!(read(Some(too_hot.clone()), false), Ok(json!({})));
    assert_eq!(read(Some(too_hot), true).unwrap_err(), "`temperature` must be a number from 0 to 2, not 9");
    assert!(read(None, true).unwrap_err().contains("missing"));
}
