//! Where the time goes between a machine's launch and its first token.

use std::time::Duration;

use aloft_policy::{Decision, since};
use aloft_types::Span;
use aloft_wire::admin::BootPhases;

use super::plane::ControlPlane;

impl ControlPlane {
    /// For the decision that a machine is ready. Its reason gains the phases, and its pool keeps them.
    pub(super) fn note_boot(&mut self, Decision { at, subject, reason, .. }: &mut Decision) {
        let Some((boot, machine)) = self.boots.remove(&**subject).zip(self.controller.machine(subject)) else { return };
        let (started_at, joined_at) = (machine.contract.started_at, boot.joined_at.unwrap_or(*at));
        let launched_at = boot.launched_at.unwrap_or(joined_at).min(joined_at);
        let after_join = since(joined_at, *at);
        let download = boot.loads.download.min(after_join);
        let warm_up = boot.loads.warm_up.min(after_join - download);
        let load = after_join - download - warm_up;
        let [launch_seconds, start_seconds, download_seconds, load_seconds, warm_up_seconds] =
            [since(started_at, launched_at), since(launched_at, joined_at), download, load, warm_up]
                .map(|time| time.as_millis() as f64 / 1e3);
        let phases = BootPhases { launch_seconds, start_seconds, download_seconds, load_seconds, warm_up_seconds };

        let parts = phases.named().map(|(name, seconds)| format!("{name} {}", Span(Duration::from_secs_f64(seconds))));
        *reason += &format!(" ({})", parts.join(", "));
        self.observer.count_boot(&self.pools[machine.contract.pool].name, phases);
        self.boot_phases.insert(machine.contract.pool, phases);
    }
}
