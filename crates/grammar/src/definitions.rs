//! The rules and terminals that a grammar's parts define as they are written.

use std::collections::HashMap;

use aloft_types::form::Marks;

use crate::gbnf::lark_literal;

#[derive(Default)]
pub struct Definitions {
    /// By what they stand for, so that nothing is defined twice.
    names: HashMap<(&'static str, String), String>,
    lines: Vec<String>,
    bytes: usize,
}

impl Definitions {
    /// The name of a rule for `body`.
    pub fn rule(&mut self, body: String) -> String {
        self.name("rule", body)
    }

    pub fn terminal(&mut self, body: String) -> String {
        self.name("TEXT", body)
    }

    /// The name of a terminal for any text that does not hold `mark`.
    pub fn without(&mut self, mark: &str) -> String {
        self.terminal(format!("ANY & ~(ANY {} ANY)", lark_literal(mark)))
    }

    /// A name for a rule that refers to itself, and so is [defined](Self::define) later.
    pub fn reserve(&mut self) -> String {
        self.lines.push(String::new());
        format!("rule_{}", self.lines.len() - 1)
    }

    pub fn define(&mut self, name: &str, body: &str) {
        self.bytes += body.len();
        self.lines.push(format!("{name}: {body}\n"));
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn into_text(self) -> String {
        self.lines.concat()
    }

    fn name(&mut self, kind: &'static str, body: String) -> String {
        let key = (kind, body);
        if let Some(name) = self.names.get(&key) {
            return name.clone();
        }
        let name = format!("{kind}_{}", self.lines.len());
        self.define(&name, &key.1);
        self.names.insert(key, name.clone());
        name
    }
}

/// A form's marks, as part of a rule.
pub fn sequence(marks: Marks) -> String {
    let item = |mark: &&str| if mark.trim().is_empty() { "SPACE?".into() } else { lark_literal(mark) };
    marks.iter().map(item).collect::<Vec<_>>().join(" ")
}
