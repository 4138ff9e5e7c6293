//! Sorts a model's layers into groups that each fill one page of the KV cache. See [`KvLayout`].

use aloft_types::arithmetic::{BLOCK, Reach, STATE_LANES};
use aloft_types::model::{KvLayout, PAGE_TOKENS};

use super::{Architecture, Attention, KvHeads};
use crate::Task;

/// Each table costs the scheduler time, so the fewest are chosen that leave no more than this share of padding.
const MOST_PADDING: f64 = 1.0 / 16.0;

#[derive(Debug, Clone)]
pub struct Paging {
    /// Those that keep every position come first.
    kinds: Vec<Kind>,
    /// Of linear attention, in all layers together.
    state_numbers: usize,
    /// Layers with a wider window than this keep every position.
    widest_window: usize,
}

/// Layers that can share a page.
#[derive(Debug, Clone)]
struct Kind {
    heads: KvHeads,
    window: Option<usize>,
    /// Each [`Attention::slot`], once.
    slots: Vec<usize>,
    per_page: usize,
}

/// Where one layer's keys and values are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct KvPlace {
    pub table: usize,
    /// Within each of that table's pages.
    pub layer: usize,
}

impl Paging {
    pub fn of(architecture: &Architecture) -> Self {
        // An encoder keeps nothing between steps.
        let generates = architecture.task() == Task::Generate;
        let states = architecture.stack.linear_attentions().filter(|_| generates);
        let mut paging = Self {
            kinds: Vec::new(),
            state_numbers: states.map(|layer| layer.heads.state_vectors() * STATE_LANES).sum(),
            widest_window: if generates { architecture.max_context - 1 } else { 0 },
        };
        for attention in architecture.stack.attentions() {
            let index = paging.kind_of(attention).unwrap_or_else(|| {
                let (heads, window) = (attention.kv_heads, paging.window_of(attention));
                paging.kinds.push(Kind { heads, window, slots: Vec::new(), per_page: 1 });
                paging.kinds.len() - 1
            });
            let slots = &mut paging.kinds[index].slots;
            slots.extend((!slots.contains(&attention.slot)).then_some(attention.slot));
        }
        paging.kinds.sort_by_key(|kind| kind.window.is_some());
        let widths = paging.kinds.iter().flat_map(|kind| (1..=kind.slots.len()).map(|layers| layers * kind.width()));
        let candidates = widths.filter_map(|width| paging.with_pages_of(width));
        let cost = |paging: &Self| (paging.padding().max(MOST_PADDING), paging.tables());
        let best = candidates.min_by(|a, b| cost(a).partial_cmp(&cost(b)).expect("no share is NaN"));
        best.expect("some layer attends, and a page as wide as the widest layer holds any")
    }

    /// For numbers of `kv_bits`.
    pub fn layout(&self, kv_bits: usize) -> KvLayout {
        let tables =
            |slides: bool| self.kinds.iter().filter(|kind| kind.window.is_some() == slides).map(Kind::tables).sum();
        let numbers_in_page = 2 * PAGE_TOKENS * self.width() * kv_bits / 32;
        KvLayout {
            full_tables: tables(false),
            sliding_tables: tables(true),
            window: self.kinds.iter().filter_map(|kind| kind.window).max().unwrap_or(0),
            state_pages: self.state_numbers.div_ceil((numbers_in_page / STATE_LANES).max(1) * STATE_LANES),
        }
    }

    /// Of one table's page. The CPU's kernels keep an odd number of slots in a page, to spread them over its cache. They
    /// pad each head, and give it a scale.
    pub fn page_bytes(&self, kv_bits: usize) -> usize {
        let bytes = |(heads, layers): (KvHeads, usize)| {
            let head_bytes = heads.dim.next_multiple_of(BLOCK / 2) * kv_bits / 8 + size_of::<f32>();
            ((layers * heads.count) | 1) * 2 * head_bytes * PAGE_TOKENS
        };
        self.contents().map(bytes).max().unwrap_or_default()
    }

    /// Each thing that a page may hold: some layers with these heads.
    pub fn contents(&self) -> impl Iterator<Item = (KvHeads, usize)> {
        self.kinds.iter().map(|kind| (kind.heads, kind.per_page))
    }

    pub fn place(&self, attention: &Attention) -> KvPlace {
        let index = self.kind_of(attention).expect("the layer is one of this model's");
        let Kind { slots, per_page, .. } = &self.kinds[index];
        let nth = slots.iter().take_while(|&&slot| slot != attention.slot).count();
        KvPlace {
            table: self.kinds[..index].iter().map(Kind::tables).sum::<usize>() + nth / per_page,
            layer: nth % per_page,
        }
    }

    fn window_of(&self, attention: &Attention) -> Option<usize> {
        match attention.reach {
            Reach::Window(window) if window <= self.widest_window => Some(window),
            _ => None,
        }
    }

    fn kind_of(&self, attention: &Attention) -> Option<usize> {
        self.kinds.iter().position(|kind| (kind.heads, kind.window) == (attention.kv_heads, self.window_of(attention)))
    }

    /// `None` if some layer is wider than that.
    fn with_pages_of(&self, width: usize) -> Option<Self> {
        let mut paging = self.clone();
        for kind in &mut paging.kinds {
            kind.per_page = (width / kind.width()).min(kind.slots.len());
        }
        paging.kinds.iter().all(|kind| kind.per_page > 0).then_some(paging)
    }

    /// The numbers in one position's keys, in a full page.
    fn width(&self) -> usize {
        self.kinds.iter().map(|kind| kind.per_page * kind.width()).max().unwrap_or_default()
    }

    fn tables(&self) -> usize {
        self.kinds.iter().map(Kind::tables).sum()
    }

    /// The worst kind's, as a share of what it holds.
    fn padding(&self) -> f64 {
        let of = |kind: &Kind| (kind.tables() * self.width()) as f64 / (kind.slots.len() * kind.width()) as f64 - 1.0;
        self.kinds.iter().map(of).fold(0.0, f64::max)
    }
}

impl Kind {
    fn width(&self) -> usize {
        self.heads.count * self.heads.dim
    }

    fn tables(&self) -> usize {
        self.slots.len().div_ceil(self.per_page)
    }
}
