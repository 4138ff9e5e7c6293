//! Changing a few fields of a JSON object without parsing the rest, which may be large.

use std::borrow::Cow;
use std::fmt;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::{RawValue, to_raw_value};

/// The fields in their order, each with its value as text.
#[derive(Default)]
pub struct RawObject<'a>(Vec<(Key<'a>, Cow<'a, RawValue>)>);

#[derive(Serialize, Deserialize)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> RawObject<'a> {
    /// Empty unless `json` is an object.
    pub fn parse(json: &'a str) -> Self {
        serde_json::Deserializer::from_str(json).deserialize_map(Self::default()).unwrap_or_default()
    }

    /// `None` if it is absent, or of another type.
    pub fn get<'b, T: Deserialize<'b>>(&'b self, key: &str) -> Option<T> {
        serde_json::from_str(self.0.iter().rfind(|(own, _)| own.0 == key)?.1.get()).ok()
    }

    pub fn set(&mut self, key: &'a str, value: impl Serialize) {
        let place = self.0.iter().position(|(own, _)| own.0 == key).unwrap_or(self.0.len());
        self.0.retain(|(own, _)| own.0 != key);
        self.0.insert(place, (Key(key.into()), Cow::Owned(to_raw_value(&value).expect("a value's keys are strings"))));
    }

    /// It is one line, as a batch's output needs. In JSON, a bare line break can only be white space.
    pub fn text(&self) -> String {
        let mut json = Vec::with_capacity(self.0.iter().map(|(key, value)| key.0.len() + value.get().len() + 5).sum());
        let fields = self.0.iter().map(|(key, value)| (key, value));
        serde_json::Serializer::new(&mut json).collect_map(fields).expect("the keys are strings");
        json.retain(|byte| !matches!(byte, b'\n' | b'\r'));
        String::from_utf8(json).expect("JSON is UTF-8")
    }
}

impl<'a> Visitor<'a> for RawObject<'a> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut fields: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = fields.next_entry()? {
            self.0.push((key, Cow::Borrowed(value)));
        }
        Ok(self)
    }
}
