//! The seam between the step loop and the arithmetic. No tensor crosses it.

use std::any::Any;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

pub use crate::page::{KvLayout, LEAST_WINDOW_CHUNK, NO_PAGE, PAGE_TOKENS, PageId};
pub use crate::speed::Speed;

use crate::TokenId;
use crate::draw::{Draw, Drawn};

/// The most rows of logits that a model holds at once in the host's memory.
pub const LOGIT_ROWS: usize = 32;

/// Set in an encoder's token to mark it as part of the second text of a pair.
pub const SECOND_SEGMENT: TokenId = 1 << 31;

/// With a row's number, it stands for the token that a [`Pipeline`] is still drawing for that row of the step before.
pub const PENDING: TokenId = 1 << 30;

pub type ModelError = Box<dyn std::error::Error + Send + Sync>;

/// A LoRA adapter, in the form that its model takes. Its memory is freed with the last of these.
pub type LoadedAdapter = Arc<dyn Any + Send + Sync>;

/// Reads an adapter's folder for one model. It runs on a thread of its own, beside that model's steps.
pub type AdapterLoader = Arc<dyn Fn(&Path) -> Result<LoadedAdapter, ModelError> + Send + Sync>;

/// Some rows of a step's results.
pub struct Rows<'a> {
    pub values: &'a [f32],
    pub width: usize,
    /// Runs so many tasks on the model's threads, which are idle meanwhile.
    pub for_each: &'a dyn Fn(usize, Task<'_>),
}

pub type Task<'a> = &'a (dyn Fn(usize) + Sync);

/// A loaded model and its KV cache.
pub trait Model: Send {
    /// Runs one step, and hands each wanted row of logits to `emit`, in the order of `chunks`.
    ///
    /// A chunk may read pages that an earlier chunk of the same step writes.
    /// Until the first row is out, the model now and then asks `interrupt` whether to stop.
    fn forward(
        &mut self,
        chunks: &[Chunk<'_>],
        emit: &mut dyn FnMut(&[f32]),
        interrupt: &mut dyn FnMut() -> bool,
    ) -> Result<Pass, ModelError>;

    /// Goes on with the latest step, which had these `chunks` and was [suspended](Pass::Suspended).
    fn resume(
        &mut self,
        chunks: &[Chunk<'_>],
        emit: &mut dyn FnMut(&[f32]),
        interrupt: &mut dyn FnMut() -> bool,
    ) -> Result<Pass, ModelError> {
        self.forward(chunks, emit, interrupt)
    }

    /// [`Self::forward`] or [`Self::resume`], with as many rows at a time as the model has.
    fn run(
        &mut self,
        chunks: &[Chunk<'_>],
        is_resumed: bool,
        emit: &mut dyn FnMut(Rows<'_>),
        interrupt: &mut dyn FnMut() -> bool,
    ) -> Result<Pass, ModelError> {
        let emit = &mut |row: &[f32]| {
            emit(Rows { values: row, width: row.len(), for_each: &|tasks, run| (0..tasks).for_each(run) })
        };
        if is_resumed { self.resume(chunks, emit, interrupt) } else { self.forward(chunks, emit, interrupt) }
    }

    /// The same step in parts, for a model whose device can sample, and works while the host goes on.
    fn pipeline(&mut self) -> Option<&mut dyn Pipeline> {
        None
    }

    /// The pages that stay keep their contents.
    fn resize_cache(&mut self, kv_pages: usize) -> Result<(), ModelError>;

    fn work(&self) -> Work;

    fn adapter_loader(&self) -> Option<AdapterLoader> {
        None
    }

    /// The tokens that it can be given.
    fn vocabulary(&self) -> usize {
        usize::MAX
    }

    fn kv_layout(&self) -> KvLayout {
        KvLayout::default()
    }

    /// Whether its device can do nothing more. A GPU is like that after some faults, until its process ends.
    fn is_lost(&self) -> bool {
        false
    }

    /// An encoder reads each sequence whole, and its one row for it is an embedding or a score.
    fn is_encoder(&self) -> bool {
        false
    }
}

/// Each step is launched, sampled and collected. The next may be launched before this one is collected, so that the
/// device never waits for the host. It may then have [`PENDING`] tokens.
pub trait Pipeline {
    /// Queues all that comes before the logits. See [`Model::forward`].
    fn launch(&mut self, chunks: &[Chunk<'_>], interrupt: &mut dyn FnMut() -> bool) -> Result<Pass, ModelError>;

    /// Queues the logits of the step that was launched last, and a draw from each row.
    fn sample(&mut self, draws: &[Draw]) -> Result<(), ModelError>;

    /// Whether a launch itself waits for the device, so that an early one would only hold up the step before.
    fn launch_waits(&self) -> bool {
        false
    }

    /// Waits for those draws. A row is `None` if its logits were not numbers.
    fn collect(&mut self) -> Result<Vec<Option<Drawn>>, ModelError>;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pass {
    Complete,
    /// No logits came out, and the chunks' positions hold nothing of use.
    Interrupted,
    /// Likewise, but the model keeps the layers that it has computed, until it is given another step.
    Suspended,
}

/// The tokens of one sequence that a step computes.
#[derive(Debug, Clone, Copy, Default)]
pub struct Chunk<'a> {
    pub tokens: &'a [TokenId],
    /// The position of `tokens[0]`. Every earlier position is in the KV cache.
    pub start: usize,
    /// The sequence's KV pages, in position order, at least to the end of this chunk. A model with several
    /// [tables](KvLayout) has one page of each in turn.
    pub pages: &'a [PageId],
    /// Logits are wanted for this many of the last tokens.
    pub logits: usize,
    pub states: States<'a>,
    pub adapter: Option<&'a LoadedAdapter>,
}

/// The pages that hold the states of linear-attention layers. Other models have none.
#[derive(Debug, Clone, Copy, Default)]
pub struct States<'a> {
    /// It is not read for a chunk that starts its sequence.
    pub before: &'a [PageId],
    /// It may be the same as `before`.
    pub after: &'a [PageId],
    pub snapshots: &'a [Snapshot],
}

/// A copy of a state, for later sequences to start from.
#[derive(Debug, Clone)]
pub struct Snapshot {
    /// The number of tokens that the state has seen.
    pub position: usize,
    pub pages: Vec<PageId>,
}

impl Chunk<'_> {
    pub fn end(&self) -> usize {
        self.start + self.tokens.len()
    }

    pub fn positions(&self) -> Range<usize> {
        self.start..self.end()
    }

    pub fn logit_positions(&self) -> Range<usize> {
        self.end() - self.logits..self.end()
    }

    /// One table's pages, as far as the chunk's end. Kernels read a little before a window and give it no weight, so the
    /// window's first page stands in for those that are gone.
    pub fn table(&self, layout: &KvLayout, table: usize) -> Vec<PageId> {
        let first = if table < layout.full_tables { 0 } else { layout.first_in_window(self.start) };
        let page = |index: usize| self.pages.get(index.max(first) * layout.tables() + table).copied();
        (0..self.end().div_ceil(PAGE_TOKENS)).map_while(page).collect()
    }
}

/// The multiply-adds that a model spends on each thing that it does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Work {
    pub per_token: u64,
    /// For each token, and each position that it attends to.
    pub per_attended_position: u64,
    pub per_logit_row: u64,
}

impl Work {
    pub fn of(&self, chunk: &Chunk<'_>) -> u64 {
        let attended: usize = chunk.positions().map(|position| position + 1).sum();
        self.per_token * chunk.tokens.len() as u64
            + self.per_attended_position * attended as u64
            + self.per_logit_row * chunk.logits as u64
    }
}
