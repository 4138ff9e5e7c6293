//! Finding the JSON schemas in a request that an engine renders.

use serde_json::Value;

/// The schema of a request's answer, or of a tool's arguments.
pub struct Schema<'a> {
    /// `None` for the answer's.
    pub tool: Option<String>,
    pub value: &'a mut Value,
    pub strict: bool,
    /// The request asks that the answer be held to it. It does not where the model is free to call tools that are not strict.
    pub is_binding: bool,
}

pub fn has_any(body: &Value) -> bool {
    body["tools"][0].is_object() || body["response_format"]["json_schema"].is_object()
}

pub fn of(body: &mut Value) -> Vec<Schema<'_>> {
    let choice = body["tool_choice"].clone();
    let has_strict = body["tools"].as_array().into_iter().flatten().any(|tool| tool["function"]["strict"] == true);
    let binds_calls = has_strict || !(choice.is_null() || choice == "auto");
    let mut schemas = Vec::new();
    for (key, value) in body.as_object_mut().into_iter().flatten() {
        match (key.as_str(), value) {
            ("response_format", format) => {
                schemas.extend(format.get_mut("json_schema").and_then(|holder| held(holder, "schema", None, true)));
            }
            ("tools", Value::Array(tools)) if choice != "none" => {
                for function in tools.iter_mut().filter_map(|tool| tool.get_mut("function")) {
                    let name = function["name"].as_str().unwrap_or_default().to_owned();
                    schemas.extend(held(function, "parameters", Some(name), binds_calls));
                }
            }
            _ => {}
        }
    }
    schemas
}

fn held<'a>(holder: &'a mut Value, key: &str, tool: Option<String>, is_binding: bool) -> Option<Schema<'a>> {
    let strict = holder["strict"] == true;
    let value = holder.get_mut(key).filter(|schema| schema.is_object())?;
    Some(Schema { tool, value, strict, is_binding })
}
