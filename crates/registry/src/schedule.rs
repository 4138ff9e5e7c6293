//! Times of the week: a `schedule` of minimums, and the windows that it shares with `off_peak`.

use aloft_types::{Schedule, Window};
use jiff::civil::Time;
use jiff::tz::TimeZone;

use crate::Problem;
use crate::table::Table;
use crate::values::{count, string};

pub const MAX_WINDOWS: usize = 32;
const DAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];

/// Reads `schedule` and `time_zone`. No minimum may pass `most`, which `limit` explains.
pub fn schedule(table: &Table<'_>, most: usize, limit: &str) -> Result<Schedule, Problem> {
    let example = |problem: Problem| problem.hint("write it like: schedule = { \"Mon-Fri 08:00-18:00\" = 4 }");
    let windows = table.table("schedule", "").map_err(example)?;
    if let Some(entry) = windows.entries.get(MAX_WINDOWS) {
        return Err(entry.problem(format!("a `schedule` may have {MAX_WINDOWS} windows")));
    } else if let Some(entry) = table.entry("time_zone").filter(|_| windows.entries.is_empty()) {
        return Err(example(entry.problem("`time_zone` applies only to a `schedule`")));
    }
    let mut minimums = Vec::new();
    for entry in &windows.entries {
        let window = parse_window(entry.key).map_err(|problem| {
            Problem { message: format!("`schedule` {}", problem.message), ..problem }.at(entry.key_span.clone())
        })?;
        let minimum = windows.get(entry.key, |value| count(0..=most)(value).map_err(|problem| problem.hint(limit)))?;
        minimums.extend(minimum.map(|minimum| (window, minimum)));
    }
    Ok(Schedule { minimums, zone: time_zone(table)? })
}

pub fn time_zone(table: &Table<'_>) -> Result<TimeZone, Problem> {
    let zone = table.get("time_zone", |value| {
        let name = string(value)?;
        let unknown = || Problem::new(format!("cannot be {name:?}")).hint("name it like \"Europe/Berlin\" or \"UTC\"");
        TimeZone::get(&name).ok().filter(|zone| !zone.is_unknown()).ok_or_else(unknown)
    })?;
    Ok(zone.unwrap_or(TimeZone::UTC))
}

pub fn parse_window(text: &str) -> Result<Window, Problem> {
    window(text).ok_or_else(|| {
        Problem::new(format!("cannot have {text:?}"))
            .hint("write it like \"22:00-06:00\", \"Sat-Sun\" or \"Mon-Fri 19:00-07:00\"")
    })
}

/// Days, hours, or days and then hours.
fn window(text: &str) -> Option<Window> {
    let text: String = text.to_lowercase().replace(['–', '—'], "-").split_whitespace().collect();
    let (days, hours) = text.split_at(text.find(|letter: char| letter.is_ascii_digit()).unwrap_or(text.len()));
    let time = |text: &str| if text == "24:00" { Some(Time::MIN) } else { Time::strptime("%H:%M", text).ok() };
    let (start, end) = if hours.is_empty() { ("24:00", "24:00") } else { hours.split_once('-')? };
    let days = if days.is_empty() { [true; 7] } else { weekdays(days.trim_end_matches(','))? };
    Some(Window { days, start: time(start)?, end: time(end)? })
}

fn weekdays(text: &str) -> Option<[bool; 7]> {
    let day = |name: &str| DAYS.iter().position(|day| name.len() >= 3 && day.starts_with(name));
    let mut days = [false; 7];
    for range in text.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last) = (day(first)?, day(last)?);
        for day in first..=first + (last + 7 - first) % 7 {
            days[day % 7] = true;
        }
    }
    Some(days)
}
