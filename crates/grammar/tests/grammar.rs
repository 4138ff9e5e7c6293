use std::sync::Arc;

use aloft_grammar::{Compiler, Constraint, Rules, write};
use aloft_text::Parser;
use aloft_types::protocol::TokenBytes;
use aloft_types::{
    ApiError, Choice, Delta, FinishReason, Format, Named, Part, ReasoningState, Tool, ToolChoice, ToolFormat, Tools,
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
    write(&Rules { format, tools, tool_format, reasoning_state, leading_space: false })
}

fn of_schema(schema: Value) -> Result<Arc<str>, ApiError> {
    grammar(&Format::Schema(schema), &Tools::default(), ToolFormat::Hermes, ReasoningState::Closed).map(Option::unwrap)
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
fn a_schema_that_cannot_be_enforced_is_refused_by_its_keyword() {
    let chain: serde_json::Map<_, _> =
        (0..3_000).map(|link| (format!("{link}"), json!({ "$ref": format!("#/$defs/{}", link + 1) }))).collect();
    for (schema, cause) in [
        (json!({ "type": "array", "uniqueItems": true }), "uniqueItems"),
        (json!({ "properties": { "a": { "not": {} } }, "x-guidance": { "lenient": true } }), "not"),
        (json!({ "oneOf": [{ "type": "number" }, { "type": "integer" }] }), "`oneOf`"),
        (json!({ "type": "string", "format": "colour" }), "`format`"),
        (json!({ "type": "string", "pattern": "(?=a)b" }), "`pattern`"),
        (json!({ "enum": [1_234_567_890_123_456_789_u64] }), "`enum`"),
        (json!({ "type": "integer", "minimum": 2, "maximum": 1 }), "minimum"),
        (json!({ "type": "text" }), "type"),
        (json!({ "$ref": "http://127.0.0.1:9/schema.json" }), "127.0.0.1"),
        (json!({ "$ref": "#/$defs/0", "$defs": chain }), "3000"),
        (json!({ "description": "a".repeat(200_000) }), "128 KiB"),
    ] {
        let error = of_schema(schema).unwrap_err();
        assert!(error.kind.status() == 400 && error.message.contains(cause), "{cause}: {error}");
        assert!(!error.message.contains("%json") && !error.message.contains("x-guidance"), "{error}");
        assert_eq!(error.param.unwrap(), "response_format");
    }
}

#[test]
fn a_tool_that_is_not_strict_keeps_what_can_be_enforced() {
    let schema = json!({ "properties": { "a": { "type": "array", "uniqueItems": true, "items": { "pattern": "(?!a)" } } }, "required": ["a"] });
    let of = |choice, strict| {
        grammar(&Format::Text, &tools(choice, strict, schema.clone()), ToolFormat::Llama3, ReasoningState::Closed)
    };
    assert_eq!(of(ToolChoice::Auto, false), Ok(None));
    assert!(of(ToolChoice::Auto, true).unwrap_err().message.contains("the tool `f` cannot be enforced"));
    let lenient = of(ToolChoice::Required, false).unwrap().unwrap();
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
    ] {
        let grammar = grammar(&Format::Text, &tools, format, ReasoningState::Possible).unwrap().unwrap();
        for before in ["", "Let me see. ", &format!("<think>{} or not?</think>\n\n", format.opener())] {
            assert!(
                accepts(&grammar, &format!("{before}{call}")) && accepts(&grammar, &format!("{before}No.")),
                "{before}{call}"
            );
            assert!(!accepts(&grammar, &format!("{before}{}", call.replace("true", "7"))), "{before}{call}");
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
            let grammar = grammar(&Format::Text, &tools, format, ReasoningState::Closed).unwrap().unwrap();
            for _ in 0..40 {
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
                    (Parser::new(&tools, format, &Format::Text, ReasoningState::Closed).unwrap(), Choice::default());
                parser.push(Delta::new(Part::Text, &text)).into_iter().for_each(|delta| answer.add(delta));
                assert_eq!(parser.finish(FinishReason::Stop), (Vec::new(), FinishReason::ToolCalls), "{text}");
                for Delta { part, text: arguments, .. } in answer.blocks {
                    let (Part::Arguments(call), arguments) = (part, serde_json::from_str::<Value>(&arguments).unwrap())
                    else {
                        panic!("{text}")
                    };
                    assert!(
                        if call.name == "f" {
                            arguments["a"].is_string()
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
