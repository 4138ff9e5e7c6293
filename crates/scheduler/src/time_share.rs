//! Shares one device's time among priorities, and among its models.
//!
//! The highest priority that has work takes the turns, and its models alternate. Each lower priority has an account, as
//! in deficit round robin: it earns credit while it waits, and spends the credit on turns of its own, or on tokens in
//! live steps. So it always gets a share of the time, and the credit bounds how much it slows the others.
//!
//! A step stops when a higher priority arrives. If that is for another model, the step is suspended, and counts as one
//! when it has ended. Otherwise it is abandoned. Later steps are sized to fit between such arrivals, which then lose
//! little work and wait for a shorter layer. If steps are abandoned even so, one is protected.

use std::time::{Duration, Instant};

use aloft_types::{Named, Priority};

/// How many times as long a priority may take because of a lower one, unless its sequences say otherwise.
pub const DEFAULT_SLOWDOWN: f64 = 1.5;
/// The part of the allowed slowdown that is planned for, since steps vary.
const MARGIN: f64 = 0.85;
/// Steps are sized for this many to fit between two arrivals of a higher priority. With a whole number, regular
/// arrivals would catch each last step just before its end.
const STEPS_PER_GAP: f64 = 3.25;
/// After this many steps in a row have been disturbed, the next is not abandoned.
const MOST_DISTURBED_STEPS: u32 = 2;

const LOWER_PRIORITIES: [Priority; 2] = [Priority::Interactive, Priority::Background];

/// What one model has to do. The arrays are by priority.
#[derive(Debug, Clone, Copy)]
pub struct Demand {
    pub is_ready: [bool; 3],
    /// When the priority last had tokens in a step.
    pub last_run: [Option<Instant>; 3],
    /// The highest priority that is decoding, other than background.
    pub decoding: Option<Priority>,
    /// A shorter step would spend too much of its time reading the weights.
    pub least_turn: Duration,
}

/// The right to one step.
#[derive(Debug, Clone, Copy)]
pub struct Turn {
    /// An index into the demands.
    pub model: usize,
    /// The step leaves out higher priorities.
    pub priority: Priority,
    /// The highest priority that has work on the device. If that is not `priority`, the turn is paid for with credit.
    pub highest: Priority,
    /// The step must run to its end. Otherwise it stops for a priority above `highest`.
    pub is_protected: bool,
    /// The time that the step should fit in.
    pub length: Option<Duration>,
    /// The time that background tokens may add to a live step.
    pub background: Duration,
}

/// What came of a turn.
#[derive(Debug, Clone, Copy)]
pub struct StepTime {
    /// The highest in the step.
    pub priority: Priority,
    pub time: Duration,
    /// The part of that time which background tokens added to a live step, if it had any.
    pub background: Option<Duration>,
    /// How much its sequences let background work slow them.
    pub slowdown: f64,
    pub is_abandoned: bool,
    /// How often it stopped for a higher priority, and was resumed.
    pub resumptions: u32,
}

#[derive(Default)]
pub struct TimeShare {
    /// By priority.
    accounts: [Account; 3],
}

/// Times are in seconds.
#[derive(Default)]
struct Account {
    /// Negative after a step has taken longer than was due.
    credit: f64,
    latest_earning: f64,
    /// A higher priority has run since it arrived, so a turn now does not come ahead of its first step.
    may_spend: bool,
    is_beside_decode: bool,
    /// Steps in a row during which a higher priority arrived.
    disturbed_steps: u32,
    /// The usual time that its steps have run between such arrivals, and the time since the last.
    gap: Option<f64>,
    undisturbed: f64,
}

impl Turn {
    /// For a model that has the device to itself, and runs priorities strictly in order.
    pub fn unshared(priority: Priority) -> Self {
        Self { model: 0, priority, highest: priority, is_protected: false, length: None, background: Duration::ZERO }
    }
}

impl TimeShare {
    /// `None` if no model is ready.
    pub fn next_turn(&mut self, demands: &[Demand]) -> Option<Turn> {
        let decoding = demands.iter().filter_map(|demand| demand.decoding).min();
        for priority in LOWER_PRIORITIES {
            let account = &mut self.accounts[priority as usize];
            if demands.iter().all(|demand| !demand.is_ready[priority as usize]) {
                *account = Account { credit: account.credit, ..Account::default() };
            }
            account.update(next_in_line(demands, priority).is_some(), decoding.is_some_and(|other| other < priority));
        }

        let (model, highest) =
            Priority::ALL.iter().find_map(|&priority| Some((next_in_line(demands, priority)?, priority)))?;
        let due = LOWER_PRIORITIES.into_iter().filter(|&priority| priority > highest).find_map(|priority| {
            let model = next_in_line(demands, priority)?;
            self.accounts[priority as usize].is_due(&demands[model]).then_some((model, priority))
        });
        let (model, priority) = due.unwrap_or((model, highest));

        let account = &self.accounts[priority as usize];
        let length = account.turn_length(due.is_some()).map(|length| seconds(length).max(demands[model].least_turn));
        let takes_background = due.is_none() && next_in_line(demands, Priority::Background) == Some(model);
        let background = if takes_background { self.accounts[Priority::Background as usize].allowance() } else { 0.0 };
        Some(Turn {
            model,
            priority,
            highest,
            is_protected: account.is_protected(),
            length,
            background: seconds(background),
        })
    }

