//! A machine's workers, one for each device, behind its one link to the gateway.

use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use aloft_types::CardReading;
use aloft_types::protocol::{Command, Message};
use parking_lot::Mutex;

use crate::roster::Roster;
use crate::{Loader, Outlet, Worker};

const GAUGE_INTERVAL: Duration = Duration::from_secs(1);

/// Reads the machine's cards.
pub type Gauge = Arc<dyn Fn() -> Vec<CardReading> + Send + Sync>;

/// Dropping it stops the workers.
pub struct Crew {
    workers: Vec<Worker>,
    roster: Arc<Mutex<Roster>>,
    gauge: Option<Gauge>,
}

/// One worker's hold on the outlet. When any worker lets go, the connection is over.
struct Share(Arc<SharedOutlet>);

type SharedOutlet = Mutex<Option<Outlet>>;

impl Crew {
    /// Starts a worker for each loader.
    pub fn spawn(loaders: Vec<Loader>, gauge: Option<Gauge>) -> std::io::Result<Self> {
        let roster = Arc::new(Mutex::new(Roster::new(loaders.len())));
        Ok(Self { workers: loaders.into_iter().map(Worker::spawn).collect::<Result<_, _>>()?, roster, gauge })
    }

    /// Ends the sequences of the connection before, and keeps its models. A crash drops `outlet`.
    pub fn connect(&self, outlet: Outlet) {
        let (outlet, connection) = (Arc::new(Mutex::new(Some(outlet))), self.roster.lock().reconnect());
        for (device, worker) in self.workers.iter().enumerate() {
            let (share, roster) = (Share(Arc::clone(&outlet)), Arc::clone(&self.roster));
            worker.connect(Box::new(move |message| {
                // The roster is free again by the time of the sending, which may lead straight to a command.
                let merged = roster.lock().merge(connection, device, message);
                merged.into_iter().for_each(|message| share.send(message));
            }));
        }
        if let Some(gauge) = self.gauge.clone() {
            let outlet = Arc::downgrade(&outlet);
            thread::spawn(move || report_cards(&gauge, &outlet));
        }
    }

    pub fn obey(&self, command: Command) {
        // Held to the end, so that every worker gets commands in the same order.
        let mut roster = self.roster.lock();
        roster.assign(command).into_iter().for_each(|(device, command)| self.workers[device].obey(command));
    }

    pub fn has_crashed(&self) -> bool {
        self.workers.iter().any(Worker::has_crashed)
    }

    pub(crate) fn stalled_checks(&self) -> u32 {
        self.workers.iter().map(Worker::stalled_checks).max().unwrap_or(0)
    }
}

impl Share {
    fn send(&self, message: Message) {
        if let Some(outlet) = &mut *self.0.lock() {
            outlet(message);
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.lock().take();
    }
}

/// Until the connection is over. It has a thread of its own because the driver may be slow to answer.
fn report_cards(gauge: &Gauge, outlet: &Weak<SharedOutlet>) {
    loop {
        let cards = gauge();
        let sent = outlet.upgrade().and_then(|outlet| outlet.lock().as_mut().map(|send| send(Message::Cards(cards))));
        if sent.is_none() {
            return;
        }
        thread::sleep(GAUGE_INTERVAL);
    }
}
