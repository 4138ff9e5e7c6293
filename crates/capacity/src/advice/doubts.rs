//! Where a replay would not be a fair picture of the deployment.

use aloft_registry::Registry;

use super::history::History;
use super::replay::{Replay, answering};
use crate::tables::dollars;

/// Past these shares, of the requests and of the machine time, the replay has too little of the real load.
const MAX_REFUSED_SHARE: f64 = 0.05;
const MAX_LEFT_OUT_SHARE: f64 = 0.2;
const MAX_BILL_RATIO: f64 = 1.25;

#[derive(Default)]
pub struct Doubts {
    pub notes: Vec<String>,
    /// Advice could shrink a fleet that is needed.
    pub are_serious: bool,
}

pub fn of_traffic(replay: &Replay<'_>, registry: &Registry) -> Doubts {
    let (history, mut doubts) = (replay.history, Doubts::default());
    let refused = history.refused_requests as f64;
    if refused > (refused + history.requests.len() as f64) * MAX_REFUSED_SHARE {
        doubts.notes.push(format!(
            "{refused} requests were refused for want of capacity, and cannot be replayed. Add capacity first."
        ));
        doubts.are_serious = true;
    }
    let mut seconds = history.seconds_by_model();
    seconds.retain(|name, _| registry.upstreams.iter().all(|upstream| upstream.name != answering(registry, name)));
    let all_seconds: f64 = seconds.values().sum();
    seconds.retain(|name, own| *own > 0.0 && !replay.can_run(registry, name));
    for name in seconds.keys() {
        doubts.notes.push(format!("The requests of `{name}` are not replayed, since the registry has no such model or no machine for it. If it was renamed, keep its old name in `aliases`."));
    }
    doubts.are_serious |= seconds.values().sum::<f64>() > all_seconds * MAX_LEFT_OUT_SHARE;
    if doubts.are_serious {
        doubts.notes.push("The replay would lack too much of the load, so there is no advice. A shorter --last may leave that time out.".into());
    }
    doubts
}

/// `replayed` is what the machines cost in the replay of the registry as it is.
pub fn of_bill(history: &History, replayed: f64) -> Option<String> {
    let billed: f64 = history.pools.values().map(|pool| pool.billed_usd).sum();
    (billed.max(replayed) > billed.min(replayed) * MAX_BILL_RATIO).then(|| {
        let [billed, replayed] = [billed, replayed].map(dollars);
        format!(
            "The machines were billed {billed}, and cost {replayed} in the replay. The registry may have changed, or the gateway \
             been stopped. Savings are against the registry as it is now, running all the time."
        )
    })
}
