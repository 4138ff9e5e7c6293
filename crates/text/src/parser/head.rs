//! Recognizing the start of a call.

use aloft_types::Tool;
use aloft_types::form::{CallShape, Layout, NamedCall, Pairs, visible};

use super::cursor::{Cursor, Miss, found, starts_with};
use super::pairs::read_key;

pub struct Head {
    pub layout: &'static Layout,
    /// `None` for a call that is one JSON object.
    pub name: Option<String>,
    /// The bytes of text that follow it.
    pub rest: usize,
}

/// The call after an opener. The marks that come before a first call may be missing.
pub fn after_opener(text: &str, layouts: &'static [Layout]) -> Result<Head, Miss> {
    in_any(layouts, |layout| {
        let mut cursor = Cursor { rest: text };
        cursor.optional(layout.before)?;
        read(cursor, layout)
    })
}

/// A call with no opener, which must start with a mark and name one of `tools`.
pub fn bare(text: &str, layouts: &'static [Layout], tools: &[Tool]) -> Result<Head, Miss> {
    in_any(layouts, |layout| {
        let mut cursor = Cursor { rest: text };
        if let CallShape::Named(_) = layout.call {
            layout.first_mark().ok_or(Miss::Different)?;
            cursor.marks(layout.before)?;
        }
        let head = following(cursor.rest, layout)?;
        let is_offered = head.name.as_ref().is_none_or(|name| tools.iter().any(|tool| tool.name == *name));
        is_offered.then_some(head).ok_or(Miss::Different)
    })
}

/// A call that follows another. JSON that is plainly no call is not held back until it ends.
pub fn following(text: &str, layout: &'static Layout) -> Result<Head, Miss> {
    if let CallShape::Object(_) = layout.call {
        let start: String = text.chars().filter(|letter| !letter.is_whitespace()).take(7).collect();
        let has = |key| starts_with(&start, key).ok_or(Miss::TooShort);
        if !(has(r#"{"name""#)? || has(r#"{"type""#)?) {
            return Err(Miss::Different);
        }
    }
    read(Cursor { rest: text }, layout)
}

/// A layout that may yet match is waited for, so that the outcome does not depend on where the text was cut.
fn in_any(layouts: &'static [Layout], read: impl Fn(&'static Layout) -> Result<Head, Miss>) -> Result<Head, Miss> {
    layouts.iter().map(read).find(|head| !matches!(head, Err(Miss::Different))).unwrap_or(Err(Miss::Different))
}

fn read(mut cursor: Cursor<'_>, layout: &'static Layout) -> Result<Head, Miss> {
    let CallShape::Named(NamedCall { before_name, before_id, after_name, pairs, end }) = &layout.call else {
        cursor.look_at("{")?;
        return Ok(Head { layout, name: None, rest: cursor.rest.len() });
    };
    cursor.marks(before_name)?;
    let name = cursor.word(Tool::is_name_letter, Tool::MAX_NAME_BYTES)?;
    if let Some(mark) = *before_id
        && cursor.optional(&[mark])?
    {
        cursor.word(Tool::is_name_letter, Tool::MAX_NAME_BYTES)?;
    }
    cursor.marks(after_name)?;
    match pairs {
        None => cursor.look_at("{")?,
        Some(pairs) => look_at_pairs(cursor, pairs, visible(end).chain(visible(layout.closer)).next())?,
    }
    Ok(Head { layout, name: Some(name.into()), rest: cursor.rest.len() })
}

/// In some forms any word would pass for a name, so a call also needs a first key or its end.
fn look_at_pairs(mut cursor: Cursor<'_>, pairs: &Pairs, end: Option<&str>) -> Result<(), Miss> {
    match found(cursor.look_at(end.unwrap_or_default())).ok_or(Miss::TooShort)? {
        Some(()) => Ok(()),
        None => read_key(&mut cursor, pairs).map(drop),
    }
}
