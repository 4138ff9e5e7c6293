//! Matching marks against text that may be only the start of what the model will write.

use aloft_types::form::visible;

/// Why text does not match.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Miss {
    /// It may yet, once there is more of it.
    TooShort,
    Different,
}

/// White space is skipped before each thing that it reads.
#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    pub rest: &'a str,
}

impl<'a> Cursor<'a> {
    pub fn marks(&mut self, marks: &[&'static str]) -> Result<(), Miss> {
        for mark in visible(marks).map(str::trim_start) {
            self.look_at(mark)?;
            self.rest = &self.rest[mark.len()..];
        }
        Ok(())
    }

    /// Whether the marks were there. It moves only if they were.
    pub fn optional(&mut self, marks: &[&'static str]) -> Result<bool, Miss> {
        let mut ahead = *self;
        let is_there = found(ahead.marks(marks)).ok_or(Miss::TooShort)?.is_some();
        if is_there {
            *self = ahead;
        }
        Ok(is_there)
    }

    /// Stops before the mark.
    pub fn look_at(&mut self, mark: &str) -> Result<(), Miss> {
        self.rest = self.rest.trim_start();
        starts_with(self.rest, mark).ok_or(Miss::TooShort)?.then_some(()).ok_or(Miss::Different)
    }

    pub fn word(&mut self, is_letter: impl Fn(char) -> bool, max_bytes: usize) -> Result<&'a str, Miss> {
        let text = self.rest.trim_start();
        self.rest = text.trim_start_matches(is_letter);
        match text.len() - self.rest.len() {
            length if length > max_bytes => Err(Miss::Different),
            _ if self.rest.is_empty() => Err(Miss::TooShort),
            0 => Err(Miss::Different),
            length => Ok(text[..length].trim_end()),
        }
    }
}

/// `None` while the text is too short to tell, and then whatever matched.
pub fn found<T>(outcome: Result<T, Miss>) -> Option<Option<T>> {
    match outcome {
        Err(Miss::TooShort) => None,
        outcome => Some(outcome.ok()),
    }
}

/// `None` while `text` is too short to tell.
pub fn starts_with(text: &str, mark: &str) -> Option<bool> {
    (text.len() >= mark.len() || !mark.starts_with(text)).then(|| text.starts_with(mark))
}

/// The first of `marks` that `text` starts with. `None` while it is too short to tell.
pub fn first_of(text: &str, marks: impl IntoIterator<Item = &'static str>) -> Option<Option<&'static str>> {
    for mark in marks {
        if starts_with(text, mark)? {
            return Some(Some(mark));
        }
    }
    Some(None)
}

/// The length of the text that surely comes before `mark`, and whether the whole mark is there.
pub fn length_before(text: &str, mark: &str) -> (usize, bool) {
    if let Some(at) = text.find(mark) {
        return (at, true);
    }
    let tail = text.ceil_char_boundary(text.len().saturating_sub(mark.len()));
    let mut starts = text[tail..].char_indices().map(|(at, _)| tail + at);
    (starts.find(|&at| mark.starts_with(&text[at..])).unwrap_or(text.len()), false)
}
