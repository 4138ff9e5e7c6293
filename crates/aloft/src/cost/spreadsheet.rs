//! CSV that is safe to open in a spreadsheet.

use anyhow::Result;
use serde_json::Value;

pub fn csv<'a>(header: impl Iterator<Item = &'a str>, rows: impl Iterator<Item = Vec<Value>>) -> Result<String> {
    let field = |value: &Value| match value {
        // A spreadsheet would run such a cell as a formula, and clients choose their tags.
        Value::String(text) if text.starts_with(['=', '+', '-', '@', '\t', '\r']) => format!("'{text}"),
        Value::String(text) => text.clone(),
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
