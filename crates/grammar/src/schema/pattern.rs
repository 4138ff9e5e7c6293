//! From JavaScript's and Python's regular expressions to those of llguidance, which has no lookaround.

use regex_syntax::escape;

/// Negative lookaheads that pydantic and zod put at the start of a pattern, each with a pattern for the strings that pass it.
const COMPLEMENTS: [(&str, &str); 3] =
    [(r"^[\-\+\.]*$", r"[^\-\+\.]"), (r"\.", r"^(?:[^\.]|$)"), (r".*\.\.", r"^(?:[^\.]|\.[^\.])*\.?$")];

#[derive(Default)]
pub struct Translation {
    /// A string must match them all. The first is the main one.
    pub patterns: Vec<String>,
    /// Either was left out, so that the patterns allow more than the original.
    pub lost_lookaround: bool,
    pub lost_boundary: bool,
}

#[derive(PartialEq)]
enum Token {
    Start,
    /// As it is to be written, such as `(?i:`.
    Open(String),
    Lookahead {
        is_negative: bool,
    },
    Lookbehind,
    Close,
    Or,
    WordBoundary,
    Other(String),
}

/// One member of a class, or what an escape stands for.
enum Atom {
    Character(char),
    Set(String),
}

/// `None` if it has a backreference. A pattern that is malformed stays so.
pub fn translate(pattern: &str) -> Option<Translation> {
    let (tokens, mut translation) = (Scanner(pattern).tokens()?, Translation::default());
    let mut rest = &tokens[..];
    let mut main = String::new();
    // A lookahead at the very start is a second pattern for the whole string.
    if rest.first() == Some(&Token::Start) && !has_branches(rest) {
        (main, rest) = ("^".into(), &rest[1..]);
        while let [Token::Lookahead { is_negative }, after @ ..] = rest {
            let (inner, following) = split_group(after);
            let inner = translation.write(inner);
            if !is_negative {
                translation.patterns.push(format!("^(?:{inner})"));
            } else if let Some((_, complement)) = COMPLEMENTS.iter().find(|(known, _)| *known == inner) {
                translation.patterns.push((*complement).into());
            } else {
                translation.lost_lookaround = true;
            }
            rest = following;
        }
    }
    main += &translation.write(rest);
    translation.patterns.insert(0, main);
    Some(translation)
}

impl Translation {
    pub fn is_one_exact_pattern(&self) -> bool {
        self.patterns.len() == 1 && !self.lost_lookaround && !self.lost_boundary
    }

    fn write(&mut self, mut tokens: &[Token]) -> String {
        let mut text = String::new();
        while let [token, rest @ ..] = tokens {
            tokens = rest;
            text += match token {
                Token::Start => "^",
                Token::Close => ")",
                Token::Or => "|",
                Token::Open(other) | Token::Other(other) => other,
                Token::WordBoundary => {
                    self.lost_boundary = true;
                    "(?:)"
                }
                Token::Lookahead { .. } | Token::Lookbehind => {
                    (self.lost_lookaround, tokens) = (true, split_group(rest).1);
                    "(?:)"
                }
            };
        }
        text
    }
}

/// How many groups are open after each token.
fn depths(tokens: &[Token]) -> impl Iterator<Item = isize> {
    tokens.iter().scan(0, |depth, token| {
        *depth += match token {
            Token::Open(_) | Token::Lookahead { .. } | Token::Lookbehind => 1,
            Token::Close => -1,
            _ => 0,
        };
        Some(*depth)
    })
}

fn has_branches(tokens: &[Token]) -> bool {
    tokens.iter().zip(depths(tokens)).any(|(token, depth)| *token == Token::Or && depth == 0)
}

/// Splits what follows the opening of a group into the group's contents and the rest.
fn split_group(tokens: &[Token]) -> (&[Token], &[Token]) {
    depths(tokens).position(|depth| depth < 0).map_or((tokens, &[]), |end| (&tokens[..end], &tokens[end + 1..]))
}

/// It holds the text that is left.
struct Scanner<'a>(&'a str);

impl<'a> Scanner<'a> {
    fn tokens(mut self) -> Option<Vec<Token>> {
        let mut tokens = Vec::new();
        while let Some(letter) = self.next() {
            tokens.push(match letter {
                '^' => Token::Start,
                '(' => self.group()?,
                ')' => Token::Close,
                '|' => Token::Or,
                '[' => Token::Other(self.class()?),
                '{' => Token::Other(self.repetition().unwrap_or_else(|| r"\{".into())),
                '\\' if self.eat("b") || self.eat("B") => Token::WordBoundary,
                '\\' if self.eat("A") => Token::Start,
                '\\' if self.eat("Z") || self.eat("z") => Token::Other("$".into()),
                '\\' => Token::Other(self.escaped()?.written()),
                other => Token::Other(other.into()),
            });
        }
        Some(tokens)
    }

