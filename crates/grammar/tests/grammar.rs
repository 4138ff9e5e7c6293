use std::sync::Arc;

use aloft_grammar::{Compiler, Constraint, Rules, Subject, Unenforced, for_engine, write};
use aloft_text::Parser;
use aloft_types::protocol::TokenBytes;
use aloft_types::{
    ApiError, Choice, Delta, EngineKind, FinishReason, Format, Named, OutputFormat, Part, Pattern, ReasoningState,
    Tool, ToolChoice, ToolFormat, Tools,
};
use serde_json::{Value, json};

/// Tokens below it are bytes, and the one after it is silent.
const END: u32 = 256;

fn compiler() -> Compiler {
    let tokens = (0..=255).map(|byte| Arc::from([byte])).chain([Arc::default(), Arc::default()]);
    Compiler::new(&TokenBytes { tokens: tokens.collect(), end_tokens: vec![END] }).unwrap()
}

fn grammar(
    format: &Format,
    tools: &Tools,
    tool_format: ToolFormat,
    reasoning_state: ReasoningState,
) -> Result<Option<Arc<str>>, ApiError> {
    let output_format = OutputFormat::new(tool_format, reasoning_state);
    write(&Rules { format, tools, output_format, leading_space: false }, &mut Unenforced::default())
}

/// The grammar, and the header that says what it does not enforce.
fn written(format: &Format, tools: &Tools) -> Result<(Arc<str>, String), ApiError> {
    written_in(ToolFormat::Llama3, format, tools)
}

fn written_in(tool_format: ToolFormat, format: &Format, tools: &Tools) -> Result<(Arc<str>, String), ApiError> {
    let output_format = OutputFormat::new(tool_format, ReasoningState::Closed);
    let mut unenforced = Unenforced::default();
    let grammar = write(&Rules { format, tools, output_format, leading_space: false }, &mut unenforced)?;
    Ok((grammar.unwrap_or_default(), unenforced.header().unwrap_or_default().to_string()))
}

fn answer(schema: &Value, strict: bool) -> Result<(Arc<str>, String), ApiError> {
    written(&Format::Schema { schema: schema.clone(), strict }, &Tools::default())
}

fn of_schema(schema: Value) -> Result<Arc<str>, ApiError> {
    answer(&schema, true).map(|(grammar, _)| grammar)
}

