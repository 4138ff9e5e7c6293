//! All that the kernels need to know of one step, as one upload: its rows, its tiles, its splits, and then its pages.

use std::cmp::Reverse;
use std::ops::Range;

use aloft_types::TokenId;
use aloft_types::model::{Chunk, PAGE_TOKENS, PENDING, PageId, SECOND_SEGMENT};
use candle_core::{DType, Result, Tensor, bail};

use super::launch::{Geometry, words};
use super::{Cache, Gpu, Samples};
use crate::attention::checked_pages;

/// See `Row` and `Tile` in the kernels.
const ROW_WORDS: usize = 4;
const TILE_WORDS: usize = 5;
/// Pairs of a token and a query head, in each kind of tile.
pub(super) const SHORT_TILE_PAIRS: usize = 16;
pub(super) const LONG_TILE_PAIRS: usize = 128;
/// A chunk with no more pairs than this is too small to fill the GPU, so its context is split as a lone token's is.
const MOST_SHORT_PAIRS: usize = 64;
/// Contexts are split until each multiprocessor has this many warps. It is twice what one holds, which evens out the
/// end.
const WARPS_PER_MULTIPROCESSOR: usize = 16;
/// A shorter split would cost more to combine than it saves.
const LEAST_SPLIT_PAGES: usize = 2;
const MAX_SPLITS: usize = 128;
const NO_TILE: u32 = u32::MAX;

#[derive(Clone)]
pub struct Plan {
    pub(super) words: Tensor,
    pub(super) shape: Shape,
    /// The cache that it was checked against had this many.
    cache_pages: usize,
    /// Each chunk's positions and pages, for the plain path.
    pub sequences: Vec<(Range<usize>, Vec<PageId>)>,
}

/// All that a step's launches depend on. It does not change as contexts grow, so a graph can be replayed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Shape {
    pub rows: usize,
    pub short_tiles: Section,
    pub long_tiles: Section,
    /// The tile of each split of the short tiles' contexts.
    pub splits: Section,
    /// The most pairs in a short tile.
    pub short_pairs: usize,
    pub vocabulary: usize,
    pub heads: [usize; 3],
}

/// A list within the upload.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Section {
    pub start: usize,
    pub count: usize,
}

