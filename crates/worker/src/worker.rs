//! A machine's workers, one for each device, behind its one link to the gateway.

use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use aloft_types::CardReading;
use aloft_types::protocol::{Command, Message};
use parking_lot::Mutex;

use crate::device_router::DeviceRouter;
use crate::{DeviceWorker, Loader, MessageSink};

const GAUGE_INTERVAL: Duration = Duration::from_secs(1);

/// Reads the machine's cards.
pub type GpuMonitor = Arc<dyn Fn() -> Vec<CardReading> + Send + Sync>;

/// Dropping it stops the workers.
pub struct Worker {
    workers: Vec<DeviceWorker>,
    router: Arc<Mutex<DeviceRouter>>,
    gauge: Option<GpuMonitor>,
}

/// One worker's hold on the outlet. When any worker lets go, the connection is over.
struct SinkHandle(Arc<SharedSink>);

type SharedSink = Mutex<Option<MessageSink>>;

impl Worker {
    /// Starts a worker for each loader.
    pub fn spawn(loaders: Vec<Loader>, gauge: Option<GpuMonitor>) -> std::io::Result<Self> {
        let router = Arc::new(Mutex::new(DeviceRouter::new(loaders.len())));
        Ok(Self { workers: loaders.into_iter().map(DeviceWorker::spawn).collect::<Result<_, _>>()?, router, gauge })
    }

    /// Ends the sequences of the connection before, and keeps its models. A crash drops `sink`.
    pub fn connect(&self, sink: MessageSink) {
        let (sink, connection) = (Arc::new(Mutex::new(Some(sink))), self.router.lock().reconnect());
        for (device, worker) in self.workers.iter().enumerate() {
            let (share, router) = (SinkHandle(Arc::clone(&sink)), Arc::clone(&self.router));
            worker.connect(Box::new(move |message| {
                // The roster is free again by the time of the sending, which may lead straight to a command.
                let merged = router.lock().merge(connection, device, message);
                merged.into_iter().for_each(|message| share.send(message));
            }));
        }
        if let Some(gauge) = self.gauge.clone() {
            let sink = Arc::downgrade(&sink);
            thread::spawn(move || report_cards(&gauge, &sink));
        }
    }

    pub fn obey(&self, command: Command) {
        // Held to the end, so that every worker gets commands in the same order.
        let mut router = self.router.lock();
        router.assign(command).into_iter().for_each(|(device, command)| self.workers[device].obey(command));
    }

    pub fn has_crashed(&self) -> bool {
        self.workers.iter().any(DeviceWorker::has_crashed)
    }

    pub(crate) fn stalled_checks(&self) -> u32 {
        self.workers.iter().map(DeviceWorker::stalled_checks).max().unwrap_or(0)
    }
}

impl SinkHandle {
    fn send(&self, message: Message) {
        if let Some(sink) = &mut *self.0.lock() {
            sink(message);
        }
    }
}

impl Drop for SinkHandle {
    fn drop(&mut self) {
        self.0.lock().take();
    }
}

/// Until the connection is over. It has a thread of its own because the driver may be slow to answer.
fn report_cards(gauge: &GpuMonitor, sink: &Weak<SharedSink>) {
    loop {
        let cards = gauge();
        let sent = sink.upgrade().and_then(|sink| sink.lock().as_mut().map(|send| send(Message::Gpus(cards))));
        if sent.is_none() {
            return;
        }
        thread::sleep(GAUGE_INTERVAL);
    }
}
