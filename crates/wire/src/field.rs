//! Reading a JSON body so that every complaint names its field.

use std::fmt::Display;
use std::ops::RangeInclusive;

use aloft_types::{ApiError, ErrorKind};
use serde_json::{Map, Value};

/// The most of a client's own text that an error repeats.
const QUOTED_CHARACTERS: usize = 64;

/// Nesting deeper than 128 levels is refused.
pub fn parse(body: &[u8]) -> Result<Value, ApiError> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let value: Value = serde_json::from_slice(body).map_err(|error| {
        // Tracking the path is slower, so it is done only to explain a failure.
        let tracked = serde_path_to_error::deserialize::<_, Value>(&mut serde_json::Deserializer::from_slice(body));
        let path = tracked.err().map(|error| error.path().to_string()).filter(|path| !path.starts_with(['.', '?']));
        let param = path.map(|path| shortened(path.trim_end_matches(".?")));
        let place = param.as_ref().map(|param| format!(" in `{param}`")).unwrap_or_default();
        ApiError {
            param,
            ..ApiError::new(ErrorKind::InvalidJson, format!("the body is not valid JSON{place}: {error}"))
        }
    })?;
    if value.is_object() {
        Ok(value)
    } else {
        Err(ApiError::new(ErrorKind::InvalidJson, "the body must be a JSON object"))
    }
}

pub fn shortened(text: &str) -> String {
    match text.char_indices().nth(QUOTED_CHARACTERS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// A value and the path to it. A field that is absent is the same as one that is null.
#[derive(Clone, Copy)]
pub struct Field<'a> {
    pub value: &'a Value,
    parent: Option<(&'a Field<'a>, Step<'a>)>,
}

#[derive(Clone, Copy)]
enum Step<'a> {
    Key(&'a str),
    Index(usize),
}

impl<'a> Field<'a> {
    pub fn root(value: &'a Value) -> Self {
        Self { value, parent: None }
    }

    pub fn get(&'a self, key: &'a str) -> Self {
        Self { value: &self.value[key], parent: Some((self, Step::Key(key))) }
    }

    /// Reads the field `key`, unless it is null.
    pub fn optional<T>(
        &self,
        key: &str,
        read: impl FnOnce(Field<'_>) -> Result<T, ApiError>,
    ) -> Result<Option<T>, ApiError> {
        let field = self.get(key);
        (!field.value.is_null()).then(|| read(field)).transpose()
    }

    /// The field `key`, or false where it is null.
    pub fn flag(&self, key: &str) -> Result<bool, ApiError> {
        self.flag_or(key, false)
    }

    pub fn flag_or(&self, key: &str, default: bool) -> Result<bool, ApiError> {
        let field = self.get(key);
        field
            .value
            .as_bool()
            .or(field.value.is_null().then_some(default))
            .ok_or_else(|| field.expected("true or false"))
    }

    pub fn string(self) -> Result<String, ApiError> {
        self.value.as_str().map(str::to_owned).ok_or_else(|| self.expected("a string"))
    }

    pub fn one_of(self, words: &[&'static str]) -> Result<&'static str, ApiError> {
        let word = words.iter().copied().find(|&word| self.value == word);
        word.ok_or_else(|| self.expected(format!("one of: {}", words.join(", "))))
    }

    /// Refuses the field `key`, unless it asks for nothing.
    pub fn refuse(&self, key: &str, reason: &str) -> Result<(), ApiError> {
        let field = self.get(key);
        if field.is_blank() { Ok(()) } else { Err(field.unsupported(reason)) }
    }

    pub fn is_blank(self) -> bool {
        let value = self.value;
        value.is_null() || *value == false || *value == 0 || value == "" || value.as_array().is_some_and(Vec::is_empty)
    }

    /// A string, or a list of parts that each have their text under `text`, or `refusal`. They are joined by
    /// newlines, as vLLM joins them.
    pub fn text(self) -> Result<String, ApiError> {
        match self.value {
            Value::String(text) => Ok(text.clone()),
            Value::Array(_) => Ok(self.list(|part| part.text_part())?.join("\n")),
            _ => Err(self.expected("a string or a list of text parts")),
        }
    }

    pub fn text_part(self) -> Result<String, ApiError> {
        match self.object()?.get("type").and_then(Value::as_str) {
            Some("text" | "input_text" | "output_text" | "reasoning_text" | "summary_text") => {
                self.get("text").string()
            }
            Some("refusal") => self.get("refusal").string(),
            Some(_) => Err(self.unsupported("this model reads text parts only, not images, audio or files")),
            None => Err(self.get("type").expected("\"text\"")),
        }
    }

    pub fn object(self) -> Result<&'a Map<String, Value>, ApiError> {
        self.value.as_object().ok_or_else(|| self.expected("an object"))
    }

    pub fn list<T>(self, read: impl Fn(Field<'_>) -> Result<T, ApiError>) -> Result<Vec<T>, ApiError> {
        let items = self.value.as_array().ok_or_else(|| self.expected("a list"))?;
        let item = |(index, value)| read(Field { value, parent: Some((&self, Step::Index(index))) });
        items.iter().enumerate().map(item).collect()
    }

    pub fn number(self, range: RangeInclusive<f64>) -> Result<f32, ApiError> {
        let number = self.value.as_f64().filter(|number| range.contains(number));
        number
            .map(|number| number as f32)
            .ok_or_else(|| self.expected(format!("a number from {} to {}", range.start(), range.end())))
    }

    /// Takes `3.0` for 3, since some languages have only floats.
    pub fn integer<T: TryFrom<i128> + PartialOrd + Display>(self, range: RangeInclusive<T>) -> Result<T, ApiError> {
        let whole_float = || self.value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i128);
        let whole = self.value.as_number().and_then(|number| number.as_i128()).or_else(whole_float);
        let integer = whole.and_then(|whole| T::try_from(whole).ok()).filter(|integer| range.contains(integer));
        integer.ok_or_else(|| self.expected(format!("a whole number from {} to {}", range.start(), range.end())))
    }

    pub fn expected(self, what: impl Display) -> ApiError {
        match self.value {
            Value::Null => self.invalid(format!("is required, and must be {what}")),
            Value::Array(items) if items.is_empty() => self.invalid(format!("must be {what}, not an empty list")),
            Value::Array(_) => self.invalid(format!("must be {what}, not a list")),
            Value::Object(_) => self.invalid(format!("must be {what}, not an object")),
            scalar => self.invalid(format!("must be {what}, not {}", shortened(&scalar.to_string()))),
        }
    }

    pub fn invalid(self, complaint: impl Display) -> ApiError {
        let path = self.path();
        ApiError::invalid(&path, format!("`{path}` {complaint}"))
    }

    pub fn unsupported(self, reason: &str) -> ApiError {
        ApiError { kind: ErrorKind::Unsupported, ..self.invalid(format!("is not supported: {reason}")) }
    }

    fn path(self) -> String {
        match self.parent {
            None => String::new(),
            Some((parent, Step::Index(index))) => format!("{}[{index}]", parent.path()),
            Some((Field { parent: None, .. }, Step::Key(key))) => shortened(key),
            Some((parent, Step::Key(key))) => format!("{}.{}", parent.path(), shortened(key)),
        }
    }
}
