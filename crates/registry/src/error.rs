use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};

/// What is wrong with a value, and what to try.
#[derive(Debug, Clone, PartialEq)]
pub struct Problem {
    pub message: String,
    pub hint: Option<String>,
    pub(crate) span: Option<Range<usize>>,
}

impl Problem {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), hint: None, span: None }
    }

    pub(crate) fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    /// Keeps a more exact place, if the problem has one.
    pub(crate) fn at(self, span: Range<usize>) -> Self {
        Self { span: self.span.or(Some(span)), ..self }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        self.hint.iter().try_for_each(|hint| write!(f, "\n  help: {hint}"))
    }
}

impl std::error::Error for Problem {}

/// A problem in a file. It displays the line that it is on.
#[derive(Debug, Clone, PartialEq)]
pub struct Error {
    pub path: PathBuf,
    pub problem: Box<Problem>,
    text: String,
}

impl Error {
    pub(crate) fn new(path: &Path, text: &str, problem: Problem) -> Self {
        Self { path: path.to_owned(), problem: Box::new(problem), text: text.to_owned() }
    }

    pub fn line(&self) -> Option<usize> {
        self.span().map(|span| self.text[..span.start].split('\n').count())
    }

    fn span(&self) -> Option<Range<usize>> {
        let span = self.problem.span.as_ref()?;
        Some(self.text.floor_char_boundary(span.start)..self.text.ceil_char_boundary(span.end.min(self.text.len())))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = self.path.to_string_lossy();
        let Some(span) = self.span() else { return write!(f, "{path} {}", self.problem) };
        let report = Level::ERROR
            .no_name()
            .primary_title(&self.problem.message)
            .element(Snippet::source(&self.text).path(path).annotation(AnnotationKind::Primary.span(span)))
            .elements(self.problem.hint.iter().map(|hint| Level::HELP.message(hint)));
        f.write_str(&Renderer::plain().render(&[report]))
    }
}

impl std::error::Error for Error {}
