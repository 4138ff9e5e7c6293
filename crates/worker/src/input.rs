//! What reaches a device's thread, and where its messages go.

use std::sync::Arc;

use aloft_types::Priority;
use aloft_types::model::{LoadedAdapter, Model};
use aloft_types::protocol::{Command, LoadTimes, Message, Replica, Report, SequenceId};

/// Finds a model's files and reads them. It runs on a thread of its own, beside the steps of other models.
pub type Loader = Arc<dyn Fn(&Replica, &mut LoadTimes) -> Result<Box<dyn Model>, String> + Send + Sync>;

pub struct Weights {
    pub model: Box<dyn Model>,
    pub draft: Option<Box<dyn Model>>,
    pub times: LoadTimes,
}

/// Where a worker's messages go. It must not block.
pub type MessageSink = Box<dyn FnMut(Message) + Send>;

pub enum Input {
    Command(Command),
    Connect(MessageSink),
    Loaded(Box<Replica>, Result<Weights, String>),
    AdapterLoaded {
        model: String,
        id: Arc<str>,
        outcome: Result<LoadedAdapter, String>,
    },
    /// A sequence has the grammar mask that it was waiting for.
    MaskReady(SequenceId, Priority),
    Stop,
}

pub fn send(sink: &mut MessageSink, report: Report) {
    if !report.is_empty() {
        sink(Message::Report(report));
    }
}
