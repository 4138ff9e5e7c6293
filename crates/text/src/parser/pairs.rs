//! Turning arguments that are written as keys and values into a JSON object, as they come.

use aloft_types::JsonTypes;
use aloft_types::form::{Pairs, Values};
use serde_json::Value;
use serde_json::value::RawValue;

use super::cursor::{Cursor, Miss, found, length_before, starts_with};
use super::literal::{self, LiteralScan};

pub struct PairReader<'a> {
    pairs: &'static Pairs,
    /// The tool's. It is null for a tool that was not offered.
    schema: &'a Value,
    place: Place,
    has_key: bool,
    /// What is known of the current value.
    types: JsonTypes,
    /// It is a literal, in which a string has quotes.
    is_literal: bool,
    /// Its text so far, where it cannot be passed on until it is whole.
    value: String,
    json: String,
}

enum Place {
    BeforeKey,
    BeforeValue,
    /// Within text that runs up to `closer`, less any `padding` before that.
    Text {
        padding: &'static str,
        closer: &'static str,
        is_string: bool,
    },
    Literal(LiteralScan),
    End,
}

impl<'a> PairReader<'a> {
    pub fn new(pairs: &'static Pairs, schema: &'a Value) -> Self {
        let (value, json) = Default::default();
        let (place, types) = (Place::BeforeKey, JsonTypes::ALL);
        Self { pairs, schema, place, has_key: false, types, is_literal: false, value, json }
    }

    /// Takes what it can from `held`. Returns more of the object, and whether that is all of it.
    pub fn read(&mut self, held: &mut String) -> (String, bool) {
        while let Some(place) = self.step(held) {
            self.place = place;
        }
        (std::mem::take(&mut self.json), matches!(self.place, Place::End))
    }

    /// The rest of the object, where the answer ends within it. One that `is_cut_short` is left unfinished.
    pub fn finish(mut self, held: &str, is_cut_short: bool) -> String {
        match self.place {
            _ if is_cut_short => return self.json,
            Place::Text { is_string: true, padding, .. } => {
                self.json += &escaped(held.strip_suffix(padding).unwrap_or(held));
                self.json.push('"');
            }
            Place::BeforeValue | Place::Text { .. } | Place::Literal(_) => {
                self.value += held;
                self.write_value();
            }
            Place::BeforeKey | Place::End => {}
        }
        self.close();
        self.json
    }

    /// The next place, or `None` to wait for more text.
    fn step(&mut self, held: &mut String) -> Option<Place> {
        match &mut self.place {
            Place::BeforeKey => self.key(held),
            Place::BeforeValue => self.open_value(held),
            &mut Place::Text { padding, closer, is_string } => {
                let (length, is_whole) = length_before(held, closer);
                let text = held[..length].strip_suffix(padding).unwrap_or(&held[..length]);
                match is_string {
                    true => self.json += &escaped(text),
                    false => self.value += text,
                }
                held.drain(..if is_whole { length + closer.len() } else { text.len() });
                is_whole.then(|| if is_string { self.close_string() } else { self.write_value() })
            }
            Place::Literal(scan) => {
                let (length, is_whole) = scan.length_in(held, self.pairs.values);
                self.value.extend(held.drain(..length));
                if let (true, Values::Tagged { closer, .. }) = (is_whole, self.pairs.values) {
                    held.drain(..closer.len());
                }
                is_whole.then(|| self.write_value())
            }
            Place::End => None,
        }
    }

    fn key(&mut self, held: &mut String) -> Option<Place> {
        let mut cursor = Cursor { rest: held };
        let key = cursor.optional(self.pairs.between).and_then(|_| read_key(&mut cursor, self.pairs));
        let Some((key, is_string)) = found(key)? else { return Some(self.close()) };
        self.types = JsonTypes::of_property(self.schema, key);
        self.is_literal = is_string == Some(false) || !matches!(self.pairs.values, Values::Tagged { .. });
        if is_string == Some(true) && self.types.has_string() {
            self.types = JsonTypes::STRING;
        }
        let lead = if std::mem::replace(&mut self.has_key, true) { ", " } else { "{" };
        self.json += &format!("{lead}{}: ", Value::from(key));
        held.drain(..held.len() - cursor.rest.len());
        Some(Place::BeforeValue)
    }

    fn open_value(&mut self, held: &mut String) -> Option<Place> {
        let (padding, closer, is_string) = match self.pairs.values {
            Values::Tagged { padding, closer } if self.types.has_string() => {
                if starts_with(held, padding)? {
                    held.drain(..padding.len());
                }
                (padding, closer, self.types == JsonTypes::STRING && !self.is_literal)
            }
            Values::Quoted(quote) if self.types.has_string() && starts_with(held, quote)? => {
                held.drain(..quote.len());
                ("", quote, true)
            }
            _ => return Some(Place::Literal(LiteralScan::default())),
        };
        if is_string {
            self.json.push('"');
        }
        Some(Place::Text { padding, closer, is_string })
    }

    fn close_string(&mut self) -> Place {
        self.json.push('"');
        Place::BeforeKey
    }

    /// The value gets a type that its schema allows, if it can be read as one. What cannot be read at all is a string.
    fn write_value(&mut self) -> Place {
        let (text, types, values) = (std::mem::take(&mut self.value), self.types, self.pairs.values);
        let is_text = types.has_string() && !self.is_literal;
        self.json += &match literal::parse(&text, values) {
            Some(Value::String(inner)) if !is_text => {
                let meant = literal::parse(&inner, values).filter(|value| !types.has_string() && types.allows(value));
                meant.unwrap_or(inner.into()).to_string()
            }
            Some(value) if !value.is_string() && (types.allows(&value) || !types.has_string()) => {
                // JSON is passed on as it is, since a long number would lose digits.
                serde_json::from_str::<&RawValue>(&text).map_or_else(|_| value.to_string(), RawValue::to_string)
            }
            Some(value) if !is_text && !value.is_number() => value.to_string(),
            _ => Value::from(if is_text { &text } else { text.trim() }).to_string(),
        };
        Place::BeforeKey
    }

    fn close(&mut self) -> Place {
        self.json += if self.has_key { "}" } else { "{}" };
        Place::End
    }
}

/// A key, and whether its value is a string, in a form that says so.
pub fn read_key<'a>(cursor: &mut Cursor<'a>, pairs: &Pairs) -> Result<(&'a str, Option<bool>), Miss> {
    cursor.marks(pairs.before_key)?;
    let key = cursor.word(|letter| pairs.is_key_letter(letter), Pairs::MAX_KEY_BYTES)?;
    let is_string = pairs.after_string_key.map(|marks| cursor.optional(marks)).transpose()?;
    if is_string != Some(true) {
        cursor.marks(pairs.after_key)?;
    }
    Ok((key, is_string))
}

/// As within a JSON string.
fn escaped(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}
