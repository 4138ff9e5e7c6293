//! Single values, read as people write them. A problem here completes a sentence such as "`ttl` …".

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use aloft_types::{HourlyRate, Named, NanoUsd};
use bytesize::ByteSize;
use toml::de::DeValue;

use crate::Problem;
use crate::table::suggest;

const MAX_BYTES: u64 = 1 << 46;
const MAX_DURATION: Duration = Duration::from_secs(366 * 24 * 3600);

pub fn string(value: &DeValue<'_>) -> Result<String, Problem> {
    let text = value.as_str().ok_or_else(|| Problem::new(format!("must be a string, not {}", describe(value))))?;
    match text.trim() {
        "" => Err(Problem::new("is empty")),
        text => Ok(text.to_owned()),
    }
}

/// A list, or one string standing for a list of one.
pub fn strings(value: &DeValue<'_>) -> Result<Vec<String>, Problem> {
    match value.as_array() {
        Some(items) => {
            items.iter().map(|item| string(item.get_ref()).map_err(|problem| problem.at(item.span()))).collect()
        }
        None => Ok(vec![string(value)?]),
    }
}

pub fn boolean(value: &DeValue<'_>) -> Result<bool, Problem> {
    value.as_bool().ok_or_else(|| Problem::new(format!("must be true or false, not {}", describe(value))))
}

pub fn count(range: RangeInclusive<usize>) -> impl FnOnce(&DeValue<'_>) -> Result<usize, Problem> {
    move |value| {
        let count = spelling(value).parse().ok().filter(|count| range.contains(count));
        let (least, most) = range.into_inner();
        count.ok_or_else(|| {
            Problem::new(format!("must be a whole number from {least} to {most}, not {}", describe(value)))
        })
    }
}

pub fn bytes(value: &DeValue<'_>) -> Result<u64, Problem> {
    let text = spelling(value);
    // A bare 256 could be bytes or megabytes.
    let has_unit = text == "0" || text.ends_with(char::is_alphabetic);
    let size = text.parse::<ByteSize>().ok().filter(|size| has_unit && size.0 <= MAX_BYTES);
    size.map(|size| size.0).ok_or_else(|| {
        Problem::new(format!("must be a size with a unit, up to 64 TiB, not {}", describe(value)))
            .hint("write it like \"256 MiB\" or \"80GB\"")
    })
}

pub fn duration(value: &DeValue<'_>) -> Result<Duration, Problem> {
    // In lower case, because to the parser "5M" is five months.
    let duration = humantime::parse_duration(&spelling(value).to_lowercase()).ok();
    duration.filter(|duration| !duration.is_zero() && *duration <= MAX_DURATION).ok_or_else(|| {
        Problem::new(format!("must be a time with a unit, above zero and up to a year, not {}", describe(value)))
            .hint("write it like \"30s\", \"5 min\" or \"1h\"")
    })
}

pub fn rate(value: &DeValue<'_>) -> Result<HourlyRate, Problem> {
    parse_rate(&spelling(value))
}

pub fn parse_rate(text: &str) -> Result<HourlyRate, Problem> {
    text.trim_start_matches('$').parse().ok().and_then(HourlyRate::from_usd).ok_or_else(|| {
        Problem::new(format!("must be a number of dollars from 0 to {}", HourlyRate::MAX_USD))
            .hint("write it like 0.10")
    })
}

pub fn dollars(value: &DeValue<'_>) -> Result<NanoUsd, Problem> {
    spelling(value).trim_start_matches('$').parse().ok().and_then(NanoUsd::from_usd).ok_or_else(|| {
        Problem::new(format!("must be a number of dollars from 0 to {}, not {}", NanoUsd::MAX_USD, describe(value)))
    })
}

pub fn address(value: &DeValue<'_>) -> Result<SocketAddr, Problem> {
    parse_address(&spelling(value))
}

/// A port alone means loopback.
pub fn parse_address(text: &str) -> Result<SocketAddr, Problem> {
    let on_loopback = text
        .to_lowercase()
        .trim_start_matches("localhost:")
        .parse()
        .map(|port: u16| (Ipv4Addr::LOCALHOST, port).into());
    on_loopback
        .or(text.parse())
        .map_err(|_| Problem::new("must be an IP address and a port").hint("write it like \"127.0.0.1:8080\""))
}

pub fn name<T: Named>(value: &DeValue<'_>) -> Result<T, Problem> {
    parse_name(&string(value)?)
}

pub fn parse_name<T: Named>(text: &str) -> Result<T, Problem> {
    T::from_name(text).ok_or_else(|| not_one_of(text, &T::names()))
}

/// For a key whose every allowed value means the same.
pub fn one_of(choices: &[&str]) -> impl FnOnce(&DeValue<'_>) -> Result<(), Problem> {
    move |value| match string(value)? {
        text if choices.iter().any(|choice| choice.eq_ignore_ascii_case(&text)) => Ok(()),
        text => Err(not_one_of(&text, choices)),
    }
}

pub fn not_one_of(text: &str, choices: &[&str]) -> Problem {
    Problem::new(format!("cannot be {text:?}")).hint(suggest(text, choices))
}

/// A string's contents or a number's digits, so that quotes around a number change nothing.
fn spelling(value: &DeValue<'_>) -> String {
    match value {
        DeValue::String(text) => text.trim().to_owned(),
        DeValue::Integer(integer) => integer.to_string(),
        DeValue::Float(float) => float.to_string(),
        _ => String::new(),
    }
}

fn describe(value: &DeValue<'_>) -> String {
    match value {
        DeValue::String(text) => format!("{text:?}"),
        DeValue::Integer(_) | DeValue::Float(_) => spelling(value),
        DeValue::Array(_) => "a list".into(),
        other => format!("a {}", other.type_str()),
    }
}