fn field_types() -> Vec<Value> {
    let lines = std::fs::read_to_string(aloft_testkit::fixture("schemas/fields.jsonl")).unwrap();
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn tools(choice: ToolChoice, strict: bool, parameters: Value) -> Tools {
    let tool = |name: &str, parameters| Tool { name: name.into(), description: String::new(), parameters, strict };
    Tools { offered: vec![tool("f", parameters), tool("g", json!({ "properties": {} }))], choice, single: false }
}

fn flag() -> Value {
    json!({ "type": "object", "properties": { "on": { "type": "boolean" } }, "required": ["on"] })
}

fn allowed(constraint: &mut Constraint) -> Vec<u32> {
    let masked = constraint.allowed().unwrap().mask(&[0.0; 300]);
    (0..).zip(masked).filter(|(_, logit)| *logit == 0.0).map(|(token, _)| token).collect()
}

fn accepts(grammar: &Arc<str>, text: &str) -> bool {
    let tokens: Vec<u32> = text.bytes().map(u32::from).collect();
    compiler().start(grammar, &tokens).is_ok_and(|mut constraint| allowed(&mut constraint).contains(&END))
}

#[test]
fn an_object_has_only_the_keys_that_it_lists_unless_it_says_otherwise() {
    let (extra, mut open) = (r#"{"on": true, "more": 1}"#, flag());
    open["additionalProperties"] = true.into();
    let joined =
        json!({ "allOf": [{ "$ref": "#/$defs/a" }, { "properties": { "more": {} } }], "$defs": { "a": flag() } });
    assert!(
        accepts(&of_schema(flag()).unwrap(), "{\n  \"on\": true\n}") && !accepts(&of_schema(flag()).unwrap(), extra)
    );
    assert!(accepts(&of_schema(open).unwrap(), extra) && accepts(&of_schema(joined).unwrap(), extra));
    assert!(!accepts(&of_schema(flag()).unwrap(), &format!("{{{}\"on\": true}}", " ".repeat(25))));
}

#[test]
fn what_generators_of_schemas_write_is_enforced() {
    let kind = |name| json!({ "type": "object", "properties": { "kind": { "const": name } }, "required": ["kind"] });
    for (schema, good, bad) in [
        (json!({ "type": "integer", "minimum": i64::MIN, "maximum": i64::MAX }), "-12", "9223372036854775808"),
        (json!({ "type": "number", "exclusiveMinimum": f64::MIN, "maximum": 3.4e38 }), "1.5", "1e39"),
        (json!({ "type": "object", "propertyNames": { "type": "string" }, "uniqueItems": false }), "{}", "[]"),
        (json!({ "type": "string", "enum": ["a"], "nullable": true }), "null", "1"),
        (json!({ "oneOf": [kind("a"), kind("b")] }), r#"{"kind":"a"}"#, r#"{"kind":"a","more":1}"#),
    ] {
        let grammar = of_schema(schema).unwrap();
        assert!(accepts(&grammar, good) && !accepts(&grammar, bad), "{good}");
    }
}

#[test]
fn a_model_that_would_say_what_is_forbidden_ends_if_it_may() {
    let (number, mut logits) = (of_schema(json!({ "type": "integer" })).unwrap(), [0.0; 300]);
    logits[usize::from(b'!')] = 5.0;
    let end_after =
        |said: &[u32]| compiler().start(&number, said).unwrap().allowed().unwrap().mask(&logits)[END as usize];
    assert_eq!([end_after(&[]), end_after(&[b'7'.into()])], [f32::NEG_INFINITY, 5.0]);
}

#[test]
fn what_cannot_be_enforced_is_refused_by_its_keyword_if_strict_and_otherwise_reported() {
    let link = |link: usize| (link.to_string(), json!({ "$ref": format!("#/$defs/{}", link + 1) }));
    let chain: serde_json::Map<_, _> = (0..24_000).map(link).collect();
    let open = json!({ "properties": { "a": {}, "b": {} }, "additionalProperties": true, "minProperties": 1 });
    for (schema, cause, pointer) in [
        (json!({ "type": "array", "uniqueItems": true }), "`uniqueItems`", "/uniqueItems"),
        (json!({ "items": { "not": { "const": 1 } }, "x-guidance": { "lenient": true } }), "`not`", "/items/not"),
        (json!({ "properties": { "a/é, \n": { "if": {} } } }), "`if`", "/properties/a~1%C3%A9%2C%20%0A/if"),
        (json!({ "oneOf": [{ "type": "number" }, { "type": "integer" }] }), "`oneOf`", "/oneOf"),
        (json!({ "type": "string", "format": "colour" }), "`colour`", "/format"),
        (json!({ "type": "string", "pattern": "a(?=b)" }), "lookahead", "/pattern"),
        (json!({ "type": "string", "pattern": r"(a)\1" }), "backreference", "/pattern"),
        (json!({ "type": "string", "pattern": "[a" }), "`pattern`", "/pattern"),
        (json!({ "type": "integer", "minimum": 2, "maximum": 1 }), "minimum", "/maximum"),
        (json!({ "type": "text" }), "`type`", "/type"),
        (json!({ "type": "object", "required": true }), "`required`", "/required"),
        (json!({ "properties": { "a": "string" } }), "not a schema", "/properties/a"),
        (open, "`minProperties`", "/minProperties"),
        (json!({ "$ref": "urn:elsewhere" }), "urn:elsewhere", "/$ref"),
        (json!({ "$ref": "#/$defs/0", "$defs": chain }), "24000", "/$defs/23999/$ref"),
        (json!({ "const": "a".repeat(1 << 20) }), "1 MiB", ""),
        (json!({ "anyOf": vec![json!({}); 25_000] }), "25000", ""),
    ] {
        let error = answer(&schema, true).unwrap_err();
        assert!(error.kind.status() == 400 && error.message.contains(cause), "{cause}: {error}");
        assert!(!error.message.contains("%json") && !error.message.contains("x-guidance"), "{error}");
        assert_eq!(error.param.unwrap(), "response_format");
        assert_eq!(answer(&schema, false).unwrap().1, format!("response_format#{pointer}"));
    }
}

#[test]
fn a_strict_schema_that_openai_takes_is_taken() {
    let record = |properties: serde_json::Map<String, Value>| {
        let required: Vec<_> = properties.keys().collect();
        json!({ "type": "object", "properties": properties, "required": required, "additionalProperties": false })
    };
    let optional = json!({ "anyOf": [{ "type": "string" }, { "type": "null" }], "description": "a".repeat(300) });
    let wide = record((0..5_000).map(|number| (format!("property_number_{number:08}"), optional.clone())).collect());
    let deep = (0..10).fold(flag(), |inner, _| record([("a".to_owned(), inner)].into_iter().collect()));
    let names: Vec<_> = (0..1_000).map(|number| format!("value number {number}")).collect();
    for (schema, pointer) in [
        (wide, None),
        (deep, None),
        (json!({ "type": "string", "enum": names }), None),
        (json!({ "type": "array", "items": flag(), "minItems": 500, "maxItems": 100_000 }), None),
        (json!({ "type": "string", "minLength": 1, "maxLength": 1_000_000 }), None),
        (json!({ "enum": [1_234_567_890_123_456_789_u64] }), Some("/enum")),
        (json!({ "type": "number", "multipleOf": 1e20 }), Some("/multipleOf")),
        (json!({ "type": "string", "pattern": r"\ba" }), Some("/pattern")),
        (json!({ "type": "string", "pattern": "^a$", "format": "date" }), Some("/format")),
    ] {
        let expected = pointer.map(|pointer| format!("response_format#{pointer}")).unwrap_or_default();
        assert_eq!(answer(&schema, true).unwrap().1, expected);
    }
}

#[test]
fn patterns_are_read_as_javascript_and_python_read_them() {
    for (pattern, good, bad) in [
        (r"^[\w-.]+$", "a-.", "a,"),
        (r"^[[&&~~]{a}$", "&{a}", "&"),
        (r"^(?P<stop>a)(?<next>b)\Z", "ab", "a"),
        (r"^\ud83d\ude42\u00e9\x41\<$", "🙂éA<", "🙂"),
        (r"(?i)^a{,2}(?-i:b)$", "aAb", "aAB"),
        (r"^[[:digit:]]\p{Lu}$", "1É", "1é"),
        (r"^(?=.*\d)(?!\.)[\w.]+$", "a.1", ".a1"),
    ] {
        let (grammar, unenforced) = answer(&json!({ "type": "string", "pattern": pattern }), true).unwrap();
        let takes = |text: &str| accepts(&grammar, &json!(text).to_string());
        assert!(unenforced.is_empty() && takes(good) && !takes(bad), "{pattern}");
    }
}

#[test]
fn an_object_may_have_thousands_of_optional_properties() {
    let properties: Value = (0..4_500).map(|number| (format!("p{number}"), json!({ "type": "integer" }))).collect();
    let (grammar, unenforced) = answer(&json!({ "type": "object", "properties": properties }), false).unwrap();
    assert_eq!(unenforced, "response_format#/properties");
    assert!(accepts(&grammar, r#"{"p3":1,"p479":2,"p4499":3}"#) && !accepts(&grammar, r#"{"p3":"a"}"#));
}

#[test]
fn a_long_list_of_what_is_not_enforced_ends_in_a_count() {
    let sets: Value = (0..100).map(|number| (format!("{number:02}"), json!({ "uniqueItems": true }))).collect();
    let (_, header) = answer(&json!({ "properties": sets }), false).unwrap();
    assert!(header.ends_with(", response_format#/properties/22/uniqueItems, +77"), "{header}");
}

/// The snapshot lists each type that is not enforced in full, and each whose schema says less than its library checks.
#[test]
fn every_field_type_of_pydantic_and_zod_is_taken_and_enforced_as_far_as_it_can_be() {
    let mut shortfalls = Vec::new();
    for line in field_types() {
        let (name, schema) = (format!("{} {}", line["library"], line["type"]).replace('"', ""), &line["schema"]);
        let (grammar, unenforced) = answer(schema, false).unwrap();
        let takes = |example: &str| line.get(example).map(|value| accepts(&grammar, &value.to_string()));
        let is_refused = answer(schema, true).is_err();
        assert!(!is_refused || !unenforced.is_empty(), "{name}");

        let (_, as_tool) = written(&Format::Text, &tools(ToolChoice::Required, false, schema.clone())).unwrap();
        assert_eq!(as_tool, unenforced.replace("response_format", "tools/f"), "{name}");
        let notes = [
            (!unenforced.is_empty()).then(|| unenforced.replace("response_format#", "")),
            is_refused.then(|| "refused if strict".into()),
            (takes("good") == Some(false)).then(|| "forbids the good value".into()),
            (takes("bad") == Some(true)).then(|| "allows the bad value".into()),
        ];
        if notes.iter().any(Option::is_some) {
            shortfalls.push(format!("{name}: {}", notes.into_iter().flatten().collect::<Vec<_>>().join("; ")));
        }
    }
    insta::assert_snapshot!(shortfalls.join("\n"));
}

#[test]
fn an_engine_is_given_only_what_it_enforces() {
    let text = json!({ "type": "string", "description": "Kept.", "pattern": r"^\d+\.", "maxLength": 9 });
    let number = json!({ "type": "number", "minimum": 0, "multipleOf": 2 });
    let schema = json!({ "type": "array", "prefixItems": [text, number], "uniqueItems": true });
    let plain = r"^([0-9])+[\u002E][^\u0000-\u001F\u0022\u005C]*$";
    for (engine, pattern, pointers) in [
        (EngineKind::Vllm, r"^\d+\.", "/uniqueItems"),
        (EngineKind::Sglang, plain, "/0/maxLength, /1/multipleOf, /uniqueItems"),
        (EngineKind::LlamaServer, plain, "/0/maxLength, /1/minimum, /1/multipleOf, /uniqueItems"),
    ] {
        let mut unenforced = Unenforced::default();
        let adapted = for_engine(Some(engine), Subject::Answer, &schema, false, &mut unenforced).unwrap();
        assert_eq!(unenforced.header().unwrap().replace("response_format#", "").replace("/prefixItems", ""), pointers);
        let text = &adapted["prefixItems"][0];
        assert!(
            text["pattern"] == pattern && text["description"] == "Kept." && adapted["uniqueItems"].is_null(),
            "{text}"
        );
    }
}

#[test]
fn llama_server_is_given_no_cycle_through_all_of() {
    let (own, other) = (json!({ "$ref": "#" }), json!({ "required": ["one"] }));
    let schema = json!({ "properties": { "one": { "allOf": [own] }, "two": { "allOf": [own, other] } } });
    let mut unenforced = Unenforced::default();
    let adapted = for_engine(Some(EngineKind::LlamaServer), Subject::Answer, &schema, false, &mut unenforced).unwrap();
    assert_eq!(adapted["properties"], json!({ "one": own, "two": {} }));
    assert_eq!(&*unenforced.header().unwrap(), "response_format#/properties/two/allOf");
}

#[test]
fn a_tool_that_is_not_strict_keeps_what_can_be_enforced() {
    let schema = json!({ "properties": { "a": { "type": "array", "uniqueItems": true, "items": { "pattern": "(?!a)" } } }, "required": ["a"] });
    let of = |choice, strict| written(&Format::Text, &tools(choice, strict, schema.clone()));
    assert_eq!(of(ToolChoice::Auto, false), Ok(("".into(), "tools".into())));
    assert!(of(ToolChoice::Auto, true).unwrap_err().message.contains("the tool `f` cannot be enforced"));
    let (lenient, unenforced) = of(ToolChoice::Required, false).unwrap();
    assert_eq!(unenforced, "tools/f#/properties/a/items/pattern, tools/f#/properties/a/uniqueItems");
    assert!(accepts(&lenient, r#"{"name": "f", "parameters": {"a": [1, 1]}}"#));
    assert!(!accepts(&lenient, r#"{"name": "f", "parameters": {"a": 1}}"#));
}

#[test]
fn with_strict_tools_text_is_free_until_it_opens_a_call() {
    let tools = tools(ToolChoice::Auto, true, flag());
    for (format, call) in [
        (ToolFormat::Hermes, "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"on\": true}}\n</tool_call>"),
        (ToolFormat::Llama3, r#"<|python_tag|>{"name": "f", "parameters": {"on": true}}"#),
        (
            ToolFormat::Mistral,
            r#"[TOOL_CALLS] [{"name": "f", "arguments": {"on": true}}, {"name": "g", "arguments": {}}]"#,
        ),
        (ToolFormat::Mistral, r#"[TOOL_CALLS]f[ARGS]{"on": true}[TOOL_CALLS]g[ARGS]{}"#),
        (
            ToolFormat::QwenXml,
            "<tool_call>\n<function=f>\n<parameter=on>\ntrue\n</parameter>\n</function>\n</tool_call>",
        ),
        (
            ToolFormat::Glm,
            "<tool_call>f<arg_key>on</arg_key><arg_value>true</arg_value></tool_call><tool_call>g</tool_call>",
        ),
        (ToolFormat::Gemma4, "<|tool_call>call:f{on:true}<tool_call|>"),
        (ToolFormat::Pythonic, "<|python_start|>[f(on=False), g(), f(on=true)]"),
    ] {
        let grammar = grammar(&Format::Text, &tools, format, ReasoningState::Possible).unwrap().unwrap();
        for before in ["", "Let me see. ", &format!("<think>{} or not?</think>\n\n", format.form().opener)] {
            assert!(
                accepts(&grammar, &format!("{before}{call}")) && accepts(&grammar, &format!("{before}No.")),
                "{before}{call}"
            );
            assert!(!accepts(&grammar, &format!("{before}{}", call.replace("true", "7"))), "{before}{call}");
        }
    }
}

#[test]
fn harmony_has_its_headers_around_reasoning_text_and_calls() {
    let of = |format: Format, choice| {
        grammar(&format, &tools(choice, true, flag()), ToolFormat::Harmony, ReasoningState::Possible).unwrap().unwrap()
    };
    let grammars = [
        of(Format::Text, ToolChoice::Auto),
        of(Format::Object, ToolChoice::Auto),
        of(Format::Text, ToolChoice::Required),
    ];
    let call = r#"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"on": true}"#;
    for (answer, verdicts) in [
        (call.into(), [true; 3]),
        (call.replace("true", "7"), [false; 3]),
        (format!("<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{call}"), [true, false, false]),
        ("<|channel|>final<|message|>{}".into(), [true, true, false]),
        ("<|channel|>final<|message|>Hi".into(), [true, false, false]),
        ("<|channel|>final<|message|>Hi<|end|><|start|>assistant to=functions.h".into(), [false; 3]),
    ] {
        for before in ["", "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"] {
            assert_eq!(
                grammars.each_ref().map(|grammar| accepts(grammar, &format!("{before}{answer}"))),
                verdicts,
                "{answer}"
            );
        }
    }
}

#[test]
fn values_that_are_not_written_as_json_still_follow_their_schemas() {
    let node =
        json!({ "type": "object", "properties": { "z": { "type": "string" }, "next": { "$ref": "#/$defs/node" } } });
    let code = json!({ "type": "string", "pattern": "^\\d+/[a-c]", "maxLength": 5 });
    let level = json!({ "enum": ["low", "high", null] });
    let list = json!({ "type": "array", "items": { "type": "string" }, "minItems": 1, "maxItems": 2 });
    for (format, part, good, bad) in [
        (ToolFormat::Glm, &code, "12/a!", &["12/d", "12/a!!", "x1/a"][..]),
        (ToolFormat::Glm, &level, "null", &["\"low\"", "lowest"]),
        (ToolFormat::Glm, &json!({ "type": "string" }), "a</arg\n<", &["a</arg_value>b"]),
        (ToolFormat::Glm, &json!({ "type": "integer", "minimum": 5 }), "12", &["4", "x"]),
        (ToolFormat::Glm, &node, r#"{"next": {"z": "a"}}"#, &[r#"{"next": {"z": 1}}"#]),
        (ToolFormat::Gemma4, &node, "{next:{z:'a'},z:''}", &["{next:{z:1}}", "{z:'',next:{}}", "{y:1}"]),
        (ToolFormat::Gemma4, &code, "'1/a'", &["'1/d'"]),
        (ToolFormat::Gemma4, &level, "'low'", &["low"]),
        (ToolFormat::Gemma4, &list, "['a','b']", &["[]", "['a','b','c']"]),
        (ToolFormat::Gemma4, &json!({}), "{a:[1,null,'b'],c:{}}", &["{a}"]),
        (ToolFormat::Gemma4, &json!({ "type": "string", "format": "date" }), "\"2024-01-02\"", &["'soon'"]),
        (ToolFormat::Pythonic, &json!({ "type": ["boolean", "null"] }), "None", &["1"]),
        (ToolFormat::Pythonic, &json!({ "type": "string" }), r"'it\'s'", &["'it's'", "a"]),
    ] {
        let schema = json!({ "properties": { "v": part }, "required": ["v"], "$defs": { "node": node } });
        let (grammar, unenforced) =
            written_in(format, &Format::Text, &tools(ToolChoice::Required, true, schema)).unwrap();
        let call = |value: &str| match format {
            ToolFormat::Glm => format!("<tool_call>f<arg_key>v</arg_key><arg_value>{value}</arg_value></tool_call>"),
            ToolFormat::Gemma4 => format!("<|tool_call>call:f{{v:{}}}<tool_call|>", value.replace('\'', "<|\"|>")),
            _ => format!("[f(v={value})]"),
        };
        assert!(unenforced.is_empty() && accepts(&grammar, &call(good)), "{good} {unenforced}\n{grammar}");
        assert!(!bad.iter().any(|value| accepts(&grammar, &call(value))), "{bad:?}\n{grammar}");
    }
}

#[test]
fn what_a_form_of_keys_and_values_cannot_follow_is_listed_or_refused() {
    let of =
        |strict, schema| written_in(ToolFormat::QwenXml, &Format::Text, &tools(ToolChoice::Required, strict, schema));
    let dated = json!({ "properties": { "day": { "type": "string", "format": "date" } } });
    assert_eq!(of(true, dated).unwrap().1, "tools/f#/properties/day");
    let either = json!({ "anyOf": [{ "required": ["a"] }, { "required": ["b"] }] });
    for (schema, pointer) in [(either, "#/anyOf"), (json!({ "properties": { "a>": {} } }), "#/properties/a>")] {
        assert_eq!(of(false, schema.clone()).unwrap().1, format!("tools/f{pointer}"));
        assert!(of(true, schema).unwrap_err().message.contains(&format!("{pointer} cannot be followed")));
    }
}

#[test]
fn every_field_type_of_pydantic_and_zod_can_be_an_argument_in_any_notation() {
    for field in field_types() {
        let tools = tools(ToolChoice::Required, false, field["schema"].clone());
        let compiles =
            |format| !written_in(format, &Format::Text, &tools).unwrap().1.split(", ").any(|entry| entry == "tools/f#");
        for format in [ToolFormat::QwenXml, ToolFormat::Gemma4] {
            assert!(compiles(format) || !compiles(ToolFormat::Hermes), "{format:?} {field}");
        }
    }
}

/// Whatever a grammar lets a model say, the parser reads as what was asked for.
#[test]
fn any_walk_through_a_grammar_of_calls_parses_to_calls_and_can_be_resumed() {
    let (mut random, compiler) = (fastrand::Rng::with_seed(6), compiler());
    let schema = json!({ "properties": { "a": { "type": "string", "maxLength": 9 }, "b": { "items": flag(), "type": "array" } }, "required": ["a"] });
    for &format in ToolFormat::ALL {
        for choice in [ToolChoice::Required, ToolChoice::Named("f".into())] {
            let tools = tools(choice, false, schema.clone());
            let output_format = OutputFormat::new(format, ReasoningState::Possible);
            let grammar = grammar(&Format::Text, &tools, format, ReasoningState::Closed).unwrap().unwrap();
            for _ in 0..10 {
                let (mut constraint, mut said) = (compiler.start(&grammar, &[]).unwrap(), Vec::new());
                while let Some(token) = random.choice(allowed(&mut constraint)).filter(|&token| token != END) {
                    constraint.advance(token).unwrap();
                    said.push(token);
                    if random.u8(..40) == 0 {
                        assert_eq!(allowed(&mut compiler.start(&grammar, &said).unwrap()), allowed(&mut constraint));
                    }
                }
                let text = String::from_utf8(said.iter().map(|&token| u8::try_from(token).unwrap()).collect()).unwrap();
                let (mut parser, mut answer) =
                    (Parser::new(&tools, &Format::Text, output_format).unwrap(), Choice::default());
                parser.push(Delta::new(Part::Text, &text)).into_iter().for_each(|delta| answer.add(delta));
                assert_eq!(parser.finish(FinishReason::Stop), (Vec::new(), FinishReason::ToolCalls), "{text}");
                for Delta { part, text: arguments, .. } in answer.blocks {
                    let (Part::Arguments(call), arguments) = (part, serde_json::from_str::<Value>(&arguments).unwrap())
                    else {
                        panic!("{text}")
                    };
                    assert!(
                        if call.name == "f" {
                            arguments["a"].as_str().is_some_and(|text| text.chars().count() <= 9)
                                && arguments["b"].as_array().into_iter().flatten().all(|flag| flag["on"].is_boolean())
                        } else {
                            arguments == json!({}) && tools.choice == ToolChoice::Required
                        },
                        "{text}"
                    );
                }
            }
        }
    }
}

/// Qwen, for one, has each of these as a token of its own.
#[test]
fn a_model_may_write_a_mark_with_its_own_token_or_spell_it_out() {
    let marks = ["<tool_call>", "</tool_call>", "<think>", "</think>"];
    let bytes = (0..=255).map(|byte| Arc::from([byte])).chain([Arc::default()]);
    let tokens = bytes.chain(marks.map(|mark| Arc::from(mark.as_bytes()))).collect();
    let compiler = Compiler::new(&TokenBytes { tokens, end_tokens: vec![END] }).unwrap();
    let answer =
        ["<think>", "Hm", "</think>", "\n", "<tool_call>", r#"{"name": "g", "arguments": {}}"#, "</tool_call>"];
    for choice in [ToolChoice::Required, ToolChoice::Named("g".into()), ToolChoice::Auto] {
        let tools = tools(choice, true, flag());
        let grammar = grammar(&Format::Text, &tools, ToolFormat::Hermes, ReasoningState::Possible).unwrap().unwrap();
        assert!(accepts(&grammar, &answer.concat()));
        let own_tokens = answer.iter().flat_map(|piece| match marks.iter().position(|mark| mark == piece) {
            Some(index) => vec![END + 1 + index as u32],
            None => piece.bytes().map(u32::from).collect(),
        });
        let mut constraint = compiler.start(&grammar, &[]).unwrap();
        for token in own_tokens {
            assert!(allowed(&mut constraint).contains(&token), "{token}");
            constraint.advance(token).unwrap();
        }
        assert!(allowed(&mut constraint).contains(&END));
    }
}

fn of_pattern(pattern: Pattern, reasoning_state: ReasoningState) -> Result<Arc<str>, ApiError> {
    grammar(&Format::Pattern(pattern), &Tools::default(), ToolFormat::Hermes, reasoning_state).map(Option::unwrap)
}

#[test]
fn the_whole_answer_matches_its_regex_choice_or_grammar() {
    let choice = ["a", "ab", "", "\"é\n\x7f"].map(String::from).into();
    let sums = "# Sums.\nroot ::= term (ws \"+\" ws term)*\nterm ::=\n  [0-9]{1, 2} | \"(\" root \")\"\nws ::= | \" \"";
    let escapes = r#"root ::= [^\]\x61-c-] [a\-z] "\"\u00e9#" . ("x" |)"#;
    let lark = "start: WORD (\",\" WORD)*\nWORD: /[a-z]+/ // a word";
    for (pattern, matches, others) in [
        (Pattern::Regex(r"^\d{2}/[a-c]+$".into()), &["12/abc"][..], &["12/", "12/abd", "١٢/a"][..]),
        (Pattern::Regex("a*|b\n".into()), &["", "aa", "b\n"], &["b"]),
        (Pattern::Choice(choice), &["a", "ab", "", "\"é\n\x7f"], &["b", "aa"]),
        (Pattern::Grammar(sums.into()), &["1", "(1 + 23)+((4))"], &["", "123", "(1", "1  + 2"]),
        (Pattern::Grammar(escapes.into()), &["d-\"é#\n", "[z\"é#.x"], &["b-\"é#.", "--\"é#.", "]a\"é#.", "db\"é#."]),
        (Pattern::Grammar(r#"root ::= [a-z]+ "s""#.into()), &["cats", "ss"], &["cat"]),
        (Pattern::Grammar(lark.into()), &["a,bc"], &["a,", "A"]),
    ] {
        let grammar = of_pattern(pattern, ReasoningState::Possible).unwrap();
        for before in ["", "<think>Hm</think>"] {
            assert!(matches.iter().all(|text| accepts(&grammar, &format!("{before}{text}"))), "{grammar}");
            assert!(!others.iter().any(|text| accepts(&grammar, &format!("{before}{text}"))), "{grammar}");
        }
    }
}

#[test]
fn a_pattern_that_cannot_be_enforced_is_refused_with_its_cause() {
    let many_rules: String = (0..2_001).map(|index| format!("r{index} ::= r{}\n", index + 1)).collect();
    for (pattern, cause) in [
        (Pattern::Regex("(?=a)".into()), "look-around"),
        (Pattern::Regex("a".repeat(70_000)), "64 KiB"),
        (Pattern::Grammar("top ::= \"a\"".into()), "no rule `root`"),
        (Pattern::Grammar("root ::= item".into()), "no rule `item`"),
        (Pattern::Grammar("root ::= \"a".into()), "ends within a string"),
        (Pattern::Grammar("root ::= <think>".into()), "unexpected `<`"),
        (Pattern::Grammar(many_rules), "2000 rules"),
        (Pattern::Grammar("start: \"a\" }\nmore: %lark { start: \"b\"".into()), "the grammar cannot be enforced"),
    ] {
        let error = of_pattern(pattern, ReasoningState::Closed).unwrap_err();
        assert!(error.kind.status() == 400 && error.message.contains(cause), "{error}");
    }
}
