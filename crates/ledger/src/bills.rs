//! The machines that are being billed.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use jiff::Timestamp;
use parking_lot::RwLock;

use crate::{Machine, RequestRow};

/// A machine's bill runs for as long as one of these is held for it.
pub struct Meter(Arc<OnceLock<Timestamp>>);

impl Meter {
    /// For a cloud that has a minimum charge.
    pub fn end_no_earlier_than(self, time: Timestamp) {
        let _ = self.0.set(time.max(Timestamp::now()));
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        let _ = self.0.set(Timestamp::now());
    }
}

/// By machine id, with one for each meter.
#[derive(Default)]
pub struct Bills(RwLock<BTreeMap<String, Vec<Bill>>>);

struct Bill {
    machine: Machine,
    ended_at: Arc<OnceLock<Timestamp>>,
}

/// Machines, and when each was last known to be running.
pub type Seen = Vec<(Machine, Timestamp)>;

impl Bills {
    pub fn open(&self, machine: Machine) -> Meter {
        let ended_at = Arc::default();
        let bill = Bill { machine, ended_at: Arc::clone(&ended_at) };
        self.0.write().entry(bill.machine.id.clone()).or_default().push(bill);
        Meter(ended_at)
    }

    pub fn running(&self) -> Vec<Machine> {
        let bills = self.0.read();
        bills.values().flatten().filter(|bill| bill.ended_at.get().is_none()).map(|bill| bill.machine.clone()).collect()
    }

    /// What is written with these rows, so that their machines' bills cover them.
    pub fn covering(&self, rows: &[RequestRow]) -> Seen {
        let bills = self.0.read();
        rows.iter().filter_map(|row| bills.get(&row.machine)).flatten().map(Bill::seen).collect()
    }

    /// Those that have ended, and with `running_too` the rest.
    pub fn due(&self, running_too: bool) -> Seen {
        let bills = self.0.read();
        bills.values().flatten().filter(|bill| running_too || bill.ended_at.get().is_some()).map(Bill::seen).collect()
    }

    /// Forgets the bills whose ends are among what has been written.
    pub fn forget_ended(&self, written: &Seen) {
        for (machine, seen_at) in written {
            let mut bills = self.0.write();
            let Some(own) = bills.get_mut(&machine.id) else { continue };
            own.retain(|bill| bill.ended_at.get().is_none_or(|ended_at| ended_at > seen_at));
            if own.is_empty() {
                bills.remove(&machine.id);
            }
        }
    }
}

impl Bill {
    fn seen(&self) -> (Machine, Timestamp) {
        (self.machine.clone(), self.ended_at.get().copied().unwrap_or_else(Timestamp::now))
    }
}
