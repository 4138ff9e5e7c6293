//! The scaler's control law, and all of its constants.
//!
//! It is feedforward control with an integral trim. For each model:
//!
//! ```text
//! rate     = max(min(level + trend + backlog, overshoot limit), burst reserve, seasonal forecast)
//! load     = rate × device time per token                  in machines
//! machines = load + headroom × √load                       square-root staffing
//! ```
//!
//! The rate is the offered load, which no decision of the scaler changes. Only two terms feed back: the backlog, which
//! the overshoot limit bounds, and the headroom, which integrates the share of late requests over hours.
//!
//! Times are in seconds.

// Level and trend: a short and a long moving average of the offered tokens.

/// The short average covers a third of the boot time, within these bounds.
pub const LEAST_WINDOW: f64 = 10.0;
pub const MOST_WINDOW: f64 = 30.0;
/// The long average covers this many short ones.
pub const TREND_WINDOWS: f64 = 4.0;
/// A gap between the two of fewer standard errors than this is noise. Following noise rents for its highest peaks.
pub const NOISE_ERRORS: f64 = 2.0;
/// The size of a running sequence is averaged over this.
pub const SIZE_WINDOW: f64 = 120.0;

// Backlog.

/// Waiting requests are to be gone within this many boot times.
pub const BACKLOG_BOOTS: f64 = 2.0;
/// A step in the load makes both a steep trend and a backlog. Together they may ask for this much of the level.
pub const MAX_OVERSHOOT: f64 = 1.3;
/// Requests that stay late for one boot time, or for this long, add a machine whatever the estimates say.
pub const MAX_PATIENCE: f64 = 30.0;

// Burst reserve: capacity for peaks that end before a machine could boot.

/// A burst's height is its average over this many of a request's durations, since batches absorb anything shorter.
pub const BURST_DURATIONS: f64 = 2.5;
pub const LEAST_BURST_WINDOW: f64 = 10.0;
/// A request's duration is averaged over this.
pub const DURATION_WINDOW: f64 = 900.0;
/// With a fallback that is paid by the token, the rate is sampled this often to find where a machine pays.
pub const BURST_SAMPLE_INTERVAL: f64 = 10.0;
/// A burst begins when the level grows by this factor, and ends when it shrinks by it.
pub const BURST_SWING: f64 = 2.0;
/// A burst is remembered for this many boot times, and for no longer than the limit.
pub const BURST_MEMORY_BOOTS: f64 = 15.0;
pub const MAX_BURST_MEMORY: f64 = 3_600.0;
/// Two such bursts are remembered for at least this many times their gap, so that the reserve lasts until a third is due.
pub const BURST_MEMORY_GAPS: f64 = 2.1;
/// Bursts are frequent if there have been this many, within this many of those times.
pub const FREQUENT_BURSTS: f64 = 6.0;
pub const FREQUENT_BURST_MEMORIES: f64 = 3.0;

// Seasonal forecast: rises that came at the same time on earlier days.

/// A rise of less than this share of the level is left to the trend.
pub const LEAST_SEASONAL_RISE: f64 = 0.15;

// Headroom.

/// The share of requests that may start late.
pub const LATE_SHARE: f64 = 0.004;
pub const FIRST_HEADROOM: f64 = 0.4;
pub const LEAST_HEADROOM: f64 = 0.0;
pub const MOST_HEADROOM: f64 = 4.0;
/// With no late request, the headroom falls by 1 in this long. Any faster, and it chases each mishap.
pub const HEADROOM_SETTLING: f64 = 172_800.0;
/// The same with a fallback that is paid by the token, where a mistake costs money and no request.
pub const BRIDGED_SETTLING: f64 = 21_600.0;
/// A period in which every request is late counts as no more than this many times the share.
pub const MAX_LATE_EXCESS: f64 = 50.0;
/// Late requests are counted over this.
pub const LATE_WINDOW: f64 = 60.0;
/// Hysteresis: a machine is spare only with this much more headroom, so that a steady load does not flap.
pub const SPARE_GAP: f64 = 0.3;

// The weights on pools' prices.

/// A spot pool that has all the spot machines counts as this much more expensive, since they may go together.
pub const CROWDING: f64 = 0.25;
/// On-demand counts as a little more expensive than the most crowded spot pool does.
pub const ON_DEMAND_HANDICAP: f64 = 1.3;
/// A spot pool that has just lost a machine may lose the next too.
pub const JUST_PREEMPTED: f64 = 1.5;
/// A preemption wastes this many boot times of a machine: its successor's boot, and the headroom that covers it.
pub const BOOTS_PER_PREEMPTION: f64 = 2.0;
/// A pool's preemption rate is averaged over a week, and starts from this much machine time with none.
pub const PREEMPTION_WINDOW: f64 = 604_800.0;
pub const PREEMPTION_PRIOR: f64 = 3_600.0;
