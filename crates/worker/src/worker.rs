//! A machine's devices, behind its one link to the gateway.

use std::collections::HashSet;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use aloft_grammar::Pool;
use aloft_managed::{AdapterLocator, BusyClock, Engines, Host};
use aloft_types::protocol::{Command, Message};
use aloft_types::{GpuReading, Span};
use parking_lot::Mutex;

use crate::device::DeviceWorker;
use crate::device_router::DeviceRouter;
use crate::device_timer::DeviceTimer;
use crate::input::{Loader, MessageSink};
use crate::watchdog::{CHECK_INTERVAL, MAX_STALLED_CHECKS};

const GPU_REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// Reads the memory, utilization and power of the machine's GPUs.
pub type GpuMonitor = Arc<dyn Fn() -> Vec<GpuReading> + Send + Sync>;

/// Dropping it stops its devices' threads.
pub struct Worker {
    devices: Vec<DeviceWorker>,
    router: Arc<Mutex<DeviceRouter>>,
    engines: Option<Engines>,
    /// The models that go to those, and not to the devices' threads.
    managed: Mutex<HashSet<String>>,
    gpu_monitor: Option<GpuMonitor>,
    sink: Mutex<Weak<SharedSink>>,
}

/// One device's handle on the sink. When any device lets go, the connection is over.
struct SinkHandle(Arc<SharedSink>);

type SharedSink = Mutex<Option<MessageSink>>;

impl Worker {
    /// Starts a device for each loader. With no `host` it runs no managed engines, and with no loaders only those.
    pub fn spawn(loaders: Vec<Loader>, host: Option<Host>, gpu_monitor: Option<GpuMonitor>) -> std::io::Result<Self> {
        let router = Arc::new(Mutex::new(DeviceRouter::new(loaders.len())));
        let clock = host.as_ref().map_or_else(|| BusyClock::new(loaders.len()).into(), |host| Arc::clone(&host.clock));
        let grammars = Pool::spawn(thread::available_parallelism().map_or(1, usize::from))?;
        let timer = |index| DeviceTimer::new(Arc::clone(&clock), index);
        let in_place: AdapterLocator = Arc::new(|files| Ok(files.folder().ok_or("it is not on this machine")?.into()));
        let locate = host.as_ref().map_or(in_place, |host| Arc::clone(&host.locate_adapter));
        let spawn =
            |(index, loader)| DeviceWorker::spawn(loader, Arc::clone(&locate), timer(index), Arc::clone(&grammars));
        let devices = loaders.into_iter().enumerate().map(spawn).collect::<Result<_, _>>()?;
        let engines = host.map(Engines::spawn).transpose()?;
        Ok(Self { devices, router, engines, managed: Mutex::default(), gpu_monitor, sink: Mutex::default() })
    }

    /// Ends the sequences of the connection before, and keeps its models. A crash or a hang drops `sink`.
    pub fn connect(&self, sink: MessageSink) {
        let sink = Arc::new(Mutex::new(Some(sink)));
        *self.sink.lock() = Arc::downgrade(&sink);
        let connection = self.router.lock().reconnect();
        for (index, device) in self.devices.iter().enumerate() {
            let (handle, router) = (SinkHandle(Arc::clone(&sink)), Arc::clone(&self.router));
            device.connect(Box::new(move |message| {
                // The router is free again by the time of the sending, which may lead straight to a command.
                let merged = router.lock().merge(connection, index, message);
                if let Some(message) = merged {
                    handle.send(message);
                }
            }));
        }
        if let Some(engines) = &self.engines {
            let handle = SinkHandle(Arc::clone(&sink));
            engines.connect(Box::new(move |message| _ = handle.send(message)));
        }
        if let Some(monitor) = self.gpu_monitor.clone() {
            let sink = Arc::downgrade(&sink);
            thread::spawn(move || report_gpus(&monitor, &sink));
        }
    }

    pub fn obey(&self, command: Command) {
        // Locked to the end, so that every device gets commands in the same order.
        let mut router = self.router.lock();
        let (own, managed) = self.divide(command);
        for (index, command) in own.into_iter().flat_map(|command| router.assign(command)) {
            self.devices[index].obey(command);
        }
        if let Some((engines, command)) = self.engines.as_ref().zip(managed) {
            engines.obey(command);
        }
    }

    /// A command's part for aloft's own engine, and its part for managed engines.
    fn divide(&self, command: Command) -> (Option<Command>, Option<Command>) {
        let mut managed = self.managed.lock();
        let model = match &command {
            _ if self.devices.is_empty() => return (None, Some(command)),
            Command::SetReplicas(replicas) => {
                let (theirs, own): (Vec<_>, _) = replicas.iter().cloned().partition(|replica| replica.engine.is_some());
                *managed = theirs.into_iter().map(|replica| replica.model).collect();
                return (Some(Command::SetReplicas(own)), Some(command));
            }
            Command::Cancel(_) | Command::Shutdown => return (Some(command.clone()), Some(command)),
            // Sequences that start together are of one request.
            Command::Start(sequences) => sequences.first().map(|first| &first.model),
            Command::SetVocabulary { model, .. } => Some(model),
        };
        if model.is_some_and(|model| managed.contains(model)) { (None, Some(command)) } else { (Some(command), None) }
    }

    pub fn has_crashed(&self) -> bool {
        self.devices.iter().any(DeviceWorker::has_crashed) || self.engines.as_ref().is_some_and(Engines::has_crashed)
    }

    /// Completes if a device crashes or hangs, and says which. The connection is closed by then, so the gateway moves
    /// its requests. A thread that has hung cannot be killed, so the process should end.
    pub async fn failure(&self) -> String {
        let problem = loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            if self.has_crashed() {
                break "the worker crashed".into();
            } else if self.devices.iter().any(|device| device.watchdog.check()) {
                break format!("a step has made no progress for {}", Span(CHECK_INTERVAL * MAX_STALLED_CHECKS));
            }
        };
        if let Some(sink) = self.sink.lock().upgrade() {
            sink.lock().take();
        }
        problem
    }
}

impl SinkHandle {
    fn send(&self, message: Message) -> bool {
        send(&self.0, message)
    }
}

impl Drop for SinkHandle {
    fn drop(&mut self) {
        self.0.lock().take();
    }
}

/// False once the connection is over.
fn send(sink: &SharedSink, message: Message) -> bool {
    sink.lock().as_mut().map(|sink| sink(message)).is_some()
}

/// It has a thread of its own because the driver may be slow to answer.
fn report_gpus(monitor: &GpuMonitor, sink: &Weak<SharedSink>) {
    loop {
        let message = Message::Gpus(monitor());
        if !sink.upgrade().is_some_and(|sink| send(&sink, message)) {
            return;
        }
        thread::sleep(GPU_REPORT_INTERVAL);
    }
}
