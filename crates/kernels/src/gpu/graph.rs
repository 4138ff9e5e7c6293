//! Work that is recorded once, and run many times.

use std::collections::HashMap;

use candle_core::{Result, Tensor, TensorId};

use super::recording::Recording;
use super::{Gpu, Replay};

pub struct Graph {
    replay: Replay,
    /// It has their addresses, so they must live as long as it does.
    _borrowed: HashMap<TensorId, Tensor>,
}

impl Graph {
    /// On whatever its tensors hold by now.
    pub fn run(&self) -> Result<()> {
        (self.replay)()
    }
}

impl Gpu {
    /// Records `work` in place of doing it. It must use only this `Gpu`'s operations, and keep no tensor that they return.
    pub fn record(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Graph> {
        *self.recording.lock() = Some(Recording::default());
        let replay = self.driver.record(work);
        let borrowed = self.recording.lock().take().unwrap_or_default().borrowed;
        Ok(Graph { replay: replay?, _borrowed: borrowed })
    }

    pub(super) fn note_made(&self, tensor: &Tensor) {
        if let Some(recording) = &mut *self.recording.lock() {
            recording.made.insert(tensor.id());
        }
    }

    pub(super) fn note_used<'a>(&self, tensors: impl IntoIterator<Item = &'a Tensor>) {
        if let Some(Recording { made, borrowed }) = &mut *self.recording.lock() {
            let others = tensors.into_iter().filter(|tensor| !made.contains(&tensor.id()));
            borrowed.extend(others.map(|tensor| (tensor.id(), tensor.clone())));
        }
    }
}
