//! Reading the tools that a request offers, and its choice among them.

use std::collections::HashSet;

use aloft_types::{ApiError, Tool, ToolChoice, Tools};
use serde_json::{Value, json};

use crate::field::Field;

const MAX_TOOLS: usize = 512;
pub const FUNCTIONS_ONLY: &str = "aloft has function tools only, which the client runs";
pub const NO_HOSTED_TOOLS: &str = "it demands a hosted tool, and aloft runs no tools itself";

#[derive(Default)]
pub enum Choice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
    Among {
        names: Vec<String>,
        is_required: bool,
    },
}

/// `schema_key` is where the format has the parameters.
pub fn tool(function: Field<'_>, schema_key: &str) -> Result<Tool, ApiError> {
    function.object()?;
    let name = function.get("name").string()?;
    if !Tool::is_name(&name) {
        let rule = format!("1 to {} letters, digits and any of `_-.:/`", Tool::MAX_NAME_BYTES);
        return Err(function.get("name").expected(rule));
    }
    let parameters = function.optional(schema_key, |schema| match &schema.object()?.get("type") {
        Some(kind) if *kind != "object" => Err(schema.get("type").expected("\"object\"")),
        _ => Ok(schema.value.clone()),
    })?;
    Ok(Tool {
        name,
        description: function.optional("description", |text| text.string())?.unwrap_or_default(),
        parameters: parameters.unwrap_or_else(|| json!({ "type": "object", "properties": {} })),
        strict: function.flag("strict")?,
    })
}

/// Tools that may not be called are left out, so that the model is not tempted.
pub fn offer(body: Field<'_>, mut offered: Vec<Tool>, choice: Choice, single: bool) -> Result<Tools, ApiError> {
    let mut names = HashSet::new();
    let list = body.get("tools");
    let chosen = body.get("tool_choice");
    if offered.len() > MAX_TOOLS {
        return Err(list.invalid(format!("may hold {MAX_TOOLS} tools, not {}", offered.len())));
    } else if let Some(twin) = offered.iter().find(|tool| !names.insert(tool.name.clone())) {
        return Err(list.invalid(format!("has two tools named `{}`", twin.name)));
    }
    let check = |name: &String| match names.contains(name) {
        true => Ok(()),
        false => Err(chosen.invalid(format!("names `{}`, which is not in `tools`", crate::field::shortened(name)))),
    };
    let choice = match choice {
        Choice::None => return Ok(Tools::default()),
        Choice::Auto => ToolChoice::Auto,
        Choice::Required => ToolChoice::Required,
        Choice::Named(name) => check(&name).map(|()| ToolChoice::Named(name))?,
        Choice::Among { names, is_required } => {
            names.iter().try_for_each(check)?;
            let names: HashSet<String> = names.into_iter().collect();
            offered.retain(|tool| names.contains(&tool.name));
            if is_required { ToolChoice::Required } else { ToolChoice::Auto }
        }
    };
    match choice {
        ToolChoice::Auto if offered.is_empty() => Ok(Tools::default()),
        _ if offered.is_empty() => Err(chosen.invalid("demands a call, but there are no `tools` that the client runs")),
        choice => Ok(Tools { offered, choice, single }),
    }
}

/// The tools of a chat completion.
pub fn openai(body: Field<'_>) -> Result<Tools, ApiError> {
    let function = |item: Field<'_>| match item.object()?.get("type").and_then(Value::as_str) {
        Some("function") | None => tool(item.get("function"), "parameters"),
        Some(_) => Err(item.get("type").unsupported(FUNCTIONS_ONLY)),
    };
    let name = |item: Field<'_>| match item.object()?.get("type").and_then(Value::as_str) {
        Some("function") => item.get("function").get("name").string().map(Some),
        Some(_) => Err(item.get("type").unsupported(FUNCTIONS_ONLY)),
        None => Err(item.get("type").expected("\"function\"")),
    };
    let choice = openai_choice(body, true, name)?;
    let offered = body.optional("tools", |tools| tools.list(function))?.unwrap_or_default();
    offer(body, offered, choice, is_single(body)?)
}

/// Chat completions nest each thing under its type's name, and Responses do not. `name` gives none for a hosted tool.
pub fn openai_choice(
    body: Field<'_>,
    is_nested: bool,
    name: impl Fn(Field<'_>) -> Result<Option<String>, ApiError>,
) -> Result<Choice, ApiError> {
    let choice = body.optional("tool_choice", |choice| match choice.value {
        Value::Object(_) if choice.value["type"] == "allowed_tools" => {
            let allowed = if is_nested { choice.get("allowed_tools") } else { choice };
            let mode = allowed.optional("mode", |mode| mode.one_of(&["auto", "required"]))?;
            let names = allowed.get("tools").list(&name)?.into_iter().flatten().collect();
            Ok(Choice::Among { names, is_required: mode == Some("required") })
        }
        Value::Object(_) => name(choice)?.map(Choice::Named).ok_or_else(|| choice.unsupported(NO_HOSTED_TOOLS)),
        _ => Ok(match choice.one_of(&["auto", "none", "required"])? {
            "auto" => Choice::Auto,
            "none" => Choice::None,
            _ => Choice::Required,
        }),
    })?;
    Ok(choice.unwrap_or_default())
}

pub fn is_single(body: Field<'_>) -> Result<bool, ApiError> {
    Ok(!body.flag_or("parallel_tool_calls", true)?)
}
