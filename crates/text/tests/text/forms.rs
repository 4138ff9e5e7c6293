//! Each model family's own form, from its template to the client's JSON.

use aloft_testkit::tiny;
use aloft_text::{Detokenizer, ModelText, Overrides, SpecialTokens};
use aloft_types::ToolFormat::*;
use aloft_types::{
    Conversation, Format, Message, Named, OutputFormat, ReasoningState, Role, Tool, ToolCall, ToolFormat, Tools,
};
use serde_json::{Value, json};

use crate::parser::{Setting, check, letters, parse, usual};
use crate::{CONTEXT, load_with, user};

const TURNS: &str = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}";
/// Each is `f(s="x", n=1)` and then `g()`, or the first alone in a form that has one call to a turn.
const SAMPLES: [(ToolFormat, &str); 20] = [
    (
        QwenXml,
        "<tool_call>\n<function=f>\n<parameter=s>\nx\n</parameter>\n<parameter=n>\n1\n</parameter>\n</function>\n\
         </tool_call>\n<tool_call>\n<function=g>\n</function>\n</tool_call>",
    ),
    (QwenXml, "<function=f><parameter=s>x</parameter><parameter=n>1</parameter></function><function=g></function>"),
    (
        Glm,
        "<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>x</arg_value>\n<arg_key>n</arg_key>\n<arg_value>1</arg_value>\n\
         </tool_call>\n<tool_call>g</tool_call>",
    ),
    (
        DeepSeekV3,
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{\"s\": \"x\", \"n\": 1}\n```\
         <｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>g\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        DeepSeekV31,
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{\"s\": \"x\", \"n\": 1}<｜tool▁call▁end｜>\
         <｜tool▁call▁begin｜>g<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        DeepSeekV32,
        "\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"f\">\n<｜DSML｜parameter name=\"s\" string=\"true\">x\
         </｜DSML｜parameter>\n<｜DSML｜parameter name=\"n\" string=\"false\">1</｜DSML｜parameter>\n</｜DSML｜invoke>\n\
         <｜DSML｜invoke name=\"g\">\n\n</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    ),
    (
        Phi4Mini,
        r#"<|tool_call|>[{"name": "f", "arguments": {"s": "x", "n": 1}}, {"name": "g", "arguments": {}}]<|/tool_call|>"#,
    ),
    (Granite3, r#"<|tool_call|>[{"name": "f", "arguments": {"s": "x", "n": 1}}, {"name": "g", "arguments": {}}]"#),
    (
        Nemotron,
        r#"<TOOLCALL>[{"name": "f", "arguments": {"s": "x", "n": 1}}, {"name": "g", "arguments": {}}]</TOOLCALL>"#,
    ),
    (Gemma4, r#"<|tool_call>call:f{s:<|"|>x<|"|>,n:1}<tool_call|><|tool_call>call:g{}<tool_call|>"#),
    (Harmony, r#"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"s": "x", "n": 1}"#),
    (Harmony, r#" to=functions.f<|channel|>commentary json<|message|>{"s": "x", "n": 1}"#),
    (Harmony, r#"<|channel|>analysis to=functions.f<|message|>{"s": "x", "n": 1}<|call|>"#),
    (Pythonic, r#"[f(s="x", n=1), g()]"#),
    (Pythonic, "<|python_start|>[f(s = 'x',n = 1,),g( )]<|python_end|>"),
    (Lfm2, "<|tool_call_start|>[f(s='x', n=1), g()]<|tool_call_end|>"),
    (Olmo3, "<function_calls>f(s=\"x\", n=1)\ng()</function_calls>"),
    (
        SeedOss,
        "<seed:tool_call>\n<function=f>\n<parameter=s>x</parameter>\n<parameter=n>1</parameter>\n</function>\n\
         </seed:tool_call>\n<seed:tool_call>\n<function=g>\n</function>\n</seed:tool_call>",
    ),
    (
        MiniMaxM2,
        "<minimax:tool_call>\n<invoke name=\"f\">\n<parameter name=\"s\">x</parameter>\n<parameter name=\"n\">1\
         </parameter>\n</invoke>\n<invoke name=\"g\">\n</invoke>\n</minimax:tool_call>",
    ),
    (Functionary, r#"<function=f>{"s": "x", "n": 1}</function><function=g>{}</function>"#),
];

/// The tiny model's, with these as special tokens from id 262 on.
fn tokenizer(tokens: &[&str]) -> Value {
    let mut tokenizer = tiny::tokenizer();
    let special = (262..).zip(tokens).map(|(id, text)| tiny::special(id, text));
    tokenizer["added_tokens"].as_array_mut().unwrap().extend(special);
    tokenizer
}

fn model(template: &str, tokens: &[&str], overrides: Overrides<'_>) -> ModelText {
    load_with(&[("tokenizer.json", tokenizer(tokens)), ("chat_template.jinja", json!(template))], overrides).unwrap()
}

/// Each special token is in braces.
fn prompt(text: &ModelText, conversation: &Conversation) -> (String, OutputFormat) {
    let prompt = text.encode_chat(conversation, &Format::Text, CONTEXT).unwrap();
    let spelling = |&id| match text.vocabulary().bytes(id) {
        bytes if text.vocabulary().is_special(id) => [b"{", &*bytes, b"}"].concat(),
        bytes => bytes.to_vec(),
    };
    (String::from_utf8(prompt.tokens.iter().flat_map(spelling).collect()).unwrap(), prompt.output_format)
}

fn calling(all_arguments: &[Value]) -> Conversation {
    let call = |(id, arguments): (usize, &Value)| ToolCall {
        id: id.to_string(),
        name: "f".into(),
        arguments: arguments.to_string(),
    };
    let tool_calls = all_arguments.iter().enumerate().map(call).collect();
    let mut messages =
        vec![Message::new(Role::User, "hi"), Message { tool_calls, ..Message::new(Role::Assistant, "") }];
    messages.extend((0..all_arguments.len()).map(|id| Message::tool_result(id.to_string(), format!("R{id}"))));
    let tool = Tool { name: "f".into(), description: String::new(), parameters: json!({}), strict: false };
    Conversation { tools: Tools { offered: vec![tool], ..Tools::default() }, ..messages.into() }
}

#[test]
fn each_familys_calls_are_read_as_json() {
    for (format, text) in SAMPLES {
        let calls = [r#"f:{"s": "x", "n": 1}"#, "g:{}"];
        check(&usual(format), text, &calls[..if format == Harmony { 1 } else { 2 }]);
        check(&Setting { single: true, ..usual(format) }, text, &calls[..1]);
    }
}

#[test]
fn a_value_gets_the_type_that_its_schema_gives_it() {
    for (key, text, json) in [
        ("s", "007", r#""007""#),
        ("s", "\n null\"\n", r#""\n null\"\n""#),
        ("n", " 12345678901234567890123 ", "12345678901234567890123"),
        ("n", "\"5\"", "5"),
        ("n", "it's many", r#""it's many""#),
        ("maybe", "null", "null"),
        ("maybe", "12", r#""12""#),
        (
            "list",
            "[True, None, 'a\\'\\x41', (1.5,), {'k': \"</parameter>\"}]",
            r#"[true,null,"a'A",[1.5],{"k":"</parameter>"}]"#,
        ),
        ("unlisted", "False", "false"),
        ("unlisted", "[1", r#""[1""#),
    ] {
        let call = format!("<tool_call><function=f><parameter={key}>\n{text}\n</parameter></function></tool_call>");
        check(&usual(QwenXml), &call, &[&format!(r#"f:{{"{key}": {json}}}"#)]);
    }
    check(
        &usual(Pythonic),
        r#"[f(s=90210, n='7', maybe="""a"), b""")]"#,
        &[r#"f:{"s": "90210", "n": 7, "maybe": "a\"), b"}"#],
    );
    let nested = r#"<|tool_call>call:f{list:[{a b:<|"|>\}<|"|>,<|"|>c<|"|>:None}],s:Paris}<tool_call|>"#;
    check(&usual(Gemma4), nested, &[r#"f:{"list": [{"a b":"\\}","c":null}], "s": "Paris"}"#]);
    let deep = "(".repeat(9_000) + &")".repeat(9_000);
    assert_eq!(parse(&usual(Pythonic), [&*format!("[f(list={deep})]")]), [format!(r#"f:{{"list": "{deep}"}}"#)]);
}

#[test]
fn arguments_are_whole_json_when_the_model_leaves_a_call_unfinished() {
    check(&usual(QwenXml), "<tool_call><function=f><parameter=s>\nab\n", &[r#"f:{"s": "ab"}"#]);
    check(&usual(Glm), "<tool_call>f<arg_key>n</arg_key><arg_value>1", &[r#"f:{"n": 1}"#]);
    check(&usual(Lfm2), "<|tool_call_start|>[f(n=1)]<|tool_call_end|>Done.", &[r#"f:{"n": 1}"#, "text:Done."]);
}

#[test]
fn what_only_resembles_a_familys_call_stays_text() {
    for (format, text) in [
        (Glm, "Use <tool_call> tags, and <tool_call>f."),
        (QwenXml, "<function=unknown></function>"),
        (Pythonic, "[f(x) for x in y]"),
        (Pythonic, "[print(end='')]"),
        (Gemma4, "<|tool_call>call me"),
        (Harmony, "No header."),
    ] {
        check(&usual(format), text, &[&format!("text:{text}")]);
    }
}

#[test]
fn harmonys_channels_are_reasoning_text_and_calls() {
    let thought = "<|channel|>analysis<|message|>Hm to=functions.f<|end|><|start|>assistant";
    let answer = format!("{thought}<|channel|>final<|message|>Hi");
    check(&usual(Harmony), &answer, &["think:Hm to=functions.f", "text:Hi"]);
    let call = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary to=functions.g<|message|>{}";
    check(&usual(Harmony), &format!("{thought}{call}"), &["think:Hm to=functions.f", "text:Wait.", "g:{}"]);
    let json = r#"<|channel|>final <|constrain|>json<|message|>["<|end|>"]"#;
    check(&Setting { answer: Format::Object, ..usual(Harmony) }, json, &[r#"text:["<|end|>"]"#]);
}

#[test]
fn any_damage_to_a_call_parses_the_same_however_it_is_cut() {
    let mut random = fastrand::Rng::with_seed(8);
    for _ in 0..3_000 {
        let (format, sample) = SAMPLES[random.usize(..SAMPLES.len())];
        let mut pieces: Vec<&str> = sample.split_inclusive(|letter: char| !letter.is_alphanumeric()).collect();
        for _ in 0..random.usize(..4) {
            let (from, to) = (random.usize(..pieces.len()), random.usize(..pieces.len()));
            pieces[to] = random.choice(["", pieces[from], "'", "\\", "\n", "[é"]).unwrap();
        }
        pieces.truncate(random.usize(1..2 * pieces.len()));
        let (text, setting) = (pieces.concat(), usual(format));
        let whole = parse(&setting, [&*text]);
        assert_eq!(
            [parse(&setting, letters(&text)), parse(&setting, pieces)],
            [whole.clone(), whole.clone()],
            "{text:?}"
        );
        let calls = whole.iter().filter(|block| !block.starts_with("text:") && format.form().pairs().is_some());
        for call in calls {
            assert!(serde_json::from_str::<Value>(&call[call.find(":{").unwrap() + 1..]).is_ok(), "{text:?}");
        }
    }
}

#[test]
fn any_arguments_that_aloft_writes_in_a_form_are_read_back() {
    fn string(random: &mut fastrand::Rng) -> String {
        let words = ["a", "1", "null", " ", "\n", "\"", "'", "\\", "é", "🙂", "<", "</", ",", ")", "]", "}", "="];
        (0..random.usize(..6)).map(|_| random.choice(words).unwrap()).collect()
    }
    fn value(random: &mut fastrand::Rng, depth: usize) -> Value {
        match random.usize(..if depth < 3 { 6 } else { 4 }) {
            0 => json!(random.choice([json!(null), json!(true), json!(false)])),
            1 => json!(f64::from(random.i16(..)) / 4.0),
            2 | 3 => string(random).into(),
            4 => (0..random.usize(..3)).map(|_| value(random, depth + 1)).collect(),
            _ => json!({ "k": value(random, depth + 1) }),
        }
    }
    let mut random = fastrand::Rng::with_seed(9);
    for &format in ToolFormat::ALL {
        let text = model(
            "{% for m in messages if m.role == 'assistant' %}{{ m.content }}{% endfor %}",
            &[],
            Overrides { tool_format: Some(format), ..Overrides::default() },
        );
        for _ in 0..40 {
            let arguments = json!({ "s": string(&mut random), "list": [value(&mut random, 0)], "n": random.i64(..) });
            let written = prompt(&text, &calling(std::slice::from_ref(&arguments))).0;
            let [block] = &parse(&usual(format), letters(&written))[..] else { panic!("{written}") };
            assert_eq!(serde_json::from_str::<Value>(&block[2..]).unwrap(), arguments, "{written}");
        }
    }
}

#[test]
fn a_templates_form_is_the_one_in_which_it_writes_a_call() {
    for (format, call) in [
        (
            QwenXml,
            "<tool_call>\n<function={{ name }}>\n<parameter=a>\n{{ a }}\n</parameter>\n</function>\n</tool_call>",
        ),
        (Glm, "<tool_call>{{ name }}<arg_key>a</arg_key><arg_value>{{ a }}</arg_value></tool_call>"),
        (Gemma4, "<|tool_call>call:{{ name }}{a:<|\"|>{{ a }}<|\"|>}<tool_call|>"),
        (Pythonic, "[{{ name }}(a='{{ a }}')]"),
        (
            DeepSeekV31,
            "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{{ name + '<｜tool▁sep｜>' + c.function.arguments }}",
        ),
    ] {
        let template = format!(
            "{{{{ tools | tojson }}}}{{% for m in messages %}}{{{{ m.content }}}}{{% for c in m.tool_calls %}}\
             {{% set name, a = c.function.name, c.function.arguments.a %}}{call}{{% endfor %}}{{% endfor %}}"
        );
        let text = model(&template, &[], Overrides::default());
        let (rendered, output_format) = prompt(&text, &calling(&[json!({ "a": "b" })]));
        assert_eq!((output_format.tool_format, text.has_foreign_tool_format()), (format, false));
        assert!(rendered.starts_with(r#"[{"type""#) && !rendered.contains("You can call"), "{rendered}");
    }
}

#[test]
fn phi_4_mini_gets_its_tools_in_the_system_message_and_its_marks_as_tokens() {
    let template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}\
        {% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}{% endfor %}";
    let text = model(template, &["<|tool_call|>", "<|/tool_call|>"], Overrides::default());
    let expected = r#"[system]<|tool|>[{"name": "f", "description": "", "parameters": {}}]<|/tool|>[user]hi[assistant]"#
        .to_owned()
        + r#"{<|tool_call|>}[{"name": "f", "arguments": {"a":"<|tool_call|>"}}]{<|/tool_call|>}[tool]R0"#;
    assert_eq!(prompt(&text, &calling(&[json!({ "a": "<|tool_call|>" })])).0, expected);
}

#[test]
fn harmony_ends_at_a_call_and_has_each_result_after_its_own_call() {
    let template = "{% for m in messages if m.role != 'system' %}{{ m.thinking }}{{ m.content }}\
        {% for c in (m.tool_calls or [])[:1] %} to=functions.{{ c.function.name }}<|channel|>commentary<|message|>\
        {{ c.function.arguments | tojson }}{% endfor %}{% endfor %}";
    let tokenizer = tokenizer(&["<|end|>", "<|call|>", "<|return|>"]);
    let ends = ("generation_config.json", json!({ "eos_token_id": 262 }));
    let files = [("tokenizer.json", tokenizer), ("chat_template.jinja", json!(template)), ends];
    let text = load_with(&files, Overrides::default()).unwrap();
    assert_eq!(text.end_tokens(), [tiny::END, 263, 264]);

    let mut conversation = calling(&[json!({ "a": 0 }), json!({ "a": 1 })]);
    conversation.messages[1].reasoning = Some("Hm".into());
    let call = |index| format!(r#" to=functions.f<|channel|>commentary<|message|>{{"a": {index}}}R{index}"#);
    assert!(prompt(&text, &conversation).0.ends_with(&format!("hi{}Hm{}", call(0), call(1))));
    let (prefilled, output_format) = prompt(&text, &Conversation { prefill: "Yes".into(), ..user("hi") });
    assert_eq!(prefilled, "hi<|channel|>final<|message|>Yes");
    assert_eq!(output_format.reasoning_state, ReasoningState::Closed);
}

#[test]
fn reasoning_is_told_apart_in_the_models_own_special_tokens() {
    let by_setting = Overrides { reasoning: Some(true), ..Overrides::default() };
    for (mention, overrides, opener, closer) in [
        ("[THINK]", Overrides::default(), "[THINK]", "[/THINK]"),
        ("", by_setting, "[THINK]", "[/THINK]"),
        ("<channel|>", Overrides::default(), "<|channel>", "<channel|>"),
    ] {
        let text = model(&format!("{{# {mention} #}}{TURNS}"), &[opener, closer, "<|end|>"], overrides);
        let thought = if opener == "<|channel>" { "thought\nPonder." } else { "Ponder." };
        let tokens = [&[262], &tiny::bytes(thought)[..], &[263, 264], &tiny::bytes("Answer.")].concat();
        let mut detokenizer = Detokenizer::fresh(text.vocabulary()).writing(SpecialTokens::Marks);
        let answer: String = tokens.into_iter().map(|id| detokenizer.push(id, None).text).collect();
        let setting = Setting { output_format: prompt(&text, &user("hi")).1, ..usual(Hermes) };
        check(&setting, &answer, &["think:Ponder.", "text:Answer."]);
    }
}
