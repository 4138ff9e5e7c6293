//! Sharing the time of a step among its jobs, by the work that each caused.

use std::time::Duration;

use aloft_types::DeviceTime;
use aloft_types::model::Speed;

use crate::progress::Work;

/// Each job pays for its own tokens, and for an equal part of what the step would take with none. The shares add up to
/// no more than `time`.
pub fn share(time: Duration, work: &[Work], speed: Speed) -> Vec<DeviceTime> {
    let per_token = speed.per_input_token.as_secs_f64().max(f64::MIN_POSITIVE);
    let overhead = (speed.per_output_token.as_secs_f64() - per_token).max(0.0) / work.len() as f64;
    let weight = |work: &Work| overhead + (work.prefill + work.decode).max(1) as f64 * per_token;
    let whole: f64 = work.iter().map(weight).sum();
    let share = |work: &Work| {
        let part = |share: f64| Duration::from_nanos((time.as_nanos() as f64 * share) as u64);
        let own = weight(work) / whole;
        let prefill_share = work.prefill as f64 / (work.prefill + work.decode).max(1) as f64;
        DeviceTime {
            input: part(own * prefill_share),
            output: part(own * (1.0 - prefill_share)),
            prefill_tokens: work.prefill,
            ..DeviceTime::default()
        }
    };
    work.iter().map(share).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const SPEED: Speed =
        Speed { per_input_token: Duration::from_micros(100), per_output_token: Duration::from_millis(10) };

    #[test]
    fn a_long_prefill_pays_for_the_step_that_it_slows() {
        let work = [Work { prefill: 2_000, ..Work::default() }, Work { decode: 1, ..Work::default() }];
        let shares = share(Duration::from_millis(210), &work, SPEED);
        assert_eq!((shares[0].input.as_millis(), shares[0].output), (204, Duration::ZERO));
        assert_eq!((shares[1].input, shares[1].output.as_millis()), (Duration::ZERO, 5));
    }

    #[test]
    fn shares_add_up_to_the_step() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..1_000 {
            let time = Duration::from_nanos(random.u64(..1 << 36));
            let jobs = random.usize(1..300);
            let job = |_| Work {
                prefill: random.usize(..3) * random.usize(..9_000),
                decode: random.usize(..3),
                ..Work::default()
            };
            let work: Vec<Work> = (0..jobs).map(job).collect();
            let sum: Duration = share(time, &work, SPEED).iter().map(|share| share.total()).sum();
            assert!(sum <= time && time - sum <= Duration::from_nanos(2 * jobs as u64), "{sum:?} of {time:?}");
        }
    }
}
