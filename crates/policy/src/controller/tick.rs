//! The order of the controller's decisions.

use jiff::Timestamp;

use super::state::Controller;

impl Controller {
    pub fn tick(&mut self, now: Timestamp) {
        self.enforce_deadlines(now);
        self.replace_failing(now);
        self.replace_outdated(now);
        self.keep_under_max_rate(now);
        self.keep_minimums(now);
        self.make_room_for_long_sequences(now);
        let plan = self.grow(now);
        self.place(now, &plan);
        self.shrink(now, &plan);
        self.move_back_to_spot(now, &plan);
        self.share_memory(now);
        self.finish_loading(now);
    }
}
