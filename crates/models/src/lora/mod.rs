//! LoRA adapters. Each row of a step may have its own, and all share the base's weights.

mod format;
mod formats;

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use aloft_checkpoint::{self as described, Adapter, Architecture};
use aloft_kernels::LowRankSource;
use aloft_types::model::{AdapterLoader, Chunk, LoadedAdapter};
use candle_core::{Error, Result, Tensor};

pub use format::Format;
pub use formats::{CandleFormat, CpuFormat};

use crate::stored::read_all;

struct Lora<F: Format> {
    /// By the name of the matrix.
    updates: HashMap<String, F::Updates>,
    head: Option<F::Head>,
}

/// Which adapter each row of the step that is under way has.
pub struct Adapters<F> {
    format: F,
    /// They are weak, so that an adapter's memory is freed as soon as no sequence has it.
    runs: RefCell<Vec<Run<AnyAdapter>>>,
    /// The row that inputs start from, where they are a part of the step's.
    first_row: Cell<usize>,
}

/// Rows that follow one another, and their adapter.
type Run<A> = (Range<usize>, A);
type AnyAdapter = Weak<dyn Any + Send + Sync>;

impl<F: Format> Adapters<F> {
    pub fn new(format: F) -> Self {
        Self { format, runs: RefCell::default(), first_row: Cell::new(0) }
    }

    pub fn loader(&self, base: &Architecture) -> AdapterLoader {
        let (format, base) = (self.format.clone(), base.clone());
        Arc::new(move |folder| Ok(Arc::new(load(&format, &Adapter::open(folder)?.updates(&base)?)?) as LoadedAdapter))
    }

    /// From now on, inputs have `rows` rows for each chunk.
    pub fn select(&self, chunks: &[Chunk<'_>], rows: fn(&Chunk<'_>) -> usize) {
        let (mut runs, mut end) = (Vec::<Run<AnyAdapter>>::new(), 0);
        for chunk in chunks {
            let own = end..end + rows(chunk);
            end = own.end;
            match (chunk.adapter.map(Arc::downgrade), runs.last_mut()) {
                (Some(adapter), Some((last, same))) if last.end == own.start && same.ptr_eq(&adapter) => last.end = end,
                (Some(adapter), _) => runs.push((own, adapter)),
                (None, _) => {}
            }
        }
        self.runs.replace(runs);
        self.first_row.set(0);
    }

    pub fn start_from(&self, row: usize) {
        self.first_row.set(row);
    }

    /// What adapters add to the product of `input` and the matrix of this name, before its activation.
    pub fn addend(&self, (name, width): &(String, usize), input: &Tensor) -> Result<Option<Tensor>> {
        let adapters = self.within(input.dim(0)?)?;
        let runs =
            Vec::from_iter(adapters.iter().filter_map(|(rows, lora)| Some((rows.clone(), lora.updates.get(name)?))));
        (!runs.is_empty()).then(|| self.format.addend(input, &runs, *width)).transpose()
    }

    /// `product`, plus that.
    pub fn add_to(&self, product: Tensor, label: &(String, usize), input: &Tensor) -> Result<Tensor> {
        self.addend(label, input)?.map_or(Ok(product.clone()), |addend| product + addend)
    }

    /// Writes over the logits of each row whose adapter has an output matrix of its own.
    pub fn replace_logits(&self, head_name: &str, hidden: &Tensor, logits: &Tensor) -> Result<()> {
        for (rows, lora) in self.within(hidden.dim(0)?)? {
            let Some(head) = &lora.head else { continue };
            let input = hidden.narrow(0, rows.start, rows.len())?;
            let mut own = self.format.logits(&input, head)?;
            if let Some(updates) = lora.updates.get(head_name) {
                own = (&own + self.format.addend(&input, &[(0..rows.len(), updates)], own.dim(1)?)?)?;
            }
            logits.slice_set(&own, 0, rows.start)?;
        }
        Ok(())
    }

    /// Among an input of `count` rows. On a GPU, a sequence may end while its step is under way, and its row is not read.
    fn within(&self, count: usize) -> Result<Vec<Run<Arc<Lora<F>>>>> {
        let (first, mut found) = (self.first_row.get(), Vec::new());
        for (rows, adapter) in self.runs.borrow().iter() {
            let [start, end] = [rows.start, rows.end].map(|row| row.saturating_sub(first).min(count));
            if let Some(adapter) = adapter.upgrade().filter(|_| start < end) {
                found.push((start..end, adapter.downcast().map_err(|_| Error::msg("an adapter is another model's"))?));
            }
        }
        Ok(found)
    }
}

fn load<F: Format>(format: &F, described: &described::Updates) -> Result<Lora<F>> {
    let tensors = &described.tensors;
    let source = |described::LowRank { first_row, down, up, scale }: &described::LowRank| {
        let scaled = read_all(tensors, [up.clone()])?.into_iter().map(|weight| weight * scale).collect();
        Ok(LowRankSource {
            first_output: *first_row,
            rank: down.1[0],
            down: read_all(tensors, [down.clone()])?,
            up: scaled,
        })
    };
    let mut updates = HashMap::new();
    for (name, parts) in &described.by_matrix {
        updates.insert(name.clone(), format.updates(&parts.iter().map(source).collect::<Result<Vec<_>>>()?)?);
    }
    Ok(Lora { updates, head: described.head.as_ref().map(|head| format.head(head, tensors)).transpose()? })
}
