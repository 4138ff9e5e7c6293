//! Changing JSON by its structure. Few changes to its bytes leave it JSON, so they seldom get past the syntax.

use fastrand::Rng;
use serde_json::{Value, json};

/// Gives a target this mutator, with the words of its dictionary.
#[macro_export]
macro_rules! mutate_json {
    ($dictionary:literal) => {
        libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
            const DICTIONARY: &str = include_str!(concat!("../dictionaries/", $dictionary));
            $crate::mutate::json_lines(data, size, max_size, seed, DICTIONARY)
        });
    };
}

/// Changes the JSON that ends one line of `data[..size]`, or now and then any bytes. Returns the new size.
pub fn json_lines(data: &mut [u8], size: usize, max_size: usize, seed: u32, dictionary: &str) -> usize {
    let mut mutator = Mutator { random: Rng::with_seed(seed.into()), words: dictionary.split_whitespace().collect() };
    match mutator.lines(&data[..size]).filter(|text| text.len() <= max_size) {
        Some(text) => {
            data[..text.len()].copy_from_slice(text.as_bytes());
            text.len()
        }
        None => libfuzzer_sys::fuzzer_mutate(data, size, max_size),
    }
}

struct Mutator<'a> {
    random: Rng,
    words: Vec<&'a str>,
}

impl Mutator<'_> {
    fn lines(&mut self, data: &[u8]) -> Option<String> {
        let text = str::from_utf8(data).ok().filter(|_| self.random.u8(..5) > 0)?;
        let mut lines: Vec<&str> = text.lines().collect();
        let at = self.random.choice(0..lines.len())?;
        let (before, json) = lines[at].split_at(lines[at].find('{')?);
        let mut root: Value = serde_json::from_str(json).ok()?;
        let other = self.node(&mut root).clone();
        let node = self.node(&mut root);
        self.change(node, other);
        let changed = format!("{before}{root}");
        if lines.len() > 1 && self.random.u8(..8) == 0 {
            lines.insert(at, &changed);
        } else {
            lines[at] = &changed;
        }
        Some(lines.join("\n") + "\n")
    }

    fn node<'v>(&mut self, value: &'v mut Value) -> &'v mut Value {
        let children = value.as_array().map(Vec::len).or(value.as_object().map(|fields| fields.len())).unwrap_or(0);
        match (self.random.choice(0..children).filter(|_| self.random.u8(..5) > 0), value) {
            (Some(at), Value::Array(items)) => self.node(&mut items[at]),
            (Some(at), Value::Object(fields)) => self.node(fields.values_mut().nth(at).unwrap()),
            (_, value) => value,
        }
    }

    /// `other` is from elsewhere in the same document.
    fn change(&mut self, node: &mut Value, other: Value) {
        let new = if self.random.u8(..4) == 0 { other } else { self.value() };
        match (node, self.random.u8(..6)) {
            (Value::Object(fields), 0..3) => _ = fields.insert(self.word(), new),
            (Value::Object(fields), 3) => fields.retain(|_, _| self.random.u8(..4) > 0),
            (Value::Array(items), 0) => items.push(new),
            (Value::Array(items), 1) => items.extend(self.random.choice(items.clone())),
            (Value::Array(items), 2) => items.retain(|_| self.random.bool()),
            (Value::Array(items), 3) => self.random.shuffle(items),
            (Value::String(text), 0) => *text += &self.word(),
            (Value::String(text), 1) => *text = text.repeat(2),
            (node @ Value::String(_), 2..4) => *node = self.word().into(),
            (node @ Value::Number(_), 0..4) => *node = self.number(),
            (node, _) => *node = new,
        }
    }

    fn value(&mut self) -> Value {
        match self.random.u8(..10) {
            0 => [json!(null), json!(""), json!([]), json!({})][self.random.usize(..4)].clone(),
            1 => self.random.bool().into(),
            2..4 => self.number(),
            4 => json!([self.value()]),
            5 => json!({ self.word(): self.value() }),
            _ => self.word().into(),
        }
    }

    fn number(&mut self) -> Value {
        match self.random.u8(..4) {
            0 => [0.5, -0.5, 1e-300, 1e39, -1e308][self.random.usize(..5)].into(),
            1 => (u64::MAX >> self.random.u8(..64)).into(),
            2 => (1_u64 << self.random.u8(..22)).into(),
            _ => self.random.i8(-1..5).into(),
        }
    }

    fn word(&mut self) -> String {
        self.words[self.random.usize(..self.words.len())].into()
    }
}
