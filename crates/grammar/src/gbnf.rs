//! From GBNF, the grammar notation of llama.cpp and XGrammar, to llguidance's Lark.
//!
//! The two differ mostly in spelling. Each rule that involves no recursion becomes a terminal, since llguidance follows
//! a terminal far faster than it parses one character at a time.

use std::collections::{HashMap, HashSet};
use std::iter::Peekable;
use std::str::Chars;

use serde_json::Value;

const MAX_RULES: usize = 2_000;
const DEFINES: &str = "::=";
/// Matches no text at all.
pub const EMPTY: &str = r#""""#;

enum Symbol {
    Name(String),
    Defines,
    /// `(`, `|` or `)`.
    Group(char),
    /// A literal, a class or a repetition, already in Lark.
    Lark(String),
}

struct Rule<'a> {
    name: &'a str,
    body: &'a [Symbol],
}

struct Lexer<'a>(Peekable<Chars<'a>>);

pub fn is_gbnf(grammar: &str) -> bool {
    let mut heads = grammar.lines().filter_map(|line| line.split_once(DEFINES));
    heads.any(|(name, _)| name.trim().chars().all(is_in_name))
}

pub fn to_lark(grammar: &str) -> Result<String, String> {
    let symbols = Lexer(grammar.chars().peekable()).symbols()?;
    let rules = rules(&symbols)?;
    let terminals = terminals(&rules);
    let mut names = HashMap::new();
    for (index, Rule { name, .. }) in rules.iter().enumerate() {
        let kind = if terminals.contains(name) { "TERMINAL" } else { "rule" };
        if names.insert(*name, format!("{kind}_{index}")).is_some() {
            return Err(format!("it defines the rule `{name}` twice"));
        }
    }
    let lark_name = |name: &str| names.get(name).cloned().ok_or_else(|| format!("it has no rule `{name}`"));

    let mut lines = vec![format!("start: {}", lark_name("root")?)];
    for Rule { name, body } in rules {
        let mut words = Vec::new();
        let mut is_empty = true;
        for symbol in body {
            if is_empty && matches!(symbol, Symbol::Group('|' | ')')) {
                words.push(EMPTY.to_owned());
            }
            is_empty = matches!(symbol, Symbol::Group('(' | '|'));
            words.push(match symbol {
                Symbol::Name(name) => lark_name(name)?,
                Symbol::Group(mark) => mark.to_string(),
                Symbol::Lark(text) => text.clone(),
                Symbol::Defines => return Err(format!("the rule `{name}` has a stray `{DEFINES}`")),
            });
        }
        words.extend(is_empty.then(|| EMPTY.to_owned()));
        lines.push(format!("{}: {}", lark_name(name)?, words.join(" ")));
    }
    Ok(lines.join("\n"))
}

/// Lark's strings are JSON's, but may not hold a bare DEL.
pub fn lark_literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}

/// A rule runs until the next one's name, so its lines may be broken anywhere.
fn rules(mut symbols: &[Symbol]) -> Result<Vec<Rule<'_>>, String> {
    let mut rules = Vec::new();
    while let [Symbol::Name(name), Symbol::Defines, rest @ ..] = symbols {
        let next = rest.windows(2).position(|pair| matches!(pair, [Symbol::Name(_), Symbol::Defines]));
        let body;
        (body, symbols) = rest.split_at(next.unwrap_or(rest.len()));
        rules.push(Rule { name, body });
    }
    if !symbols.is_empty() {
        return Err(format!("it must begin with a rule, such as `root {DEFINES} \"yes\" | \"no\"`"));
    } else if rules.len() > MAX_RULES {
        return Err(format!("it has more than {MAX_RULES} rules"));
    }
    Ok(rules)
}

