//! The spot machines that there are to be had, as numbered places that open and close.

use std::collections::HashMap;

use crate::traffic::{SpotEvent, exponential};

/// Where there is no trace, the mean time until a place that was lost opens again.
const MEAN_ABSENCE: f64 = 600.0;
/// A trace shorter than this would repeat too fast to mean anything, and stands as it ends.
const LEAST_PERIOD: f64 = 60.0;

#[derive(Debug, Clone, Copy)]
pub struct Change {
    pub at: f64,
    pub place: usize,
    pub opens: bool,
}

/// A node takes the lowest place that is closed. A trace that is too short repeats, and at each
/// repeat the places go back to how they began.
pub fn from_trace(events: &[SpotEvent], duration: f64) -> Vec<Change> {
    let (start, mut places, mut open, mut once) =
        (events.first().map_or(0.0, |first| first.at), HashMap::new(), Vec::new(), Vec::new());
    for SpotEvent { at, is_grant, node } in events {
        let place = match (is_grant, places.contains_key(node)) {
            (true, false) => {
                *places.entry(node).or_insert(open.iter().position(|open: &bool| !open).unwrap_or(open.len()))
            }
            (false, true) => places.remove(node).unwrap_or_default(),
            _ => continue,
        };
        open.resize(open.len().max(place + 1), false);
        open[place] = *is_grant;
        once.push(Change { at: at - start, place, opens: *is_grant });
    }
    let Some(period) = once.last().map(|last| last.at).filter(|&period| period >= LEAST_PERIOD) else { return once };
    let at_start = once.iter().take_while(|change| change.at == 0.0 && change.opens).count();
    once.extend((at_start..open.len()).filter(|&place| open[place]).map(|place| Change {
        at: period,
        place,
        opens: false,
    }));
    let repeat = |number| once.iter().map(move |change| Change { at: change.at + number as f64 * period, ..*change });
    (0..(duration / period).ceil() as usize).flat_map(repeat).collect()
}

/// Each place closes by itself, at random.
pub fn made_up(places: usize, mean_lifetime: f64, duration: f64, seed: u64) -> Vec<Change> {
    let (mut random, mut changes) = (fastrand::Rng::with_seed(!seed), Vec::new());
    for place in 0..places {
        let (mut at, mut opens) = (0.0, true);
        while at < duration {
            changes.push(Change { at, place, opens });
            (at, opens) = (at + exponential(&mut random) * if opens { mean_lifetime } else { MEAN_ABSENCE }, !opens);
        }
    }
    changes.sort_by(|a, b| a.at.total_cmp(&b.at));
    changes
}
