//! What becomes of machines.

use aloft_policy::MachineId;
use aloft_types::memory::MemoryShare;

use super::{World, fit};
use crate::simulate::events::Event;
use crate::simulate::setting::Fit;
use crate::simulate::worker::Replica;

/// The heartbeats that a gateway misses before it gives a worker up.
const SILENT_BEATS: u32 = 6;

impl World<'_> {
    pub(super) fn join(&mut self, number: usize) {
        let machine = &mut self.cloud.machines[number];
        if machine.ended.is_some() {
            return;
        }
        let capacity = self.setting.pools[machine.pool].capacity();
        machine.is_up = self.fleet.controller.joined(self.events.clock(), &machine.id, capacity, "simulated");
        if !machine.is_up {
            let id = machine.id.clone();
            self.cloud.terminate(self.events.now(), &mut self.fleet.controller, &id);
        }
        self.hurry();
    }

    pub(super) fn set_replicas(&mut self, id: &MachineId, shares: &[(usize, MemoryShare)]) {
        let Some(number) = self.cloud.number(id) else { return };
        let machine = &mut self.cloud.machines[number];
        if !machine.is_up {
            return;
        }
        let replica = |&(model, share): &(usize, MemoryShare)| {
            let Fit { profile, needs, .. } = fit(self.setting, machine.pool, model);
            Replica { model, profile, kv_tokens: needs.kv_tokens(share).min(profile.kv_tokens()) }
        };
        let wanted = shares.iter().map(replica).collect();
        let displaced = machine.worker.set_replicas(wanted);
        if let Some(end) = machine.worker.interrupt(self.events.now()) {
            self.events.schedule(end, Event::StepsEnd(number));
        }
        for request in displaced {
            self.assigned.remove(&request.id);
            self.migrate(request);
        }
        self.load_missing(number);
    }

    pub(super) fn load_missing(&mut self, number: usize) {
        while let Some(model) = self.cloud.machines[number].worker.begin_load() {
            let seconds = self.setting.models[model].spec.load_time;
            if seconds > 0.0 {
                return self.events.schedule(self.events.now() + seconds, Event::Loaded(number));
            }
            self.end_load(number);
        }
    }

    pub(super) fn end_load(&mut self, number: usize) {
        let machine = &mut self.cloud.machines[number];
        if machine.is_up
            && let Some(Replica { model, profile, .. }) = machine.worker.end_load()
        {
            self.fleet.controller.loaded(self.events.clock(), &machine.id, model, profile.speed());
            self.models[model].loads += usize::from(self.events.now() >= self.start);
        }
    }

    pub(super) fn follow_market(&mut self, index: usize) {
        let Some((number, has_notice)) = self.cloud.follow_market(&mut self.events, index) else { return };
        if has_notice {
            self.fleet.leave(self.events.clock(), &self.cloud.machines[number].id);
            self.act();
            self.tick();
        } else {
            let silence = aloft_link::HEARTBEAT * SILENT_BEATS;
            self.events.schedule(self.events.now() + silence.as_secs_f64(), Event::Missed(number));
        }
    }

    pub(super) fn give_up_on(&mut self, number: usize) {
        let id = self.cloud.machines[number].id.clone();
        let clock = self.events.clock();
        self.fleet.disconnect(clock, &id, "nothing was heard");
        self.fleet.controller.missing(clock, &id);
        self.act();
        self.cloud.terminate(self.events.now(), &mut self.fleet.controller, &id);
    }
}
