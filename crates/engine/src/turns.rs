//! Has the engines of one device take turns, as [`TimeShare`] says.

use aloft_scheduler::{Demand, TimeShare};
use aloft_types::Priority;
use aloft_types::protocol::Report;

use crate::engine::Engine;

#[derive(Default)]
pub struct Turns(TimeShare);

impl Turns {
    /// Runs one step, if any engine [is ready](Engine::is_ready). `outranked` says whether work has arrived, and is yet
    /// to be given to an engine, whose priority is higher than the one that it is asked about.
    pub fn take(
        &mut self,
        engines: &mut [&mut Engine],
        send: &mut impl FnMut(Report),
        outranked: &mut impl FnMut(Priority) -> bool,
    ) {
        let demands: Vec<Demand> = engines.iter().map(|engine| engine.demand()).collect();
        let Some(turn) = self.0.next_turn(&demands) else { return };
        let is_alone = demands.iter().filter(|demand| demand.is_ready.contains(&true)).count() == 1;
        // A step that the device has begun comes before any turn.
        let model = engines.iter().position(|engine| engine.has_launched()).unwrap_or(turn.model);
        let engine = &mut *engines[model];
        engine.allow_overlap(is_alone && turn.priority == turn.highest);
        if let Some((own, abandoned)) = engine.make_way_for(&turn) {
            self.0.record(&own, abandoned, true);
        }
        if let Some(step) = engine.take_turn(&turn, send, &mut || outranked(turn.highest) && !turn.is_protected) {
            self.0.record(&turn, step, outranked(turn.highest));
        } else if engine.is_suspended() {
            self.0.note_arrival();
        }
    }
}
