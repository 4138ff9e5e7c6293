//! CSV that is safe to open in a spreadsheet.

use std::io::{IsTerminal, stdout};

use anyhow::Result;
use serde_json::Value;

use crate::output::printable;

/// With their full-width forms, which Excel reads alike in East Asian locales.
const FORMULA_STARTS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];

pub fn csv<'a>(header: impl Iterator<Item = &'a str>, rows: impl Iterator<Item = Vec<Value>>) -> Result<String> {
    let is_for_terminal = stdout().is_terminal();
    let field = |value: &Value| match value {
        Value::String(text) if is_for_terminal => printable(&as_text(text)),
        Value::String(text) => as_text(text),
        // Never with an exponent, which not every importer reads.
        Value::Number(number) if number.is_f64() => number.as_f64().unwrap_or_default().to_string(),
        Value::Null => String::new(),
        other => other.to_string(),
    };
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(header)?;
    for row in rows {
        writer.write_record(row.iter().map(field))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

/// Clients choose their tags, and a spreadsheet would run some as formulas. In many locales it starts a new cell at
/// each semicolon, so what follows one is guarded too.
fn as_text(text: &str) -> String {
    let guard = |(index, piece): (usize, &str)| {
        let is_formula =
            piece.trim_start_matches(|letter| letter == '"' || is_blank(letter)).starts_with(FORMULA_STARTS);
        if is_formula || (index == 0 && piece.starts_with(is_blank)) { format!("'{piece}") } else { piece.to_owned() }
    };
    text.split(';').enumerate().map(guard).collect::<Vec<_>>().join(";")
}

/// What an importer may strip from the start of a cell: white space, and whatever `Debug` does not take to be visible.
fn is_blank(letter: char) -> bool {
    letter.is_whitespace() || letter.is_control() || (!letter.is_ascii() && letter.escape_debug().len() > 1)
}
