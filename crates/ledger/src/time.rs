//! Times as the tables hold them, in microseconds.

use jiff::Timestamp;

pub const MICROS_PER_HOUR: i64 = 3_600_000_000;
pub const MICROS_PER_DAY: i64 = 24 * MICROS_PER_HOUR;

pub fn timestamp(micros: i64) -> Timestamp {
    Timestamp::from_microsecond(micros).unwrap_or(Timestamp::MAX)
}

pub fn start_of_hour(micros: i64) -> i64 {
    micros - micros.rem_euclid(MICROS_PER_HOUR)
}