struct Tile {
    first_row: usize,
    first_pair: usize,
    pairs: usize,
    /// About how many it reads.
    pages: usize,
    splits: Range<usize>,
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
    /// A [`PENDING`] token is taken from `previous`, on the device.
    pub fn plan(
        &self,
        chunks: &[Chunk<'_>],
        rows: usize,
        cache: &Cache,
        vocabulary: usize,
        previous: Option<&Samples>,
    ) -> Result<Plan> {
        let rows = rows.max(chunks.iter().map(|chunk| chunk.tokens.len()).sum());
        let [mut short, long] = tiles(chunks, rows, cache.heads.query / cache.heads.kv);
        let splits =
            split(&mut short, (self.features.multiprocessors * WARPS_PER_MULTIPROCESSOR).div_ceil(cache.heads.kv));

        let mut words = vec![0; rows * ROW_WORDS];
        let mut append = |list: Vec<u32>, item_words: usize| {
            let section = Section { start: words.len(), count: list.len() / item_words };
            words.extend(list);
            section
        };
        let shape = Shape {
            rows,
            short_tiles: append(short.iter().flat_map(Tile::words).collect(), TILE_WORDS),
            long_tiles: append(long.iter().flat_map(Tile::words).collect(), TILE_WORDS),
            splits: append(splits, 1),
            short_pairs: short.iter().map(|tile| tile.pairs.min(SHORT_TILE_PAIRS)).max().unwrap_or(0),
            vocabulary,
            heads: cache.head_counts(),
        };

        let (mut sequences, mut row, mut has_pending) = (Vec::new(), 0, false);
        for chunk in chunks {
            let (pages, table) = (checked_pages(chunk, cache.pages())?, words.len());
            for (&token, position) in chunk.tokens.iter().zip(chunk.positions()) {
                let token = token & !SECOND_SEGMENT;
                match previous {
                    Some(previous) if token & PENDING != 0 => check_id(token - PENDING, previous.rows())?,
                    _ => check_id(token, vocabulary)?,
                }
                has_pending |= token & PENDING != 0;
                words[row * ROW_WORDS..][..ROW_WORDS].copy_from_slice(&words![token, position, table, chunk.end()]);
                row += 1;
            }
            words.extend(pages);
            sequences.push((chunk.positions(), pages.to_vec()));
        }

        let plan = Plan { words: self.driver.upload(&words)?, shape, cache_pages: cache.pages(), sequences };
        if let Some(previous) = previous.filter(|_| has_pending) {
            self.fill_tokens(&plan, previous)?;
        }
        Ok(plan)
    }

    pub fn ids(&self, ids: &[u32], bound: usize) -> Result<Ids> {
        ids.iter().try_for_each(|&id| check_id(id, bound))?;
        Ok(Ids { words: Tensor::new(ids, &self.device)?, count: ids.len(), stride: 1, bound })
    }

    fn fill_tokens(&self, plan: &Plan, previous: &Samples) -> Result<()> {
        const THREADS: usize = 256;
        let geometry = Geometry::new([plan.rows().div_ceil(THREADS), 1, 1], THREADS);
        let words = words![plan.rows(), previous.results.dim(1)?, plan.shape.vocabulary];
        self.launch("fill_tokens", geometry, &plan.words, &[Some(&previous.results)], &words)
    }
}

/// The short tiles and the long ones. Those with the most to read come first, so that a launch does not end on one.
fn tiles(chunks: &[Chunk<'_>], rows: usize, group: usize) -> [Vec<Tile>; 2] {
    let (mut short, mut long, mut first_row) = (Vec::new(), Vec::new(), 0);
    let filler = Chunk { tokens: &[0], start: 0, pages: &[], logits: 0, ..Chunk::default() };
    for chunk in chunks.iter().chain(std::iter::repeat(&filler)) {
        if first_row == rows {
            break;
        }
        let pairs = chunk.tokens.len() * group;
        let is_short = chunk.tokens.len() == 1 || pairs <= MOST_SHORT_PAIRS;
        let (tiles, size) = if is_short { (&mut short, SHORT_TILE_PAIRS) } else { (&mut long, LONG_TILE_PAIRS) };
        tiles.extend((0..pairs).step_by(size).map(|first_pair| {
            let end = chunk.end().min(chunk.start + (first_pair + size).div_ceil(group));
            Tile { first_row, first_pair, pairs, pages: end.div_ceil(PAGE_TOKENS), splits: 0..0 }
        }));
        first_row += chunk.tokens.len();
    }
    [short, long].map(|mut tiles| {
        tiles.sort_by_key(|tile| Reverse(tile.pages));
        tiles
    })
}

/// Cuts the tiles' contexts into parts of about one length, with at most `extra` more parts than tiles. It returns the
/// tile of each, in a list that is always that long.
fn split(tiles: &mut [Tile], extra: usize) -> Vec<u32> {
    let pages_per_split = tiles.iter().map(|tile| tile.pages).sum::<usize>().div_ceil(extra).max(LEAST_SPLIT_PAGES);
    let mut owners = Vec::new();
    for (index, tile) in (0..).zip(&mut *tiles) {
        tile.splits = owners.len()..owners.len() + tile.pages.div_ceil(pages_per_split).min(MAX_SPLITS);
        owners.resize(tile.splits.end, index);
    }
    owners.resize((tiles.len() + extra).min(tiles.len() * MAX_SPLITS), NO_TILE);
    owners
}

impl Tile {
    fn words(&self) -> [u32; TILE_WORDS] {
        words![self.first_row, self.first_pair, self.pairs, self.splits.start, self.splits.len()]
    }
}

impl Plan {
    /// What a kernel is given to reach `layer`, once this plan is known to stay within the cache.
    pub(super) fn cache_addresses<'a>(&self, cache: &'a Cache, layer: usize) -> Result<&'a Tensor> {
        if layer >= cache.layers.len() || self.cache_pages > cache.pages() || self.shape.heads != cache.head_counts() {
            bail!("this step was planned for another KV cache");
        }
        Ok(&cache.addresses)
    }

    pub fn rows(&self) -> usize {
        self.shape.rows
    }

    pub fn tokens(&self) -> Ids {
        Ids { words: self.words.clone(), count: self.rows(), stride: ROW_WORDS, bound: self.shape.vocabulary }
    }

    /// A copy with room for [`Self::overwrite`] to bring sequences of up to `context` positions.
    pub fn with_room(&self, context: usize) -> Result<Self> {
        let room = self.words.elem_count() + self.rows() * context.div_ceil(PAGE_TOKENS);
        let words = Tensor::zeros(room, DType::U32, self.words.device())?;
        words.slice_set(&self.words, 0, 0)?;
        Ok(Self { words, sequences: self.sequences.clone(), ..*self })
    }

    /// Takes on another step at the same address, for a graph to read. False if its launches would differ.
    pub fn overwrite(&self, other: &Self) -> Result<bool> {
        if self.shape != other.shape || other.words.elem_count() > self.words.elem_count() {
            return Ok(false);
        }
        self.words.slice_set(&other.words, 0, 0).map(|()| true)
    }
}

impl Ids {
    pub fn to_tensor(&self) -> Result<Tensor> {
        let words = self.words.narrow(0, 0, self.count * self.stride)?;
        words.reshape((self.count, self.stride))?.narrow(1, 0, 1)?.force_contiguous()?.flatten_all()
    }
}

fn check_id(id: TokenId, bound: usize) -> Result<()> {
    if id as usize >= bound {
        bail!("row {id} is outside a matrix of {bound} rows");
    }
    Ok(())
}