/// The rules that lead to no cycle of rules.
fn terminals<'a>(rules: &[Rule<'a>]) -> HashSet<&'a str> {
    let mut terminals = HashSet::new();
    loop {
        let known = terminals.len();
        // Most grammars are written from the top down, so this order needs few passes.
        for Rule { name, body } in rules.iter().rev() {
            let is_open = |symbol: &Symbol| matches!(symbol, Symbol::Name(used) if !terminals.contains(used.as_str()));
            if !terminals.contains(name) && !body.iter().any(is_open) {
                terminals.insert(*name);
            }
        }
        if terminals.len() == known {
            return terminals;
        }
    }
}

fn is_in_name(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || "-_".contains(letter)
}

impl Lexer<'_> {
    fn symbols(mut self) -> Result<Vec<Symbol>, String> {
        let mut symbols = Vec::new();
        while let Some(letter) = self.0.next() {
            symbols.push(match letter {
                '#' => {
                    self.run_of(|letter| letter != '\n');
                    continue;
                }
                ':' if self.eat(':') && self.eat('=') => Symbol::Defines,
                '(' | '|' | ')' => Symbol::Group(letter),
                '*' | '+' | '?' => Symbol::Lark(letter.into()),
                '.' => Symbol::Lark("/(?s:.)/".into()),
                '"' => Symbol::Lark(self.literal()?),
                '[' => Symbol::Lark(self.class()?),
                '{' => Symbol::Lark(self.repetition()?),
                _ if letter.is_whitespace() => continue,
                _ if is_in_name(letter) => Symbol::Name(format!("{letter}{}", self.run_of(is_in_name))),
                _ => return Err(format!("it has an unexpected `{letter}`")),
            });
        }
        Ok(symbols)
    }

    fn literal(&mut self) -> Result<String, String> {
        let mut text = String::new();
        while !self.eat('"') {
            text.push(self.character()?);
        }
        Ok(lark_literal(&text))
    }

    /// Every character is written by its number, so that none has a meaning of its own in a regular expression.
    fn class(&mut self) -> Result<String, String> {
        let mut class = String::from(if self.eat('^') { "^" } else { "" });
        let mut may_begin_range = false;
        while !self.eat(']') {
            let is_range = may_begin_range && self.0.peek() == Some(&'-') && self.0.clone().nth(1) != Some(']');
            if is_range {
                class.extend(self.0.next());
            }
            class += &format!(r"\x{{{:x}}}", u32::from(self.character()?));
            may_begin_range = !is_range;
        }
        Ok(format!("/[{class}]/"))
    }

    fn repetition(&mut self) -> Result<String, String> {
        let bounds = self.run_of(|letter| letter.is_ascii_digit() || ", ".contains(letter)).replace(' ', "");
        if self.eat('}') { Ok(format!("{{{bounds}}}")) } else { Err("a repetition must be like `{1,3}`".into()) }
    }

    /// One of a literal or a class, which may be escaped.
    fn character(&mut self) -> Result<char, String> {
        let is_escaped = self.eat('\\');
        match self.0.next().ok_or("it ends within a string or a class")? {
            letter if !is_escaped || letter.is_ascii_punctuation() => Ok(letter),
            'n' => Ok('\n'),
            'r' => Ok('\r'),
            't' => Ok('\t'),
            'x' => self.code_point(2),
            'u' => self.code_point(4),
            'U' => self.code_point(8),
            letter => Err(format!("it has the unknown escape `\\{letter}`")),
        }
    }

    fn code_point(&mut self, digits: usize) -> Result<char, String> {
        let hex: String = self.0.by_ref().take(digits).collect();
        let letter = u32::from_str_radix(&hex, 16).ok().and_then(char::from_u32);
        letter.ok_or_else(|| format!("the escape `{hex}` names no character"))
    }

    fn eat(&mut self, wanted: char) -> bool {
        self.0.next_if_eq(&wanted).is_some()
    }

    fn run_of(&mut self, is_wanted: impl Fn(char) -> bool) -> String {
        std::iter::from_fn(|| self.0.next_if(|&letter| is_wanted(letter))).collect()
    }
}
