//! A table, as a program or a spreadsheet in any country may have saved it.

use anyhow::{Context, Result, anyhow, ensure};
use csv::{ReaderBuilder, StringRecord, Trim};

/// Lines in which the table must begin.
const MAX_TITLE_LINES: usize = 20;

pub struct Sheet<'a> {
    /// In lower case, with only letters and digits. Empty for a table with no header.
    header: Vec<String>,
    body: &'a str,
    lines_before: usize,
    delimiter: u8,
}

pub struct Row {
    pub line: usize,
    cells: StringRecord,
}

impl<'a> Sheet<'a> {
    /// Finds the first line that `begins` the table, whichever delimiter that takes.
    pub fn find(text: &'a str, is_header: bool, begins: impl Fn(&[String]) -> bool) -> Option<Self> {
        let mut offset = 0;
        for (index, line) in text.split_inclusive('\n').take(MAX_TITLE_LINES).enumerate() {
            for delimiter in *b",;\t|" {
                let cells = reader(line, delimiter).into_records().next().and_then(Result::ok).unwrap_or_default();
                let words: Vec<String> = cells
                    .iter()
                    .map(|cell| cell.to_lowercase().replace(|letter: char| !letter.is_alphanumeric(), ""))
                    .collect();
                if begins(&words) {
                    let (header, start) = if is_header { (words, offset + line.len()) } else { (Vec::new(), offset) };
                    return Some(Self {
                        header,
                        body: &text[start..],
                        lines_before: index + usize::from(is_header),
                        delimiter,
                    });
                }
            }
            offset += line.len();
        }
        None
    }

    pub fn column(&self, names: &[&str]) -> usize {
        self.header.iter().position(|word| names.contains(&word.as_str())).unwrap_or_default()
    }

    /// Those that are not blank.
    pub fn rows(&self) -> impl Iterator<Item = Result<Row>> {
        let width = self.header.iter().rposition(|word| !word.is_empty()).map_or(usize::MAX, |last| last + 1);
        let records = reader(self.body, self.delimiter).into_records();
        records.filter(|cells| !cells.as_ref().is_ok_and(|cells| cells.iter().all(str::is_empty))).map(move |cells| {
            let cells = cells?;
            let start =
                cells.position().map_or((0, 0), |position| (position.line() as usize, position.byte() as usize));
            let line =
                self.lines_before + start.0 + self.body[start.1..].bytes().take_while(|&byte| byte == b'\n').count();
            ensure!(
                cells.iter().skip(width).all(str::is_empty),
                "line {line} has more cells than the header; is a comma in a number unquoted?"
            );
            Ok(Row { line, cells })
        })
    }
}

impl Row {
    pub fn text(&self, column: usize) -> &str {
        self.cells.get(column).unwrap_or_default()
    }

    /// `what` completes "is not".
    pub fn read<T>(&self, column: usize, what: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<T> {
        let cell = self.text(column);
        let shown: String = cell.chars().take(40).collect();
        parse(cell).ok_or_else(|| anyhow!("{shown:?} is not {what}")).with_context(|| format!("line {}", self.line))
    }
}

/// A whole number, whose thousands may be grouped: `1,024`, `1.024`, `1 024`, `1024.00` or `1.024E+03`.
pub fn count(cell: &str) -> Option<u64> {
    if cell.contains(['e', 'E']) {
        let number: f64 = cell.replace(',', ".").parse().ok()?;
        return ((0.0..1e15).contains(&number) && number.fract() == 0.0).then_some(number as u64);
    }
    let mut groups: Vec<&str> = cell.split(is_separator).collect();
    let has_fraction = groups.len() > 1
        && groups.last().is_some_and(|last| last.len() != 3 && last.bytes().all(|digit| digit == b'0'));
    groups.truncate(groups.len() - usize::from(has_fraction));
    let is_grouped = groups[1..].iter().all(|group| group.len() == 3) && (groups.len() == 1 || groups[0].len() <= 3);
    groups.concat().parse().ok().filter(|_| is_grouped)
}

/// A number with a decimal point or comma, or a percentage.
pub fn decimal(cell: &str) -> Option<f64> {
    let (digits, scale) = cell.strip_suffix('%').map_or((cell, 1.0), |digits| (digits.trim_end(), 0.01));
    let (whole, fraction) = digits.rsplit_once(['.', ',']).unwrap_or((digits, ""));
    let whole = if whole.contains(is_separator) { count(whole)?.to_string() } else { whole.into() };
    let number: f64 = if fraction.is_empty() { whole.parse() } else { format!("{whole}.{fraction}").parse() }.ok()?;
    Some(number * scale).filter(|number| number.is_finite() && *number >= 0.0)
}

fn is_separator(letter: char) -> bool {
    letter.is_whitespace() || ".,'’".contains(letter)
}

fn reader(text: &str, delimiter: u8) -> csv::Reader<&[u8]> {
    ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .trim(Trim::All)
        .delimiter(delimiter)
        .from_reader(text.as_bytes())
}