    /// `is_disturbed` says that a priority above the turn's `highest` arrived during the step.
    pub fn record(&mut self, turn: &Turn, step: StepTime, is_disturbed: bool) {
        let time = (step.time - step.background.unwrap_or_default()).as_secs_f64();
        let own = &mut self.accounts[step.priority as usize];
        if step.is_abandoned {
            // Lost time is none of its share, so it counts against a debt as waiting does.
            own.credit = (own.credit + earning(time, DEFAULT_SLOWDOWN)).min(own.credit.max(0.0));
        } else if is_disturbed || turn.highest < step.priority {
            own.spend(time);
        } else {
            // It kept nobody waiting. That is part of its share, but runs up no debt.
            own.credit = (own.credit - time).max(own.credit.min(0.0));
            own.may_spend = false;
        }
        own.note_step(time, &step, is_disturbed);

        if !step.is_abandoned {
            for lower in LOWER_PRIORITIES.into_iter().filter(|&lower| lower > step.priority) {
                let slowdown = if lower == Priority::Background { step.slowdown } else { DEFAULT_SLOWDOWN };
                self.accounts[lower as usize].earn(earning(time, slowdown));
            }
            if let Some(added) = step.background {
                let background = &mut self.accounts[Priority::Background as usize];
                background.spend(added.as_secs_f64());
                background.disturbed_steps = 0;
            }
        }
        if is_disturbed {
            self.note_arrival();
            self.accounts[step.priority as usize].may_spend = turn.is_protected;
        }
    }

    /// A higher priority has arrived, and no credit may be spent ahead of its first step.
    pub fn note_arrival(&mut self) {
        self.accounts.iter_mut().for_each(|account| account.may_spend = false);
    }
}

impl Account {
    fn update(&mut self, is_waiting: bool, is_beside_decode: bool) {
        if !is_waiting {
            self.credit = self.credit.min(0.0);
        } else if is_beside_decode && !self.is_beside_decode {
            // What a prefill has earned would otherwise be spent on the first few tokens after it.
            self.credit = (self.credit - self.latest_earning).max(self.credit.min(0.0));
            self.latest_earning = 0.0;
        }
        self.is_beside_decode = is_beside_decode;
    }

    /// Tokens in a live step cost less than a turn, so a model that is decoding has one step in which to take them.
    fn is_due(&self, demand: &Demand) -> bool {
        let reserved = if demand.decoding.is_some() { self.latest_earning } else { 0.0 };
        self.may_spend && self.credit - reserved > demand.least_turn.as_secs_f64()
    }

    fn is_protected(&self) -> bool {
        self.disturbed_steps >= MOST_DISTURBED_STEPS && self.credit >= 0.0
    }

    fn turn_length(&self, is_paid: bool) -> Option<f64> {
        match self.gap.map(|gap| gap.max(self.undisturbed) / STEPS_PER_GAP) {
            Some(between_arrivals) if self.is_protected() => Some(between_arrivals.max(self.credit)),
            between_arrivals if is_paid => Some(between_arrivals.unwrap_or(f64::MAX).min(self.credit)),
            between_arrivals => between_arrivals,
        }
    }

    /// What it may add to one live step.
    fn allowance(&self) -> f64 {
        self.credit.min(self.latest_earning / MARGIN)
    }

    fn earn(&mut self, time: f64) {
        self.credit += time;
        self.latest_earning = time;
        self.may_spend = true;
    }

    /// It never owes more than one step.
    fn spend(&mut self, time: f64) {
        self.credit = self.credit.min(self.credit.max(0.0) - time);
    }

    fn note_step(&mut self, time: f64, step: &StepTime, is_disturbed: bool) {
        self.undisturbed += time;
        let arrivals = step.resumptions + u32::from(is_disturbed);
        if arrivals > 0 {
            let latest = std::mem::take(&mut self.undisturbed) / f64::from(arrivals);
            self.gap = Some(self.gap.map_or(latest, |known| known.midpoint(latest)));
        }
        self.disturbed_steps = if is_disturbed { self.disturbed_steps.saturating_add(1) } else { 0 };
    }
}

/// The model that has waited longest to run this priority. Interactive work that is in its model's critical steps is
/// not waiting.
fn next_in_line(demands: &[Demand], priority: Priority) -> Option<usize> {
    let (own, critical) = (priority as usize, Priority::Critical as usize);
    let is_waiting = |Demand { is_ready, last_run, .. }: &Demand| {
        let shares_steps =
            priority == Priority::Interactive && is_ready[critical] && last_run[own] >= last_run[critical];
        is_ready[own] && !shares_steps
    };
    (0..demands.len()).filter(|&model| is_waiting(&demands[model])).min_by_key(|&model| demands[model].last_run[own])
}

fn earning(time: f64, slowdown: f64) -> f64 {
    time * (slowdown - 1.0) * MARGIN
}

/// A debt is no time at all.
fn seconds(time: f64) -> Duration {
    Duration::try_from_secs_f64(time).unwrap_or_default()
}
