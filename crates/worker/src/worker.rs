//! A machine's devices, behind its one link to the gateway.

use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use aloft_types::protocol::{Command, Message};
use aloft_types::{GpuReading, Span};
use parking_lot::Mutex;

use crate::device::DeviceWorker;
use crate::device_router::DeviceRouter;
use crate::input::{Loader, MessageSink};
use crate::watchdog::{CHECK_INTERVAL, MAX_STALLED_CHECKS};

const GPU_REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// Reads the memory, utilization and power of the machine's GPUs.
pub type GpuMonitor = Arc<dyn Fn() -> Vec<GpuReading> + Send + Sync>;

/// Dropping it stops its devices' threads.
pub struct Worker {
    devices: Vec<DeviceWorker>,
    router: Arc<Mutex<DeviceRouter>>,
    gpu_monitor: Option<GpuMonitor>,
    sink: Mutex<Weak<SharedSink>>,
}

/// One device's handle on the sink. When any device lets go, the connection is over.
struct SinkHandle(Arc<SharedSink>);

type SharedSink = Mutex<Option<MessageSink>>;

impl Worker {
    /// Starts a device for each loader.
    pub fn spawn(loaders: Vec<Loader>, gpu_monitor: Option<GpuMonitor>) -> std::io::Result<Self> {
        let router = Arc::new(Mutex::new(DeviceRouter::new(loaders.len())));
        let devices = loaders.into_iter().map(DeviceWorker::spawn).collect::<Result<_, _>>()?;
        Ok(Self { devices, router, gpu_monitor, sink: Mutex::default() })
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
                    send(&handle.0, message);
                }
            }));
        }
        if let Some(monitor) = self.gpu_monitor.clone() {
            let sink = Arc::downgrade(&sink);
            thread::spawn(move || report_gpus(&monitor, &sink));
        }
    }

    pub fn obey(&self, command: Command) {
        // Locked to the end, so that every device gets commands in the same order.
        let mut router = self.router.lock();
        for (index, command) in router.assign(command) {
            self.devices[index].obey(command);
        }
    }

    pub fn has_crashed(&self) -> bool {
        self.devices.iter().any(DeviceWorker::has_crashed)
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
