//! What reaches a device's thread, and where its messages go.

use std::sync::Arc;

use aloft_grammar::Constraint;
use aloft_types::model::Model;
use aloft_types::protocol::{Command, Message, Replica, Report, Sequence};

/// Finds a model's files and reads them. It runs on a thread of its own, beside the steps of other models.
pub type Loader = Arc<dyn Fn(&Replica) -> Result<Box<dyn Model>, String> + Send + Sync>;

/// Where a worker's messages go. It must not block.
pub type MessageSink = Box<dyn FnMut(Message) + Send>;

/// A sequence, and its place in its grammar.
pub type Compiled = (Sequence, Result<Constraint, String>);

pub enum Input {
    Command(Command),
    Connect(MessageSink),
    Loaded(Replica, Result<Box<dyn Model>, String>),
    Compiled(u64, Vec<Compiled>),
    Stop,
}

pub fn send(sink: &mut MessageSink, report: Report) {
    if !report.is_empty() {
        sink(Message::Report(report));
    }
}