    fn group(&mut self) -> Option<Token> {
        Some(if self.eat("?=") {
            Token::Lookahead { is_negative: false }
        } else if self.eat("?!") {
            Token::Lookahead { is_negative: true }
        } else if self.eat("?<=") || self.eat("?<!") {
            Token::Lookbehind
        } else if self.eat("?P=") {
            return None;
        } else if self.eat("?<") || self.eat("?P<") {
            self.until('>');
            Token::Open("(?:".into())
        } else if self.eat("?") {
            let flags;
            (flags, self.0) = self.0.split_at(self.0.find([':', ')']).unwrap_or(self.0.len()));
            if self.next() == Some(':') {
                Token::Open(format!("(?{flags}:"))
            } else {
                Token::Other(format!("(?{flags})"))
            }
        } else {
            Token::Open("(?:".into())
        })
    }

    fn class(&mut self) -> Option<String> {
        if self.eat("^]") {
            return Some(r"[\s\S]".into());
        }
        let mut text = String::from(if self.eat("^") { "[^" } else { "[" });
        while !self.0.is_empty() {
            if self.eat("]") {
                return Some(text + "]");
            }
            let first = self.member()?;
            text += &first.written();
            if matches!(first, Atom::Character(_)) && !self.0.starts_with("-]") && self.eat("-") {
                let last = self.member()?;
                text += if matches!(last, Atom::Character(_)) { "-" } else { r"\-" };
                text += &last.written();
            }
        }
        Some(text)
    }

    fn member(&mut self) -> Option<Atom> {
        let name =
            self.0.strip_prefix("[:").map(|rest| rest.trim_start_matches(|letter: char| letter.is_ascii_lowercase()));
        if name.is_some_and(|rest| rest.starts_with(":]")) {
            return Some(Atom::Set(self.until(']').into()));
        }
        match self.next() {
            Some('\\') if self.eat("b") => Some(Atom::Character('\x08')),
            Some('\\') => self.escaped(),
            letter => Some(letter.map_or(Atom::Set(String::new()), Atom::Character)),
        }
    }

    /// `None` where a brace stands for itself.
    fn repetition(&mut self) -> Option<String> {
        let length = self.0.find(|letter: char| !letter.is_ascii_digit() && letter != ',')?;
        let (counts, rest) = self.0.split_at(length);
        self.0 = rest.strip_prefix('}').filter(|_| !counts.trim_matches(',').is_empty())?;
        Some(format!("{{{}{counts}}}", if counts.starts_with(',') { "0" } else { "" }))
    }

    /// What follows a backslash.
    fn escaped(&mut self) -> Option<Atom> {
        let Some(letter) = self.next() else { return Some(Atom::Set(r"\".into())) };
        let character = match letter {
            '1'..='9' | 'k' => return None,
            'p' | 'P' if self.0.starts_with('{') => return Some(Atom::Set(format!(r"\{letter}{}", self.until('}')))),
            '0' => Some('\0'),
            'f' => Some('\x0c'),
            'n' => Some('\n'),
            'r' => Some('\r'),
            't' => Some('\t'),
            'v' => Some('\x0b'),
            'c' => self.next().and_then(|letter| char::from_u32(u32::from(letter) % 32)),
            'x' => self.code(2).and_then(char::from_u32),
            'u' => self.code(4).and_then(|code| char::from_u32(code).or_else(|| self.surrogate_pair(code))),
            other => Some(other).filter(|other| !other.is_ascii_alphabetic()),
        };
        Some(character.map_or_else(|| Atom::Set(format!(r"\{letter}")), Atom::Character))
    }

    fn code(&mut self, digits: usize) -> Option<u32> {
        if self.0.starts_with('{') {
            return u32::from_str_radix(self.until('}').trim_matches(['{', '}']), 16).ok();
        }
        let (code, rest) = self.0.split_at_checked(digits)?;
        u32::from_str_radix(code, 16).ok().inspect(|_| self.0 = rest)
    }

    fn surrogate_pair(&mut self, high: u32) -> Option<char> {
        let low = self.eat(r"\u").then(|| self.code(4))??;
        char::decode_utf16([u16::try_from(high).ok()?, u16::try_from(low).ok()?]).next()?.ok()
    }

    fn next(&mut self) -> Option<char> {
        self.0.chars().next().inspect(|letter| self.0 = &self.0[letter.len_utf8()..])
    }

    fn eat(&mut self, start: &str) -> bool {
        self.0.strip_prefix(start).inspect(|rest| self.0 = rest).is_some()
    }

    /// Takes the text up to and including `end`, which is ASCII, or else all of it.
    fn until(&mut self, end: char) -> &'a str {
        let taken;
        (taken, self.0) = self.0.split_at(self.0.find(end).map_or(self.0.len(), |index| index + 1));
        taken
    }
}

impl Atom {
    fn written(&self) -> String {
        match self {
            Self::Character(letter) => escape(letter.encode_utf8(&mut [0; 4])),
            Self::Set(set) => set.clone(),
        }
    }
}
