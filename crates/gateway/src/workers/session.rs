//! One connection of one worker: its messages go to the requests, or to the control plane.

use std::sync::Arc;

use aloft_fleet::{JoinRequest, LinkId, WorkerEvent, WorkerLink};
use aloft_types::protocol::{Command, Hello, Message};

use super::link::Link;
use super::routing::Workers;

/// Dropping it moves the worker's requests elsewhere.
pub struct Session {
    workers: Arc<Workers>,
    id: LinkId,
    link: Arc<Link>,
    ending: String,
}

impl Session {
    /// `None` if the worker is no longer expected. `commands` is dropped when the gateway is done with the worker.
    pub(crate) async fn open(
        workers: &Arc<Workers>,
        request: JoinRequest,
        hello: Hello,
        commands: impl Fn(Command) + Send + 'static,
    ) -> Option<Self> {
        let shared = Arc::clone(workers);
        // The session is made on the control plane's thread, so that it ends in good order even if this call is dropped.
        let session = workers.control.ask(move |plane| {
            let (id, link) = plane.join(request, hello, |host| {
                let metrics = shared.metrics.for_link(&host.bill.pool);
                Link::new(host, Box::new(commands), metrics)
            })?;
            shared.routing.0.lock().links.insert(Arc::clone(&id.machine), Arc::clone(&link));
            Some(Self { workers: shared, id, link, ending: "its connection closed".into() })
        });
        session.await.ok()?
    }

    pub fn deliver(&self, message: Message) {
        match message {
            Message::Report(report) => self.link.deliver(report),
            Message::Stats(stats) => self.link.add_stats(stats),
            Message::Gpus(gpus) => self.link.set_gpus(gpus),
            Message::Loaded { model, speed, engine, times } => {
                self.report(WorkerEvent::Loaded { model, speed, engine, times })
            }
            Message::LoadFailed { model, problem } => self.report(WorkerEvent::LoadFailed { model, problem }),
            Message::Unloaded { model, problem } => self.report(WorkerEvent::Unloaded { model, problem }),
            Message::PreemptionNotice => self.report(WorkerEvent::PreemptionNotice),
            Message::Leaving => {
                let requests = self.workers.routing.disconnect(&self.id.machine, &self.link);
                self.report(WorkerEvent::Leaving { requests });
                self.link.shut_down();
            }
        }
    }

    /// `why` goes into the decision.
    pub fn end(mut self, why: String) {
        self.ending = why;
    }

    fn report(&self, event: WorkerEvent) {
        let id = self.id.clone();
        self.workers.control.tell(move |plane| plane.handle_worker_event(&id, event));
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let requests = self.workers.routing.disconnect(&self.id.machine, &self.link);
        let why = std::mem::take(&mut self.ending);
        self.report(WorkerEvent::Disconnected { why, requests });
        self.link.close();
    }
}
