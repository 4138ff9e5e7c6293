//! Printing for people.

use std::io::{self, Write};

use aloft_types::NanoUsd;
use comfy_table::{CellAlignment, Table};
use serde_json::Value;

/// A reader that has seen enough, such as `head`, is no error.
pub fn print(text: &str) -> io::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome,
    }
}

/// JSON escapes only the first 32 control characters by itself. The others can only be in strings.
pub fn print_json(value: &Value) -> io::Result<()> {
    let mut text = String::new();
    for letter in format!("{value:#}\n").chars() {
        if letter != '\n' && is_control(letter) {
            text += &format!("\\u{:04x}", u32::from(letter));
        } else {
            text.push(letter);
        }
    }
    print(&text)
}

/// The first `text_columns` are aligned left, and the rest are numbers.
pub fn table(header: &[&str], text_columns: usize, rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(comfy_table::presets::NOTHING).set_header(header.iter().map(|name| printable(name)));
    table.add_rows(rows.into_iter().map(|row| row.iter().map(|cell| printable(cell)).collect::<Vec<_>>()));
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2)).set_cell_alignment(if index < text_columns {
            CellAlignment::Left
        } else {
            CellAlignment::Right
        });
    }
    table.trim_fmt() + "\n"
}

/// A JSON string as a cell.
pub fn cell(value: &Value) -> String {
    value.as_str().unwrap_or("-").to_owned()
}

pub fn usd(amount: impl Into<Option<f64>>) -> String {
    or_dash(amount.into().and_then(NanoUsd::from_usd))
}

/// A JSON number of milliseconds as a cell.
pub fn milliseconds(value: &Value) -> String {
    or_dash(value.as_f64().map(|ms| if ms < 1e3 { format!("{ms:.1} ms") } else { format!("{:.2} s", ms / 1e3) }))
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// The items of a JSON list.
pub fn items(list: &Value) -> std::slice::Iter<'_, Value> {
    list.as_array().map_or(&[][..], Vec::as_slice).iter()
}

/// Clients choose their tags, and a terminal would obey control characters in them.
pub fn printable(text: &str) -> String {
    text.chars()
        .map(|letter| if is_control(letter) { letter.escape_default().collect() } else { letter.to_string() })
        .collect()
}

/// With Unicode's line breaks, and the characters that change the order in which text is shown.
fn is_control(letter: char) -> bool {
    letter.is_control()
        || matches!(letter, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}
