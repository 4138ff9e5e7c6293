//! Dealing a split's requests among its arms.

use std::collections::BTreeMap;

use aloft_policy::{ArmChange, ArmHealth};
use aloft_registry::Split;
use aloft_types::{ApiError, ErrorKind};
use jiff::Timestamp;
use parking_lot::Mutex;

/// How each arm has been doing, by its split's name and its own. A reload starts afresh.
#[derive(Default)]
pub struct Arms(Mutex<BTreeMap<(String, String), Arm>>);

#[derive(Default)]
struct Arm {
    health: ArmHealth,
    latest_error: String,
}

impl Arms {
    /// The first of `user`'s arms that has not been `tried` and is not dropped. A first try always gets one.
    pub fn deal<'a>(&self, split: &'a Split, user: Option<&str>, tried: &[String]) -> Option<&'a str> {
        let ranked = ranked(split, user);
        let (now, mut arms) = (Timestamp::now(), self.0.lock());
        let mut has_turn = |name: &str| {
            arms.get_mut(&(split.name.clone(), name.to_owned())).is_none_or(|arm| arm.health.take_turn(now))
        };
        let mut untried = ranked.iter().filter(|name| tried.iter().all(|other| other != *name));
        untried.find(|name| has_turn(name)).or(ranked.first().filter(|_| tried.is_empty())).copied()
    }

    /// Takes in how a request began on an arm, and returns any news for the operator.
    pub fn record(&self, split: &str, name: &str, error: Option<&ApiError>) -> Option<String> {
        if error.is_some_and(|error| !is_fault(error.kind)) {
            return None;
        }
        let mut arms = self.0.lock();
        let arm = arms.entry((split.to_owned(), name.to_owned())).or_default();
        if let Some(error) = error {
            arm.latest_error.clone_from(&error.message);
        }
        Some(match arm.health.record(Timestamp::now(), error.is_some())? {
            ArmChange::Dropped => format!(
                "`{name}` is failing, so it is taken out of the split `{split}` until a trial request succeeds: {}",
                arm.latest_error
            ),
            ArmChange::Restored => format!("`{name}` answers again, and is back in the split `{split}`."),
        })
    }

    /// Each with its latest error.
    pub fn dropped(&self, split: &str) -> Vec<(String, String)> {
        let arms = self.0.lock();
        let dropped = arms.iter().filter(|((own, _), arm)| own == split && arm.health.is_dropped());
        dropped.map(|((_, name), arm)| (name.clone(), arm.latest_error.clone())).collect()
    }
}

/// The arm itself is broken. One that is only busy keeps its share.
pub fn is_fault(kind: ErrorKind) -> bool {
    use ErrorKind::*;
    matches!(kind, NoWorker | WorkersLost | ModelFailed | UpstreamFailed | UpstreamTimeout)
}

/// Weighted rendezvous hashing: a user keeps their arm on every gateway, and raising one weight moves users only to that arm.
pub fn ranked<'a>(split: &'a Split, user: Option<&str>) -> Vec<&'a str> {
    let draw = |arm: &str| {
        let Some(user) = user else { return fastrand::f64() };
        let hash = blake3::hash([&*split.name, arm, user].join("\0").as_bytes());
        let bits = hash.as_bytes()[..6].iter().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        bits as f64 / (1_u64 << 48) as f64
    };
    let weighted = split.shares.iter().filter(|(_, weight)| *weight > 0);
    let mut scored = Vec::from_iter(weighted.map(|(arm, weight)| (-draw(arm).ln() / *weight as f64, &**arm)));
    scored.sort_by(|a, b| a.0.total_cmp(&b.0));
    scored.into_iter().map(|(_, arm)| arm).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_follow_the_weights_and_move_only_towards_an_arm_that_gains() {
        let on_new = |weight: usize| {
            let split = Split {
                name: "chat".into(),
                aliases: Vec::new(),
                shares: vec![("old".into(), 100 - weight), ("new".into(), weight)],
            };
            Vec::from_iter((0..4_000).filter(|user| ranked(&split, Some(&user.to_string()))[0] == "new"))
        };
        let (few, many) = (on_new(10), on_new(50));
        assert!(
            (340..460).contains(&few.len()) && (1_900..2_100).contains(&many.len()),
            "{} {}",
            few.len(),
            many.len()
        );
        assert!(few.iter().all(|user| many.contains(user)));
    }
}
