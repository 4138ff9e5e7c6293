//! A column of times, in any spelling that leaves no doubt about the gaps between them.

use anyhow::{Result, bail, ensure};
use jiff::Timestamp;
use jiff::civil::Date;

use super::sheet::{Row, decimal};

const MONTHS: [&str; 12] = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];
const DAY: f64 = 86_400.0;
/// A spreadsheet's own dates are days since 1900. These are the years 1982 to 2091.
const SERIAL_DAYS: std::ops::Range<f64> = 30_000.0..70_000.0;
/// So many times on whole minutes, with some the same, have lost their seconds.
const TELLING_ROWS: usize = 20;
const ROUNDED: &str = "its times have lost their seconds; format the column as yyyy-mm-dd hh:mm:ss.000";

/// Whole seconds, and a fraction: one `f64` would round the gaps.
type Moment = (i64, f64);

#[derive(Default)]
pub struct Clock {
    numbers: Vec<f64>,
    /// Each as it reads with the day first, and with the month first.
    dates: Vec<[Option<Moment>; 2]>,
}

impl Clock {
    pub fn add(&mut self, row: &Row, column: usize) -> Result<()> {
        match decimal(row.text(column)).filter(|_| self.dates.is_empty()) {
            Some(number) => self.numbers.push(number),
            None if !self.numbers.is_empty() => {
                return row.read(column, "a number, as the times before it are", |_| None);
            }
            None => {
                let what = "a date with a time to the second; format the column as yyyy-mm-dd hh:mm:ss.000";
                self.dates
                    .push(row.read(column, what, |cell| Some(readings(cell)?).filter(|both| *both != [None, None]))?);
            }
        }
        Ok(())
    }

    /// Seconds since the earliest.
    pub fn finish(self) -> Result<Vec<f64>> {
        if self.dates.is_empty() {
            return self.seconds_of_numbers();
        }
        let times = match [0, 1].map(|order| self.since_earliest(order)) {
            [Some(one), Some(other)] if one != other => {
                bail!("its dates could have the day or the month first; write them as yyyy-mm-dd")
            }
            [Some(times), _] | [_, Some(times)] => times,
            [None, None] => bail!("some of its dates have the day first, and some the month"),
        };
        let is_rounded = times.len() >= TELLING_ROWS
            && times.iter().all(|time| time % 60.0 == 0.0)
            && times.windows(2).any(|two| two[0] == two[1]);
        ensure!(!is_rounded, ROUNDED);
        Ok(times)
    }

    /// Their size tells their unit.
    fn seconds_of_numbers(&self) -> Result<Vec<f64>> {
        let (numbers, first) = (&self.numbers, self.numbers.iter().copied().fold(f64::INFINITY, f64::min));
        let are_multiples = |of: f64| numbers.iter().all(|number| (number / of - (number / of).round()).abs() < 1e-6);
        let is_serial = numbers.iter().all(|days| SERIAL_DAYS.contains(days) && days - first < 400.0);
        let unit = match first {
            _ if is_serial && !are_multiples(1.0) => DAY,
            1e17.. => 1e-9,
            1e14.. => 1e-6,
            1e11.. => 1e-3,
            _ => 1.0,
        };
        ensure!(
            unit != DAY || !are_multiples(1e-4),
            "its times are seconds, or day numbers that have lost theirs; start them from 0, or write them as dates"
        );
        // A spreadsheet saves a long number as it shows it, such as 1.70016E+12.
        let is_cut = first >= 1e9 && are_multiples(1e3 / unit) && numbers.windows(2).any(|two| two[0] == two[1]);
        ensure!(!is_cut, ROUNDED);
        Ok(numbers.iter().map(|number| (number - first) * unit).collect())
    }

    fn since_earliest(&self, order: usize) -> Option<Vec<f64>> {
        let moments: Vec<Moment> = self.dates.iter().map(|both| both[order]).collect::<Option<_>>()?;
        let first = moments.iter().copied().reduce(|a, b| if b < a { b } else { a })?;
        Some(moments.iter().map(|moment| (moment.0 - first.0) as f64 + (moment.1 - first.1)).collect())
    }
}

fn readings(cell: &str) -> Option<[Option<Moment>; 2]> {
    if let Ok(time) = cell.parse::<Timestamp>() {
        return Some([Some((time.as_second(), f64::from(time.subsec_nanosecond()) / 1e9)); 2]);
    }
    let cell = cell.to_lowercase();
    let (before, rest) = cell.split_once(':')?;
    let (date, hour) = before.split_at(before.trim_end_matches(|letter: char| letter.is_ascii_digit()).len());
    let (clock, suffix) = rest
        .split_at(rest.find(|letter: char| !letter.is_ascii_digit() && !":.,".contains(letter)).unwrap_or(rest.len()));
    let (minute, second) = clock.split_once(':').unwrap_or((clock, "0"));
    let (hour, minute, second) = (hour.parse::<i64>().ok()?, minute.parse::<i64>().ok()?, decimal(second)?);
    let hour = match suffix.trim() {
        "" | "z" | "utc" => hour,
        "am" => hour % 12,
        "pm" => hour % 12 + 12,
        _ => return None,
    };
    (hour < 24 && minute < 60 && second < 61.0).then_some(())?;
    let moment = |day: Date| {
        (day.duration_since(Date::ZERO).as_secs() + hour * 3_600 + minute * 60 + second as i64, second.fract())
    };
    Some(days(date)?.map(|day| day.map(moment)))
}

fn days(text: &str) -> Option<[Option<Date>; 2]> {
    let parts = text.split(|letter: char| !letter.is_ascii_digit()).filter(|part| !part.is_empty());
    let numbers: Vec<i16> = parts.map(|part| part.parse().ok()).collect::<Option<_>>()?;
    let named = (1..).zip(MONTHS).find_map(|(month, name)| text.contains(name).then_some(month));
    let date = |year: i16, month: i16, day: i16| {
        Date::new(if year < 100 { year + 2_000 } else { year }, month.try_into().ok()?, day.try_into().ok()?).ok()
    };
    Some(match (named, &numbers[..]) {
        (Some(month), &[year @ 1_000..=9_999, day] | &[day, year]) => [date(year, month, day); 2],
        (None, &[year @ 1_000..=9_999, month, day]) => [date(year, month, day); 2],
        (None, &[first, second, year]) => [date(year, second, first), date(year, first, second)],
        _ => return None,
    })
}
