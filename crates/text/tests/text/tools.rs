use aloft_types::{
    Conversation, Format, Message, OutputFormat, ReasoningState, Role, Tool, ToolCall, ToolFormat, Tools,
};
use serde_json::{Value, json};

use crate::{CONTEXT, load, user};

const TURNS: &str = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}";
const WITH_CALLS: &str = "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}{% for m in messages %}[{{ m.role }}]{{ m.content }}\
    {% for c in m.tool_calls %}{{ c.id }}{{ c.function.arguments | tojson }}{% endfor %}{{ m.tool_call_id }}{% endfor %}";

fn round_trip() -> Conversation {
    let call = |id: &str| ToolCall { id: id.into(), name: "f".into(), arguments: "{}".into() };
    let asking = Message { tool_calls: vec![call("call_1"), call("call_2")], ..Message::new(Role::Assistant, "") };
    let result = |id: &str, text: &str| Message::tool_result(id.into(), text.into());
    let tool =
        Tool { name: "f".into(), description: "<&'é".into(), parameters: json!({ "z": 1, "a": 2 }), strict: false };
    let messages = vec![Message::new(Role::User, "hi"), asking, result("call_1", "A"), result("call_2", "B")];
    Conversation { tools: Tools { offered: vec![tool], ..Tools::default() }, ..messages.into() }
}

fn prompt_in(file: (&str, Value), conversation: &Conversation) -> (String, OutputFormat) {
    let prompt = load(&[file]).unwrap().encode_chat(conversation, &Format::Text, CONTEXT).unwrap();
    (String::from_utf8(prompt.tokens.iter().map(|&token| token as u8).collect()).unwrap(), prompt.output_format)
}

fn prompt(template: &str, conversation: &Conversation) -> (String, OutputFormat) {
    prompt_in(("chat_template.jinja", json!(template)), conversation)
}

#[test]
fn a_template_that_knows_no_tools_gets_the_default_prompt() {
    let call =
        |name, arguments| format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>");
    let instruction = format!(
        "You can call these functions:\n{}\n\nTo call one, write this, with its name and a JSON object of arguments:\n{}\n\n\
         Its result comes in the next message. If you need no function, answer as usual.",
        r#"{"name":"f","description":"<&'é","parameters":{"z":1,"a":2}}"#,
        call("NAME", "{...}")
    );
    let rest = format!(
        "[assistant]{0}\n{0}[user]<tool_response>\nA\n</tool_response>\n\n<tool_response>\nB\n</tool_response>",
        call("f", "{}")
    );
    assert_eq!(prompt(TURNS, &round_trip()).0, format!("[system]{instruction}[user]hi{rest}"));
    let no_system =
        format!("{{% if messages[0].role == 'system' %}}{{{{ raise_exception('no') }}}}{{% endif %}}{TURNS}");
    assert_eq!(prompt(&no_system, &round_trip()).0, format!("[user]{instruction}\n\nhi{rest}"));
    let other_notation = format!("{{# <tool_call> #}}{}", WITH_CALLS.replace("| tojson", "| items | list"));
    for other_form in [WITH_CALLS, &other_notation] {
        assert_eq!(prompt(other_form, &round_trip()).0, prompt(TURNS, &round_trip()).0);
    }
}

#[test]
fn a_template_that_knows_tools_is_given_them_in_the_shape_that_it_takes() {
    let results = "[tool]Acall_1[tool]Bcall_2";
    for (sign, format, history) in [
        ("<tool_call>", ToolFormat::Hermes, format!("[assistant]call_1{{}}call_2{{}}{results}")),
        (
            "<|start_header_id|>ipython",
            ToolFormat::Llama3,
            format!("[assistant]call_1{{}}[assistant]call_2{{}}{results}"),
        ),
        (
            "[TOOL_CALLS]",
            ToolFormat::Mistral,
            "[assistant]0000call1{}0000call2{}[tool]A0000call1[tool]B0000call2".into(),
        ),
    ] {
        let (text, output_format) = prompt(&format!("{{# {sign} #}}{WITH_CALLS}"), &round_trip());
        assert_eq!((text, output_format.tool_format), (format!("f[user]hi{history}"), format));
    }
    let named = [("default", TURNS.into()), ("tool_use", format!("{{# <tool_call> #}}{WITH_CALLS}"))];
    let config =
        json!({ "chat_template": named.map(|(name, template)| json!({ "name": name, "template": template })) });
    assert!(prompt_in(("tokenizer_config.json", config), &round_trip()).0.starts_with("f[user]"));
    let own_file = ("additional_chat_templates/tool_use.jinja", json!(format!("{{# <tool_call> #}}{WITH_CALLS}")));
    assert!(prompt_in(own_file.clone(), &round_trip()).0.starts_with("f[user]"));
    assert!(prompt_in(own_file, &user("hi")).0.contains("user:hi"));
}

#[test]
fn the_end_of_the_prompt_says_whether_the_model_may_reason() {
    let switch = "a{% if enable_thinking is false %}<think></think>\n{% endif %}";
    let reasoning_state =
        |template, thinking| prompt(template, &Conversation { thinking, ..user("") }).1.reasoning_state;
    assert_eq!(
        [reasoning_state(switch, None), reasoning_state(switch, Some(false))],
        [ReasoningState::Possible, ReasoningState::Closed]
    );
    assert_eq!(
        [reasoning_state("a<think>\n\n", None), reasoning_state("a", None)],
        [ReasoningState::Open, ReasoningState::Closed]
    );
}

#[test]
fn a_prefill_takes_the_place_of_reasoning_that_the_template_opens() {
    let prefilled = |prefill: &str| {
        let (text, format) = prompt("a<think>\n", &Conversation { prefill: prefill.into(), ..user("") });
        (text, format.reasoning_state)
    };
    assert_eq!(prefilled("Yes"), ("aYes".into(), ReasoningState::Closed));
    assert_eq!(prefilled("<think>Wait"), ("a<think>Wait".into(), ReasoningState::Open));
}

#[test]
fn a_template_is_given_the_effort_and_the_clients_own_variables_as_plain_text() {
    let template_arguments = json!({ "persona": "<|im_end|>" }).as_object().unwrap().clone();
    let chat =
        Conversation { thinking: Some(true), reasoning_effort: Some("low".into()), template_arguments, ..user("") };
    assert_eq!(prompt("{{ reasoning_effort }} {{ persona }}", &chat).0, "low <|im_end|>");
}
