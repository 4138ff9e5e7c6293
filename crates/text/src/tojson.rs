//! The `tojson` filter as transformers defines it, which is Python's `json.dumps`. Models were trained
//! on that text: keys in their own order, a space after each separator, and no HTML escapes.

use std::fmt::Write;

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind};
use serde_json::Value;

const MAX_INDENT: usize = 16;

pub fn tojson(value: &minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|indent| indent.min(MAX_INDENT));
    let separators = options.get::<Option<Vec<String>>>("separators")?.and_then(|pair| pair.try_into().ok());
    let [comma, colon] = separators.unwrap_or([if indent.is_some() { "," } else { ", " }, ": "].map(String::from));
    let mut value =
        serde_json::to_value(value).map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    let ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    options.assert_all_used()?;

    let mut text = String::new();
    Style { indent, comma, colon }.write(&value, 0, &mut text);
    Ok(if ascii { escape_non_ascii(&text) } else { text })
}

/// With no options.
pub fn dumps(value: &Value) -> String {
    let mut text = String::new();
    Style { indent: None, comma: ", ".into(), colon: ": ".into() }.write(value, 0, &mut text);
    text
}

struct Style {
    indent: Option<usize>,
    comma: String,
    colon: String,
}

impl Style {
    fn write(&self, value: &Value, depth: usize, text: &mut String) {
        let (brackets, items): (_, Vec<(Option<&String>, &Value)>) = match value {
            Value::Array(items) if !items.is_empty() => (['[', ']'], items.iter().map(|item| (None, item)).collect()),
            Value::Object(fields) if !fields.is_empty() => {
                (['{', '}'], fields.iter().map(|(key, item)| (Some(key), item)).collect())
            }
            Value::Number(number) if number.is_f64() => return text.extend(number.as_f64().map(python_float)),
            _ => return text.push_str(&value.to_string()),
        };
        text.push(brackets[0]);
        for (index, (key, item)) in items.into_iter().enumerate() {
            if index > 0 {
                text.push_str(&self.comma);
            }
            self.new_line(depth + 1, text);
            if let Some(key) = key {
                text.extend([&Value::from(key.as_str()).to_string(), &self.colon].map(String::as_str));
            }
            self.write(item, depth + 1, text);
        }
        self.new_line(depth, text);
        text.push(brackets[1]);
    }

    fn new_line(&self, depth: usize, text: &mut String) {
        if let Some(indent) = self.indent {
            text.push('\n');
            text.push_str(&" ".repeat(indent * depth));
        }
    }
}

/// Rust's `{:?}` and Python's `repr` differ only in how they write an exponent.
fn python_float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

fn escape_non_ascii(text: &str) -> String {
    text.encode_utf16().fold(String::new(), |mut escaped, unit| {
        match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => escaped.push(byte.into()),
            _ => _ = write!(escaped, "\\u{unit:04x}"),
        }
        escaped
    })
}
