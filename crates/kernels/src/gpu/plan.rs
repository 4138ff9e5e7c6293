//! All that the kernels need to know of one step, as one upload: its rows, its tiles, and then its pages.

use std::ops::Range;

use aloft_types::TokenId;
use aloft_types::model::{Chunk, PAGE_TOKENS, PageId, SECOND_SEGMENT};
use candle_core::{DType, Result, Tensor, bail};

use super::launch::words;
use super::{Cache, Gpu};
use crate::attention::checked_pages;

/// See `Row` and `Tile` in the kernels.
const ROW_WORDS: usize = 4;
const TILE_WORDS: usize = 3;
pub(super) const TILE_PAIRS: usize = 16;

#[derive(Clone)]
pub struct Plan {
    pub(super) words: Tensor,
    pub(super) rows: usize,
    /// Of the chunks that have one token, and of the longer ones.
    pub(super) lone_tiles: Tiles,
    pub(super) prompt_tiles: Tiles,
    pub(super) vocabulary: usize,
    /// The shape of the cache that it was checked against.
    pub(super) cache_dims: [usize; 4],
    /// Each chunk's positions and pages, for the plain path.
    pub sequences: Vec<(Range<usize>, Vec<PageId>)>,
}

#[derive(Clone, Copy)]
pub(super) struct Tiles {
    pub start: usize,
    pub count: usize,
}

/// Row numbers on the device, each `stride` words after the one before and less than `bound`.
pub struct Ids {
    pub(super) words: Tensor,
    pub(super) count: usize,
    pub(super) stride: usize,
    pub(super) bound: usize,
}

impl Gpu {
    /// `rows` may be more than the chunks have. The others attend to nothing, and store nothing.
    pub fn plan(&self, chunks: &[Chunk<'_>], rows: usize, cache: &Cache, vocabulary: usize) -> Result<Plan> {
        let own_rows: usize = chunks.iter().map(|chunk| chunk.tokens.len()).sum();
        let filler = Chunk { tokens: &[0], start: 0, pages: &[], logits: 0 };
        let (group, rows) = (cache.heads.query / cache.heads.kv, rows.max(own_rows));

        let (mut lone, mut prompts, mut first_row) = (Vec::new(), Vec::new(), 0);
        for chunk in chunks.iter().chain(std::iter::repeat_n(&filler, rows - own_rows)) {
            let (pairs, tiles) =
                (chunk.tokens.len() * group, if chunk.tokens.len() == 1 { &mut lone } else { &mut prompts });
            tiles.extend((0..pairs).step_by(TILE_PAIRS).flat_map(|first_pair| words![first_row, first_pair, pairs]));
            first_row += chunk.tokens.len();
        }
        let lone_tiles = Tiles { start: rows * ROW_WORDS, count: lone.len() / TILE_WORDS };
        let prompt_tiles = Tiles { start: lone_tiles.start + lone.len(), count: prompts.len() / TILE_WORDS };

        let (mut words, mut pages, mut sequences) = (Vec::new(), Vec::new(), Vec::new());
        for chunk in chunks {
            let own_pages = checked_pages(chunk, cache.pages())?;
            let table = prompt_tiles.start + prompts.len() + pages.len();
            for (&token, position) in chunk.tokens.iter().zip(chunk.positions()) {
                words.extend(words![checked_id(token & !SECOND_SEGMENT, vocabulary)?, position, table, chunk.end()]);
            }
            pages.extend(own_pages);
            sequences.push((chunk.positions(), own_pages.to_vec()));
        }
        words.resize(lone_tiles.start, 0);
        let words = Tensor::new([words, lone, prompts, pages].concat(), &self.device)?;
        Ok(Plan { words, rows, lone_tiles, prompt_tiles, vocabulary, cache_dims: cache.dims(), sequences })
    }

    pub fn ids(&self, ids: &[u32], bound: usize) -> Result<Ids> {
        ids.iter().try_for_each(|&id| checked_id(id, bound).map(drop))?;
        Ok(Ids { words: Tensor::new(ids, &self.device)?, count: ids.len(), stride: 1, bound })
    }
}

impl Plan {
    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn tokens(&self) -> Ids {
        Ids { words: self.words.clone(), count: self.rows, stride: ROW_WORDS, bound: self.vocabulary }
    }

    /// A copy with room for [`Self::overwrite`] to bring sequences of up to `context` positions.
    pub fn with_room(&self, context: usize) -> Result<Self> {
        let room = self.words.elem_count() + self.rows * context.div_ceil(PAGE_TOKENS);
        let words = Tensor::zeros(room, DType::U32, self.words.device())?;
        words.slice_set(&self.words, 0, 0)?;
        Ok(Self { words, sequences: self.sequences.clone(), ..*self })
    }

    /// Takes on another step at the same address, for a graph to read. False if its launches would differ.
    pub fn overwrite(&mut self, other: &Self) -> Result<bool> {
        let shape =
            |plan: &Self| (plan.rows, plan.lone_tiles.count, plan.prompt_tiles.count, plan.vocabulary, plan.cache_dims);
        if shape(self) != shape(other) || other.words.elem_count() > self.words.elem_count() {
            return Ok(false);
        }
        self.sequences.clone_from(&other.sequences);
        self.words.slice_set(&other.words, 0, 0).map(|()| true)
    }
}

impl Ids {
    pub fn to_tensor(&self) -> Result<Tensor> {
        let words = self.words.narrow(0, 0, self.count * self.stride)?;
        words.reshape((self.count, self.stride))?.narrow(1, 0, 1)?.force_contiguous()?.flatten_all()
    }
}

fn checked_id(id: TokenId, bound: usize) -> Result<TokenId> {
    if id as usize >= bound {
        bail!("row {id} is outside a matrix of {bound} rows");
    }
    Ok(id)
}
