//! Reading a batch's input a line at a time, and checking all of it before any line runs.

use std::collections::{HashMap, HashSet};

use aloft_ledger::{Error, FileReader};
use aloft_wire::Endpoint;
use aloft_wire::batch::{Flaw, Line, MAX_LINES};
use serde_json::Value;

use super::progress::Progress;

const BOM: &[u8] = "\u{feff}".as_bytes();
/// Reading stops at this many.
const MAX_FLAWS: usize = 100;
const MAX_MODELS: usize = 64;

pub struct Input {
    file: FileReader,
    endpoint: Endpoint,
    max_line_bytes: usize,
    part: Vec<u8>,
    /// Within `part`.
    position: usize,
    number: usize,
    /// The last line ended in CR, so an LF that comes next belongs to it.
    is_after_return: bool,
}

pub struct Entry {
    /// From 1, as an editor counts.
    pub number: usize,
    pub line: Result<Line, Flaw>,
}

#[derive(Default)]
pub struct Survey {
    pub total: usize,
    pub models: HashSet<String>,
    /// As the batch reports them.
    pub flaws: Vec<Value>,
}

impl Input {
    pub fn new(file: FileReader, endpoint: Endpoint, max_line_bytes: usize) -> Self {
        Self { file, endpoint, max_line_bytes, part: Vec::new(), position: 0, number: 0, is_after_return: false }
    }

    /// The next line that is not blank, and not among `skipped`.
    pub async fn next(&mut self, skipped: &HashSet<usize>) -> Result<Option<Entry>, Error> {
        while let Some(raw) = self.next_raw().await? {
            // Files that were joined end to end have a BOM in the middle.
            let text = raw.strip_prefix(BOM).unwrap_or(&raw).trim_ascii();
            let line = if skipped.contains(&self.number) {
                continue;
            } else if raw.len() > self.max_line_bytes {
                Err(Flaw::new(
                    "line_too_large",
                    format!("it is larger than the limit of {} bytes", self.max_line_bytes),
                ))
            } else if text.is_empty() {
                continue;
            } else {
                Line::parse(self.endpoint, text)
            };
            return Ok(Some(Entry { number: self.number, line }));
        }
        Ok(None)
    }

    /// Gives up its buffer for a long wait.
    pub fn rest(&mut self) {
        let part = std::mem::take(&mut self.part);
        if !part.is_empty() {
            self.file.put_back(part.len());
        }
    }

    /// Notes in `progress` each line that is not among `finished`.
    pub async fn survey(mut self, finished: &HashSet<usize>, progress: &mut Progress) -> Result<Survey, Error> {
        let (mut survey, mut first_lines, none) = (Survey::default(), HashMap::new(), HashSet::new());
        while survey.flaws.len() < MAX_FLAWS
            && let Some(Entry { number, line }) = self.next(&none).await?
        {
            survey.total += 1;
            let flaw = match line {
                _ if survey.total > MAX_LINES => {
                    survey.flaws.push(
                        Flaw::new("too_many_lines", format!("a batch may have {MAX_LINES} requests"))
                            .json(Some(number)),
                    );
                    break;
                }
                Err(flaw) => flaw,
                Ok(line) => match *first_lines.entry(blake3::hash(line.custom_id.as_bytes())).or_insert(number) {
                    first if first != number => {
                        let message = format!("its `custom_id` is also that of line {first}");
                        Flaw { param: Some("custom_id".into()), ..Flaw::new("duplicate_custom_id", message) }
                    }
                    _ if survey.models.len() == MAX_MODELS && !survey.models.contains(&line.model) => {
                        Flaw::new("too_many_models", format!("a batch may name {MAX_MODELS} models"))
                    }
                    _ => {
                        survey.models.insert(line.model.clone());
                        if !finished.contains(&number) {
                            progress.expect(&line);
                        }
                        continue;
                    }
                },
            };
            survey.flaws.push(flaw.json(Some(number)));
        }
        if survey.total == 0 {
            survey.flaws.push(Flaw::new("empty_file", "the input file has no requests").json(None));
        }
        Ok(survey)
    }

    /// A line ends in LF, CRLF or CR. One that is too long is cut to a byte over the limit.
    async fn next_raw(&mut self) -> Result<Option<Vec<u8>>, Error> {
        let mut line = Vec::new();
        'parts: loop {
            while self.position >= self.part.len() {
                let Some(part) = self.file.next().await? else { break 'parts };
                self.position -= std::mem::replace(&mut self.part, part).len();
            }
            if std::mem::take(&mut self.is_after_return) && self.part.get(self.position) == Some(&b'\n') {
                self.position += 1;
            }
            let rest = &self.part[self.position..];
            let end = rest.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            let piece = &rest[..end.unwrap_or(rest.len())];
            line.extend(&piece[..piece.len().min(self.max_line_bytes + 1 - line.len())]);
            self.position += piece.len();
            if let Some(end) = end {
                (self.is_after_return, self.position, self.number) =
                    (rest[end] == b'\r', self.position + 1, self.number + 1);
                return Ok(Some(line));
            }
        }
        self.number += 1;
        Ok(Some(line).filter(|line| !line.is_empty()))
    }
}
