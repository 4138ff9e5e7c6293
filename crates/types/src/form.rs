//! How a model writes tool calls and reasoning, as data that the parser, the grammar and the prompt all follow.

/// Fixed texts, in order. One that is white space stands for any white space, or none.
pub type Marks = &'static [&'static str];

#[derive(Debug, PartialEq, Eq)]
pub struct CallForm {
    /// It ends the answer's text.
    pub opener: &'static str,
    /// Calls that start an answer go without the opener.
    pub is_bare: bool,
    /// The ways to go on from the opener. aloft writes the first.
    pub layouts: &'static [Layout],
    pub headers: Option<Headers>,
    /// Tokens that end a turn, which a model's files may leave out.
    pub end_tokens: Marks,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Layout {
    pub before: Marks,
    pub call: CallShape,
    /// `None` where a turn has only one call.
    pub between: Option<Marks>,
    pub closer: Marks,
}

#[derive(Debug, PartialEq, Eq)]
pub enum CallShape {
    /// A JSON object, with a `name` and then the arguments under this key.
    Object(&'static str),
    Named(NamedCall),
}

#[derive(Debug, PartialEq, Eq)]
pub struct NamedCall {
    pub before_name: Marks,
    /// This and an id may follow the name.
    pub before_id: Option<&'static str>,
    pub after_name: Marks,
    /// `None` where the arguments are a JSON object.
    pub pairs: Option<Pairs>,
    pub end: Marks,
}

/// Arguments as keys and values, in another notation than JSON.
#[derive(Debug, PartialEq, Eq)]
pub struct Pairs {
    pub before_key: Marks,
    pub after_key: Marks,
    /// In its place before a string, in a form that says which values are strings.
    pub after_string_key: Option<Marks>,
    pub values: Values,
    pub between: Marks,
    /// The model was trained on keys in alphabetical order, and not in the schema's.
    pub is_sorted: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Values {
    /// A string as it is and any other value as JSON, with `padding` on each side and then `closer`.
    Tagged { padding: &'static str, closer: &'static str },
    /// Python's literals.
    Python,
    /// As JSON, but with bare keys, and with each string as it is between two of this mark.
    Quoted(&'static str),
}

/// For an answer that is a series of messages. Each starts with a header, and ends as reasoning does.
#[derive(Debug, PartialEq, Eq)]
pub struct Headers {
    /// Of each header but the first, which the prompt has begun.
    pub start: &'static str,
    pub end: &'static str,
    /// Within the header of a call, before the tool's name.
    pub recipient: &'static str,
    /// The rest of the header of the final text, and of text that comes before a call.
    pub answer: &'static str,
    pub preamble: &'static str,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ReasoningForm {
    pub opener: &'static str,
    pub closer: &'static str,
}

/// Where a prompt leaves the model, as to reasoning.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum ReasoningState {
    #[default]
    Closed,
    Possible,
    /// The template has opened it.
    Open,
}

impl CallForm {
    /// Every fixed text in it. A special token that is part of one must be written out, for the parser to see.
    pub fn marks(&self) -> Vec<&'static str> {
        let mut marks = vec![self.opener];
        for Layout { before, call, between, closer } in self.layouts {
            marks.extend([before, between.unwrap_or_default(), closer].concat());
            let CallShape::Named(NamedCall { before_name, before_id, after_name, pairs, end }) = call else { continue };
            marks.extend([before_name, before_id.as_slice(), after_name, end].concat());
            let Some(Pairs { before_key, after_key, after_string_key, values, .. }) = pairs else { continue };
            marks.extend([before_key, after_key, after_string_key.unwrap_or_default()].concat());
            if let Values::Tagged { closer: mark, .. } | Values::Quoted(mark) = values {
                marks.push(mark);
            }
        }
        marks.extend(self.headers.iter().flat_map(|headers| [headers.start, headers.answer, headers.preamble]));
        marks
    }

    /// `None` where a call's arguments are a JSON object. All of a form's layouts write them alike.
    pub fn pairs(&self) -> Option<&'static Pairs> {
        let layouts: &'static [Layout] = self.layouts;
        if let CallShape::Named(call) = &layouts[0].call { call.pairs.as_ref() } else { None }
    }

    pub fn has_one_call(&self) -> bool {
        self.layouts.iter().all(|layout| layout.between.is_none())
    }
}

impl Layout {
    /// The mark that its calls start with. `None` if they start with a name.
    pub fn first_mark(&self) -> Option<&'static str> {
        let own = match &self.call {
            CallShape::Object(_) => &["{"],
            CallShape::Named(call) => call.before_name,
        };
        visible(self.before).chain(visible(own)).next()
    }
}

impl CallShape {
    /// A call's JSON object, up to where its arguments begin.
    pub fn object_head(name: &str, arguments_key: &str) -> String {
        format!(r#"{{"name": "{name}", "{arguments_key}": "#)
    }
}

impl Pairs {
    pub const MAX_KEY_BYTES: usize = 256;

    /// Keys have no escapes, so they cannot hold the notation's own punctuation.
    pub fn is_key_letter(&self, letter: char) -> bool {
        let punctuation = if matches!(self.values, Values::Tagged { .. }) { "<>\"" } else { "<>\"'=:,(){}[]" };
        !letter.is_control() && !punctuation.contains(letter)
    }

    pub fn can_write_key(&self, key: &str) -> bool {
        (1..=Self::MAX_KEY_BYTES).contains(&key.len())
            && key.trim() == key
            && key.chars().all(|letter| self.is_key_letter(letter))
    }
}

impl ReasoningForm {
    pub const THINK: Self = Self { opener: "<think>", closer: "</think>" };
    pub const HARMONY: Self = Self { opener: "<|channel|>analysis<|message|>", closer: "<|end|>" };
    /// Those that go with any form of call. Templates of the others may mention `<think>` too, so it is last.
    pub const TAGS: [Self; 4] = [
        Self { opener: "[THINK]", closer: "[/THINK]" },
        Self { opener: "<|channel>thought", closer: "<channel|>" },
        Self { opener: "<seed:think>", closer: "</seed:think>" },
        Self::THINK,
    ];
}

/// Those that are not white space.
pub fn visible(marks: &[&'static str]) -> impl Iterator<Item = &'static str> {
    marks.iter().copied().filter(|mark| !mark.trim().is_empty())
}
