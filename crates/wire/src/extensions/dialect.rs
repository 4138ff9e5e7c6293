//! Putting a request into the words of the engine that is to render it, since each ignores the others' fields.

use aloft_types::EngineKind::{self, LlamaServer, Sglang, Vllm};
use aloft_types::{ApiError, Format, Pattern};
use serde_json::{Value, json};

use super::reasoning::Reasoning;
use super::{constraint, support, template};
use crate::field::Field;
use crate::{Endpoint, settings};

/// A field, and an engine's own name for it.
const SYNONYMS: [(&str, EngineKind, &str); 5] = [
    ("repeat_penalty", Vllm, "repetition_penalty"),
    ("repeat_penalty", Sglang, "repetition_penalty"),
    ("repetition_penalty", LlamaServer, "repeat_penalty"),
    ("no_stop_trim", Vllm, "include_stop_str_in_output"),
    ("include_stop_str_in_output", Sglang, "no_stop_trim"),
];

/// `body` is not a Responses or a Messages request. The client's own fields stay, for any version of the engine that reads them.
pub fn reword(engine: EngineKind, endpoint: Endpoint, body: &mut Value) -> Result<(), ApiError> {
    support::check(Some(engine), endpoint, Field::root(body))?;
    if !endpoint.generates() {
        return Ok(());
    }
    for (key, _, own) in SYNONYMS.into_iter().filter(|&(_, speaker, _)| speaker == engine) {
        let value = body[key].clone();
        fill(body, own, value);
    }
    if body["n_predict"].is_u64() && body["max_completion_tokens"].is_null() {
        let cap = body["n_predict"].clone();
        fill(body, "max_tokens", cap);
    }
    if endpoint == Endpoint::Chat {
        if template::prefix_index(body).is_some() || body["continue_final_message"] == true {
            body["continue_final_message"] = true.into();
            body["add_generation_prompt"] = false.into();
        }
        reword_reasoning(engine, body)?;
    }
    reword_constraint(engine, endpoint, body)
}

/// Every engine hands `chat_template_kwargs` to the template, and llama-server reads nothing else.
fn reword_reasoning(engine: EngineKind, body: &mut Value) -> Result<(), ApiError> {
    let is_understood = match engine {
        Vllm => !body["thinking"].is_object() && !body["reasoning"].is_object(),
        Sglang => !body["thinking"].is_object(),
        LlamaServer => false,
    };
    if is_understood {
        return Ok(());
    }
    let root = Field::root(body);
    let Reasoning { thinking: Some(thinking), effort } = Reasoning::of_chat(root)? else { return Ok(()) };
    root.optional("chat_template_kwargs", |arguments| arguments.object().map(drop))?;
    let arguments = &mut body["chat_template_kwargs"];
    fill(arguments, "enable_thinking", thinking.into());
    fill(arguments, "reasoning_effort", effort.into());
    Ok(())
}

fn reword_constraint(engine: EngineKind, endpoint: Endpoint, body: &mut Value) -> Result<(), ApiError> {
    let own_keys: &[&str] = match engine {
        Vllm => &["structured_outputs"],
        Sglang => &["regex", "ebnf"],
        LlamaServer => &["grammar", "json_schema"],
    };
    let foreign = constraint::keys_in(body).find(|key| !own_keys.contains(key));
    let bare = (engine != LlamaServer && constraint::has_bare_schema(body)).then_some("response_format");
    let Some(key) = foreign.or(bare) else { return Ok(()) };

    let root = Field::root(body);
    let standard = root.optional("response_format", |format| settings::format(format, true))?;
    match constraint::read(root, standard.unwrap_or_default())? {
        Format::Text => {}
        Format::Object => set_schema(engine, endpoint, json!({ "type": "object" }), body),
        Format::Schema { schema, .. } => set_schema(engine, endpoint, schema, body),
        Format::Pattern(pattern) => {
            let refusal = || root.get(key).unsupported("this model runs on llama-server, which takes no regex");
            let (own, value) = pattern_field(engine, pattern).ok_or_else(refusal)?;
            body[own] = value;
        }
    }
    Ok(())
}

fn pattern_field(engine: EngineKind, pattern: Pattern) -> Option<(&'static str, Value)> {
    Some(match (engine, pattern) {
        (Vllm, Pattern::Regex(regex)) => ("structured_outputs", json!({ "regex": regex })),
        (Vllm, Pattern::Choice(choices)) => ("structured_outputs", json!({ "choice": choices })),
        (Vllm, Pattern::Grammar(grammar)) => ("structured_outputs", json!({ "grammar": grammar })),
        (Sglang, Pattern::Regex(regex)) => ("regex", regex.into()),
        (Sglang, Pattern::Choice(choices)) => ("ebnf", choice_in_gbnf(&choices)),
        (Sglang, Pattern::Grammar(grammar)) => ("ebnf", grammar.into()),
        (LlamaServer, Pattern::Choice(choices)) => ("grammar", choice_in_gbnf(&choices)),
        (LlamaServer, Pattern::Grammar(grammar)) => ("grammar", grammar.into()),
        (LlamaServer, Pattern::Regex(_)) => return None,
    })
}

/// The schema's other spellings go, since an engine that reads two refuses the request.
fn set_schema(engine: EngineKind, endpoint: Endpoint, schema: Value, body: &mut Value) {
    if let Some(fields) = body.as_object_mut() {
        fields.retain(|key, _| key != "response_format" && !constraint::KEYS.contains(&key.as_str()));
    }
    if engine == LlamaServer && endpoint == Endpoint::Completions {
        body["json_schema"] = schema;
    } else {
        body["response_format"] =
            json!({ "type": "json_schema", "json_schema": { "name": "answer", "schema": schema } });
    }
}

fn choice_in_gbnf(choices: &[String]) -> Value {
    let literals: Vec<String> = choices.iter().map(|choice| json!(choice).to_string()).collect();
    format!("root ::= {}", literals.join(" | ")).into()
}

/// Sets a field that is absent. `object` may be null.
fn fill(object: &mut Value, key: &str, value: Value) {
    if !value.is_null() && object.get(key).is_none_or(Value::is_null) {
        object[key] = value;
    }
}
