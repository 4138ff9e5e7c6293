//! Single values, read as people write them. A problem here completes a sentence such as "`ttl` …".

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use aloft_types::{HourlyRate, Named, NanoUsd};
use bytesize::ByteSize;
use jiff::civil::Time;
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
    parse_bytes(&spelling(value)).map_err(|problem| problem.but_was(value))
}

pub fn parse_bytes(text: &str) -> Result<u64, Problem> {
    // A bare 256 could be bytes or megabytes.
    let has_unit = text == "0" || text.ends_with(char::is_alphabetic);
    let size = text.parse::<ByteSize>().ok().filter(|size| has_unit && size.0 <= MAX_BYTES);
    size.map(|size| size.0).ok_or_else(|| {
        Problem::new("must be a size with a unit, up to 64 TiB").hint("write it like \"256 MiB\" or \"80GB\"")
    })
}

pub fn duration(value: &DeValue<'_>) -> Result<Duration, Problem> {
    parse_duration(&spelling(value)).map_err(|problem| problem.but_was(value))
}

pub fn parse_duration(text: &str) -> Result<Duration, Problem> {
    // In lower case, because to the parser "5M" is five months.
    let duration = humantime::parse_duration(&text.to_lowercase()).ok();
    duration.filter(|duration| !duration.is_zero() && *duration <= MAX_DURATION).ok_or_else(|| {
        Problem::new("must be a time with a unit, above zero and up to a year")
            .hint("write it like \"30s\", \"5 min\" or \"1h\"")
    })
}

pub fn time_of_day(value: &DeValue<'_>) -> Result<Time, Problem> {
    let text = value.as_datetime().map_or_else(|| spelling(value), ToString::to_string);
    let time = ["%H:%M", "%H:%M:%S"].iter().find_map(|form| Time::strptime(form, &text).ok());
    time.ok_or_else(|| Problem::new("must be a time of day in UTC").but_was(value).hint("write it like \"17:30\""))
}

/// A gateway's address, as an HTTP URL with no slash or `/v1` at its end.
pub fn parse_url(text: &str) -> Result<String, Problem> {
    let (scheme, rest) = text.trim().split_once("://").unwrap_or(("http", text.trim()));
    let rest = rest.trim_end_matches('/').trim_end_matches("/v1");
    let is_plain = is_plain_address(rest);
    match &*scheme.to_lowercase() {
        "http" | "ws" if is_plain => Ok(format!("http://{rest}")),
        "https" | "wss" if is_plain => Ok(format!("https://{rest}")),
        _ => Err(Problem::new("must be the gateway's URL")
            .hint("write it like \"https://aloft.example.com\" or \"ws://10.0.0.5:8080\"")),
    }
}

/// With no slash at its end.
pub fn http_url(value: &DeValue<'_>) -> Result<String, Problem> {
    let url = string(value)?;
    match url.split_once("://") {
        Some(("http" | "https", rest)) if is_plain_address(rest) => Ok(url.trim_end_matches('/').into()),
        _ => Err(Problem::new("must be a plain URL that starts with https:// or http://")),
    }
}

/// The name of an environment variable that holds a secret.
pub fn variable(value: &DeValue<'_>) -> Result<String, Problem> {
    match string(value)? {
        name if name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_') => Ok(name),
        _ => Err(Problem::new("must be the name of an environment variable, not the secret itself")),
    }
}

pub fn number(value: &DeValue<'_>) -> Option<f64> {
    spelling(value).parse().ok()
}

pub fn fraction(value: &DeValue<'_>) -> Result<f64, Problem> {
    let share = number(value).filter(|share| (0.0..=1.0).contains(share));
    share.ok_or_else(|| Problem::new("must be a number from 0 to 1").but_was(value))
}

pub fn factor(range: RangeInclusive<f32>) -> impl FnOnce(&DeValue<'_>) -> Result<f32, Problem> {
    move |value| {
        let factor = spelling(value).parse().ok().filter(|factor| range.contains(factor));
        let (least, most) = range.into_inner();
        factor.ok_or_else(|| Problem::new(format!("must be a number from {least} to {most}")).but_was(value))
    }
}

/// As browsers write them: a scheme, a host, and a port unless it is the usual one.
pub fn origins(value: &DeValue<'_>) -> Result<Vec<String>, Problem> {
    let origin = |text: String| match text.to_lowercase().trim_end_matches('/').split_once("://") {
        _ if text == "*" => Ok(text),
        Some((scheme, host)) if is_plain_address(scheme) && is_plain_address(host) && !host.contains('/') => {
            let usual = match scheme {
                "https" => ":443",
                "http" => ":80",
                _ => "",
            };
            Ok(format!("{scheme}://{}", host.strip_suffix(usual).unwrap_or(host)))
        }
        _ => Err(Problem::new(format!("cannot have {text:?}"))
            .hint("write it like \"https://app.example.com\", with no path, or \"*\"")),
    };
    strings(value)?.into_iter().map(origin).collect()
}

/// A host, a port and a path, with nothing that could be a secret or need escaping.
pub fn is_plain_address(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '[')
        && text.chars().all(|letter| letter.is_ascii_alphanumeric() || "-._:/[]".contains(letter))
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
    parse_name(
        &string(value)
            .map_err(|problem| problem.hint(format!("write one of these, in quotes: {}", T::names().join(", "))))?,
    )
}

pub fn parse_name<T: Named>(text: &str) -> Result<T, Problem> {
    T::from_name(text).ok_or_else(|| not_one_of(text, &T::names()))
}

pub fn one_of<'a>(choices: &[&'a str]) -> impl FnOnce(&DeValue<'_>) -> Result<&'a str, Problem> {
    move |value| {
        let text = string(value)?;
        let choice = choices.iter().find(|choice| choice.eq_ignore_ascii_case(&text));
        choice.copied().ok_or_else(|| not_one_of(&text, choices))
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

impl Problem {
    pub(crate) fn but_was(mut self, value: &DeValue<'_>) -> Self {
        self.message += &format!(", not {}", describe(value));
        self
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
