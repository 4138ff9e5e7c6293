//! Which types of JSON value a schema allows, for the forms of call that do not show a value's type.

use serde_json::Value;

/// Of one schema, for one argument. Past these, a part is taken to allow every type.
const MAX_VISITED_PARTS: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct JsonTypes(u8);

impl JsonTypes {
    pub const ALL: Self = Self(127);
    pub const STRING: Self = Self(1);
    const NULL: Self = Self(2);
    const BOOLEAN: Self = Self(4);
    const INTEGER: Self = Self(8);
    const FRACTION: Self = Self(16);
    const ARRAY: Self = Self(32);
    const OBJECT: Self = Self(64);

    /// Those of the property `key` in an object that follows `schema`.
    pub fn of_property(schema: &Value, key: &str) -> Self {
        Search { root: schema, parts_left: MAX_VISITED_PARTS }.types(schema, Some(key))
    }

    pub fn has_string(self) -> bool {
        self.0 & Self::STRING.0 != 0
    }

    pub fn allows(self, value: &Value) -> bool {
        self.0 & Self::of_value(value).0 != 0
    }

    fn of_value(value: &Value) -> Self {
        match value {
            Value::Null => Self::NULL,
            Value::Bool(_) => Self::BOOLEAN,
            Value::Number(number) if number.as_f64().is_some_and(|number| number.fract() == 0.0) => Self::INTEGER,
            Value::Number(_) => Self::FRACTION,
            Value::String(_) => Self::STRING,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }

    fn of_name(name: &Value) -> Self {
        match name.as_str().unwrap_or_default() {
            "null" => Self::NULL,
            "boolean" => Self::BOOLEAN,
            "integer" => Self::INTEGER,
            "number" => Self::union([Self::INTEGER, Self::FRACTION]),
            "string" => Self::STRING,
            "array" => Self::ARRAY,
            "object" => Self::OBJECT,
            _ => Self::ALL,
        }
    }

    fn union(all: impl IntoIterator<Item = Self>) -> Self {
        Self(all.into_iter().fold(0, |bits, types| bits | types.0))
    }
}

struct Search<'a> {
    root: &'a Value,
    parts_left: usize,
}

impl Search<'_> {
    /// Those of `part` itself, or of its property `key`.
    fn types(&mut self, part: &Value, key: Option<&str>) -> JsonTypes {
        let Some(parts_left) = self.parts_left.checked_sub(1).filter(|_| part.is_object()) else {
            return JsonTypes::ALL;
        };
        self.parts_left = parts_left;
        let mut demands = match key {
            Some(key) => vec![self.types(part["properties"].get(key).unwrap_or(&part["additionalProperties"]), None)],
            None => own_demands(part),
        };
        let target = part["$ref"].as_str().and_then(|reference| self.root.pointer(reference.strip_prefix('#')?));
        for other in target.into_iter().chain(part["allOf"].as_array().into_iter().flatten()) {
            demands.push(self.types(other, key));
        }
        for branches in ["anyOf", "oneOf"].into_iter().filter_map(|keyword| part[keyword].as_array()) {
            demands.push(JsonTypes::union(branches.iter().map(|branch| self.types(branch, key))));
        }
        let types = JsonTypes(demands.into_iter().fold(JsonTypes::ALL.0, |bits, types| bits & types.0));
        if key.is_none() && part["nullable"] == true { JsonTypes::union([types, JsonTypes::NULL]) } else { types }
    }
}

fn own_demands(part: &Value) -> Vec<JsonTypes> {
    let names = part["type"].as_array().map_or(std::slice::from_ref(&part["type"]), Vec::as_slice);
    let listed = part["enum"].as_array().map(|values| JsonTypes::union(values.iter().map(JsonTypes::of_value)));
    let named = JsonTypes::union(names.iter().map(JsonTypes::of_name));
    [Some(named), listed, part.get("const").map(JsonTypes::of_value)].into_iter().flatten().collect()
}
