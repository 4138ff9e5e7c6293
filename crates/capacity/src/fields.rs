//! Values in scenarios and profiles, read as `models.toml` has them.

use std::collections::BTreeMap;
use std::io::Read;
use std::ops::RangeInclusive;
use std::path::Path;

use aloft_registry::{parse_bytes, parse_duration, parse_name, parse_window, read_text};
use aloft_types::{Named, Schedule};
use anyhow::{Context, Result, anyhow, ensure};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};

const MAX_TRACE_BYTES: u64 = 1 << 30;

pub fn read_toml<T: DeserializeOwned>(path: &Path) -> Result<T> {
    ensure!(path.is_file(), "there is no file {}", path.display());
    let text = read_text(path).map_err(|problem| anyhow!("{} {problem}", path.display()))?;
    toml::from_str(text.trim_start_matches('\u{feff}')).with_context(|| path.display().to_string())
}

/// A spreadsheet's "Unicode text" is UTF-16. In any other encoding, only words that are not read can differ.
pub fn read_data(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_TRACE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_TRACE_BYTES, "it is larger than 1 GiB; cut it to the period that matters");
    let wide = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match bytes[..] {
        [0xff, 0xfe, ..] => wide(u16::from_le_bytes),
        [0xfe, 0xff, ..] => wide(u16::from_be_bytes),
        _ => String::from_utf8_lossy(&bytes).into_owned(),
    };
    ensure!(!text.contains('\0'), "it is not text; save it as CSV, uncompressed");
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

pub fn within(name: &str, value: f64, range: RangeInclusive<f64>) -> Result<()> {
    ensure!(range.contains(&value), "`{name}` must be from {} to {}, not {value}", range.start(), range.end());
    Ok(())
}

pub fn seconds<'de, D: Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
    match &*String::deserialize(input)? {
        "0s" => Ok(0.0),
        text => parse_duration(text)
            .map(|time| time.as_secs_f64())
            .map_err(|problem| D::Error::custom(format!("it {problem}"))),
    }
}

pub fn some_seconds<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    seconds(input).map(Some)
}

pub fn some_bytes<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    parse_bytes(&String::deserialize(input)?).map(Some).map_err(|problem| D::Error::custom(format!("it {problem}")))
}

/// In the simulated clock's own time, so there is no time zone.
pub fn schedule<'de, D: Deserializer<'de>>(input: D) -> Result<Schedule, D::Error> {
    let mut schedule = Schedule::default();
    for (text, minimum) in BTreeMap::<String, usize>::deserialize(input)? {
        let window = parse_window(&text).map_err(|problem| D::Error::custom(format!("it {problem}")))?;
        schedule.minimums.push((window, minimum));
    }
    Ok(schedule)
}

pub fn name<'de, D: Deserializer<'de>, T: Named>(input: D) -> Result<T, D::Error> {
    parse_name(&String::deserialize(input)?).map_err(|problem| D::Error::custom(format!("it {problem}")))
}

pub fn some_name<'de, D: Deserializer<'de>, T: Named>(deserializer: D) -> Result<Option<T>, D::Error> {
    name(deserializer).map(Some)
}
