//! Values as Python or Gemma writes them: finding where one ends, and reading it.

use std::str::Chars;

use aloft_types::form::Values;
use serde_json::{Map, Value};

use super::cursor::{first_of, starts_with};

const MAX_DEPTH: usize = 64;
const PYTHON_QUOTES: [&str; 4] = ["\"\"\"", "'''", "\"", "'"];

/// Finds the end of one value, a piece at a time.
#[derive(Default)]
pub struct LiteralScan {
    depth: usize,
    /// That of the string that it is in.
    quote: Option<&'static str>,
    is_escaped: bool,
}

impl LiteralScan {
    /// The length of the text that is surely within the value, and whether the value ends there.
    pub fn length_in(&mut self, text: &str, values: Values) -> (usize, bool) {
        let mut at = 0;
        loop {
            match self.step(&text[at..], values) {
                Some(0) => return (at, true),
                Some(length) => at += length,
                None => return (at, false),
            }
        }
    }

    /// The bytes to move on by, which are none at the value's end. `None` to wait for more text.
    fn step(&mut self, text: &str, values: Values) -> Option<usize> {
        let letter = text.chars().next()?;
        if let Some(quote) = self.quote {
            if !self.is_escaped && starts_with(text, quote)? {
                self.quote = None;
                return Some(quote.len());
            }
            self.is_escaped = !self.is_escaped && letter == '\\' && PYTHON_QUOTES.contains(&quote);
            return Some(letter.len_utf8());
        }
        let is_tagged = matches!(values, Values::Tagged { .. });
        match (values, letter) {
            (Values::Tagged { closer, .. }, _) if starts_with(text, closer)? => return Some(0),
            (_, ',' | ')' | ']' | '}') if self.depth == 0 && !is_tagged => return Some(0),
            (_, '(' | '[' | '{') => self.depth += 1,
            (_, ')' | ']' | '}') => self.depth = self.depth.saturating_sub(1),
            // Between tags, a quote outside of any brackets is more likely an apostrophe.
            _ if is_tagged && self.depth == 0 => {}
            _ => self.quote = first_of(text, quotes(values))?,
        }
        Some(self.quote.map_or(letter.len_utf8(), str::len))
    }
}

/// JSON is read in every notation. `None` for text that is not one whole value.
pub fn parse(text: &str, values: Values) -> Option<Value> {
    serde_json::from_str(text).ok().or_else(|| {
        let mut reader = Reader { rest: text, values };
        reader.value(0).filter(|_| reader.rest.trim().is_empty())
    })
}

fn quotes(values: Values) -> impl Iterator<Item = &'static str> {
    let own = if let Values::Quoted(quote) = values { Some(quote) } else { None };
    own.into_iter().chain(PYTHON_QUOTES)
}

struct Reader<'a> {
    rest: &'a str,
    values: Values,
}

impl<'a> Reader<'a> {
    fn value(&mut self, depth: usize) -> Option<Value> {
        if depth > MAX_DEPTH {
            return None;
        } else if let Some(quote) = self.quote() {
            return self.string(quote).map(Value::from);
        } else if self.take("{") {
            let fields = self.items("}", |reader| Some((reader.key()?, reader.value(depth + 1)?)))?;
            return Some(Map::from_iter(fields).into());
        } else if let Some((_, closer)) = [("[", "]"), ("(", ")")].into_iter().find(|(opener, _)| self.take(opener)) {
            return self.items(closer, |reader| reader.value(depth + 1)).map(Value::from);
        }
        match self.word() {
            "True" => Some(true.into()),
            "False" => Some(false.into()),
            "None" => Some(Value::Null),
            word => serde_json::from_str(word).ok(),
        }
    }

    fn items<T>(&mut self, closer: &str, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = Vec::new();
        while !self.take(closer) {
            items.push(item(self)?);
            if !self.take(",") {
                return self.take(closer).then_some(items);
            }
        }
        Some(items)
    }

    fn key(&mut self) -> Option<String> {
        let key = match self.quote() {
            Some(quote) => self.string(quote)?,
            None => self.word().into(),
        };
        self.take(":").then_some(key)
    }

    fn quote(&mut self) -> Option<&'static str> {
        quotes(self.values).find(|quote| self.take(quote))
    }

    fn string(&mut self, quote: &str) -> Option<String> {
        // As UTF-16, since JSON escapes some letters as two halves.
        let mut units = Vec::new();
        while !self.rest.starts_with(quote) {
            let mut letters = self.rest.chars();
            match letters.next()? {
                '\\' if PYTHON_QUOTES.contains(&quote) => unescape(&mut letters, &mut units)?,
                letter => units.extend_from_slice(letter.encode_utf16(&mut [0; 2])),
            }
            self.rest = letters.as_str();
        }
        self.rest = &self.rest[quote.len()..];
        Some(String::from_utf16_lossy(&units))
    }

    fn word(&mut self) -> &'a str {
        let word;
        (word, self.rest) = self.rest.split_at(self.rest.find([',', ':', ')', ']', '}']).unwrap_or(self.rest.len()));
        word.trim()
    }

    fn take(&mut self, mark: &str) -> bool {
        self.rest.trim_start().strip_prefix(mark).map(|rest| self.rest = rest).is_some()
    }
}

/// Reads what follows a backslash.
fn unescape(letters: &mut Chars<'_>, units: &mut Vec<u16>) -> Option<()> {
    let kind = letters.next()?;
    let mut hex = |digits| u32::from_str_radix(&letters.take(digits).collect::<String>(), 16).ok();
    let code = match kind {
        'x' => hex(2)?,
        'u' => hex(4)?,
        'U' => hex(8)?,
        'n' => 10,
        'r' => 13,
        't' => 9,
        'b' => 8,
        'f' => 12,
        '\\' | '\'' | '"' | '/' => kind.into(),
        // Python keeps the backslash of an escape that it does not know.
        _ => {
            units.push(b'\\'.into());
            kind.into()
        }
    };
    match u16::try_from(code) {
        Ok(unit) => units.push(unit),
        Err(_) => units.extend_from_slice(char::from_u32(code)?.encode_utf16(&mut [0; 2])),
    }
    Some(())
}
