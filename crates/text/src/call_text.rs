//! Writing calls in a model's form, for a template that does not.

use aloft_types::form::{CallForm, CallShape, Layout, NamedCall, Pairs, Values};
use serde_json::{Map, Value};

/// Each of `functions` has a `name` and `arguments`. A string stands for arguments that are JSON text already.
pub fn write(form: &CallForm, functions: &[&Value]) -> String {
    let Layout { before, call: shape, between, closer } = &form.layouts[0];
    let calls: Vec<String> = functions.iter().map(|function| call(shape, function)).collect();
    let opener = if form.is_bare { "" } else { form.opener };
    let calls = calls.join(&between.unwrap_or(&["\n"]).concat());
    format!("{opener}{}{calls}{}", before.concat(), closer.concat().trim_end())
}

fn call(shape: &CallShape, function: &Value) -> String {
    let (name, arguments) = (function["name"].as_str().unwrap_or_default(), &function["arguments"]);
    match shape {
        CallShape::Object(key) => format!("{}{}}}", CallShape::object_head(name, key), bare(arguments)),
        CallShape::Named(NamedCall { before_name, after_name, pairs, end, .. }) => {
            let arguments = match (pairs, arguments) {
                (Some(pairs), Value::Object(fields)) => fields_in(pairs, fields),
                _ => bare(arguments),
            };
            format!("{}{name}{}{arguments}{}", before_name.concat(), after_name.concat(), end.concat())
        }
    }
}

fn fields_in(pairs: &Pairs, fields: &Map<String, Value>) -> String {
    let pair = |(key, value): (&String, &Value)| {
        let after_key = pairs.after_string_key.filter(|_| value.is_string()).unwrap_or(pairs.after_key);
        format!("{}{key}{}{}", pairs.before_key.concat(), after_key.concat(), value_in(pairs, value))
    };
    fields.iter().map(pair).collect::<Vec<_>>().join(&pairs.between.concat())
}

fn value_in(pairs: &Pairs, value: &Value) -> String {
    match (pairs.values, value) {
        (Values::Tagged { padding, closer }, _) => format!("{padding}{}{padding}{closer}", bare(value)),
        (Values::Python, Value::Bool(true)) => "True".into(),
        (Values::Python, Value::Bool(false)) => "False".into(),
        (Values::Python, Value::Null) => "None".into(),
        (Values::Quoted(quote), Value::String(text)) => format!("{quote}{text}{quote}"),
        (Values::Quoted(_), Value::Object(fields)) => format!("{{{}}}", fields_in(pairs, fields)),
        (Values::Quoted(_), Value::Array(items)) => {
            format!("[{}]", items.iter().map(|item| value_in(pairs, item)).collect::<Vec<_>>().join(","))
        }
        _ => value.to_string(),
    }
}

fn bare(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}
