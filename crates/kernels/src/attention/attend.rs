//! The attention of one task's queries, a *span* of pages at a time: scores, softmax so far, and the weighted sum of values.
//!
//! Spans start at fixed positions, every sum runs in order within its own lane, and a position that a query may not see
//! adds exactly zero. So a query's result is the same whichever queries share its tile.

use std::marker::PhantomData;
use std::ops::Range;

use aloft_types::arithmetic::Scoring;
use aloft_types::model::{PAGE_TOKENS, PageId};
use bytemuck::{Zeroable, zeroed_vec};

use super::cache::Half;
use super::head::Head;
use super::plan::Run;
use crate::elementwise::soft_cap;
use crate::memory::Divided;
use crate::number::Number;
use crate::simd::{CACHE_LINE, Kernel, LANES, Lanes, MAX_TILE_ROWS, MAX_TILE_WIDTH, Simd, prefetch, with_const_rows};

/// Few enough to stay in the nearest cache while every tile reads them.
const SPAN_PAGES: usize = 8;
const SPAN_TOKENS: usize = SPAN_PAGES * PAGE_TOKENS;

pub struct Attend<'a, N> {
    pub head: Head<'a>,
    /// No other task has these for this head.
    pub runs: &'a [Run],
    pub cache: &'a [Lanes],
    pub output: &'a Divided<'a, f32>,
    pub number: PhantomData<N>,
}

struct Query<'a, N: Number> {
    /// In the output.
    offset: usize,
    head: usize,
    position: usize,
    visible: Range<usize>,
    vector: &'a [[N::Operand; LANES]],
    /// From a product with `vector` to a score.
    scale: f32,
    /// Softmax so far: the highest score, and the weights and weighted values on that score's scale.
    highest: f32,
    weights: Lanes,
    values: &'a mut [Lanes],
}

/// One span's keys and values. Past its `pages`, the last is repeated.
struct Span<'a, N: Number> {
    start: usize,
    pages: usize,
    keys: [Half<'a, N>; SPAN_PAGES],
    values: [Half<'a, N>; SPAN_PAGES],
}

/// For each row of a tile.
#[repr(align(64))]
struct Scratch<N: Number> {
    scores: [[Lanes; SPAN_PAGES]; MAX_TILE_ROWS],
    weights: [[[N::Operand; LANES]; SPAN_PAGES]; MAX_TILE_ROWS],
    steps: Lanes,
    /// What earlier spans' sums shrink by, where this one has a higher score.
    decays: Lanes,
}

impl<N: Number> Kernel for Attend<'_, N> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Head { geometry, how, plan, .. } = self.head;
        let (group, squares) = (geometry.heads.group(), geometry.heads.squares());
        let count = |runs: &[Run]| runs.iter().map(|run| run.positions.len() * group).sum::<usize>();
        let spans = |run: &Run| {
            let [first, last] = [run.positions.start, run.positions.end - 1].map(|at| how.reach.of(at, run.length));
            (first.start / SPAN_TOKENS, last.end.div_ceil(PAGE_TOKENS))
        };
        let pages_in = |run: &Run, span: usize| {
            let (first, end) = spans(run);
            if span < first {
                &[]
            } else {
                &plan.pages(run)[end.min(span * SPAN_PAGES)..end.min((span + 1) * SPAN_PAGES)]
            }
        };
        let (first, end) = self.runs.iter().map(spans).fold((usize::MAX, 0), |a, b| (a.0.min(b.0), a.1.max(b.1)));
        self.span(first, pages_in(&self.runs[0], first))
            .iter()
            .flat_map(|span| &span.keys[..span.pages])
            .for_each(fetch_all);

        let (mut vectors, mut sums) = (zeroed_vec(count(self.runs) * squares), zeroed_vec(count(self.runs) * squares));
        let mut queries = self.queries(simd, &mut vectors, &mut sums);
        let mut scratch = Scratch {
            scores: Zeroable::zeroed(),
            weights: Zeroable::zeroed(),
            steps: [0.0; LANES],
            decays: [0.0; LANES],
        };
        let is_adjusted = how.scoring.cap.is_some() || !how.scoring.offset_biases.is_empty();
        for index in first..end.div_ceil(SPAN_PAGES) {
            let mut rest = &mut queries[..];
            // Sequences with a common prefix share tiles for as long as it lasts.
            for runs in self.runs.chunk_by(|a, b| pages_in(a, index) == pages_in(b, index)) {
                let sharing;
                (sharing, rest) = rest.split_at_mut(count(runs));
                let Some(span) = self.span(index, pages_in(&runs[0], index)) else { continue };
                // The first tile fetches what is wanted next, and later ones find it in the CPU's cache.
                let next = self.span(index + 1, pages_in(&runs[0], index + 1));
                let mut ahead =
                    [&span.values[..span.pages], next.as_ref().map_or(&[], |next| &next.keys[..next.pages])];
                let rows = sharing.len().div_ceil(sharing.len().div_ceil(S::ATTENTION_ROWS));
                for tile in sharing.chunks_mut(rows) {
                    let [values, keys] = std::mem::take(&mut ahead);
                    with_const_rows!(tile.len(), ROWS => {
                        let tile = &mut tile.as_chunks_mut::<ROWS>().0[0];
                        span.score(simd, tile, &mut scratch, values);
                        if is_adjusted {
                            span.adjust(simd, tile, &mut scratch, how.scoring);
                        }
                        span.weigh(simd, tile, &mut scratch);
                        span.sum_values(simd, tile, &scratch, keys);
                    });
                }
            }
        }
        for query in &queries {
            self.write(simd, query);
        }
    }
}

impl<N: Number> Attend<'_, N> {
    #[inline(always)]
    fn queries<'a, S: Simd>(
        &self,
        simd: S,
        mut vectors: &'a mut [[N::Operand; LANES]],
        mut sums: &'a mut [Lanes],
    ) -> Vec<Query<'a, N>> {
        let Head { geometry, how, kv_head, .. } = self.head;
        let (heads, squares) = (geometry.heads, geometry.heads.squares());
        let (mut queries, mut rotated) = (Vec::with_capacity(sums.len() / squares), vec![[0.0; LANES]; squares]);
        for (row, position, length) in
            self.runs.iter().flat_map(|run| run.rows().map(|(row, at)| (row, at, run.length)))
        {
            for head in kv_head * heads.group()..(kv_head + 1) * heads.group() {
                let (vector, values);
                (vector, vectors) = vectors.split_at_mut(squares);
                (values, sums) = sums.split_at_mut(squares);
                self.head.rotate(row, head, rotated.as_flattened_mut());
                let step = N::Operand::count_steps(simd, &rotated, N::Operand::magnitude(simd, &rotated), vector);
                // A sink is a position that has been seen already, and whose value is zero.
                let sink = how.scoring.sinks.get(head);
                let mut weights = [0.0; LANES];
                weights[0] = f32::from(sink.is_some());
                queries.push(Query {
                    offset: (row * heads.query + head) * heads.dim,
                    head,
                    position,
                    visible: how.reach.of(position, length),
                    vector,
                    scale: step * how.scoring.scale_at(position),
                    highest: sink.copied().unwrap_or(f32::MIN),
                    weights,
                    values,
                });
            }
        }
        queries
    }

    #[inline(always)]
    fn span(&self, index: usize, pages: &[PageId]) -> Option<Span<'_, N>> {
        let Head { geometry, how, kv_head, .. } = self.head;
        let half = |&page: &PageId, which: usize| {
            let start = geometry.slot(page, how.layer, kv_head) + which * geometry.half_slot();
            Half::of(&self.cache[start..][..geometry.half_slot()])
        };
        let last = pages.last()?;
        let (mut keys, mut values) = ([half(last, 0); SPAN_PAGES], [half(last, 1); SPAN_PAGES]);
        for (at, page) in pages.iter().enumerate() {
            (keys[at], values[at]) = (half(page, 0), half(page, 1));
        }
        Some(Span { start: index * SPAN_TOKENS, pages: pages.len(), keys, values })
    }

    #[inline(always)]
    fn write<S: Simd>(&self, simd: S, query: &Query<'_, N>) {
        let scale = simd.splat(simd.sum(simd.load(&query.weights)).recip());
        // SAFETY: this is one head of one row, and only this task has that pair.
        let (vectors, tail) = unsafe { self.output.part(query.offset, self.head.geometry.heads.dim) }.as_chunks_mut();
        for square in 0..query.values.len() {
            let result = simd.to_lanes(simd.mul(simd.load(&query.values[square]), scale));
            match vectors.get_mut(square) {
                Some(vector) => *vector = result,
                None => tail.copy_from_slice(&result[..tail.len()]),
            }
        }
    }
}

impl<N: Number> Span<'_, N> {
    #[inline(always)]
    fn score<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        tile: &[Query<'_, N>; ROWS],
        scratch: &mut Scratch<N>,
        ahead: &[Half<'_, N>],
    ) {
        let squares = tile[0].vector.len();
        let mut vectors = [tile[0].vector; ROWS];
        for row in 0..ROWS {
            vectors[row] = &tile[row].vector[..squares];
        }
        for first in (0..self.pages).step_by(S::ATTENTION_WIDTH) {
            let mut sums = [[N::zero(simd); ROWS]; MAX_TILE_WIDTH];
            for square in 0..squares {
                for page in first..first + S::ATTENTION_WIDTH {
                    fetch(ahead, page, square);
                }
                for pair in 0..LANES / 2 {
                    for across in 0..S::ATTENTION_WIDTH {
                        let keys = self.keys[first + across].squares[square][pair];
                        for row in 0..ROWS {
                            let query = vectors[row][square].as_chunks().0[pair];
                            sums[across][row] = N::add_products(simd, sums[across][row], &keys, query);
                        }
                    }
                }
            }
            for across in 0..S::ATTENTION_WIDTH {
                let steps = simd.load(self.keys[first + across].steps);
                for row in 0..ROWS {
                    let scale = simd.mul(steps, simd.splat(tile[row].scale));
                    let scores = simd.mul(N::to_floats(simd, sums[across][row]), scale);
                    scratch.scores[row][first + across] = simd.to_lanes(scores);
                }
            }
        }
    }

    #[inline(always)]
    fn adjust<S: Simd>(&self, simd: S, tile: &[Query<'_, N>], scratch: &mut Scratch<N>, scoring: &Scoring) {
        for (query, scores) in tile.iter().zip(&mut scratch.scores) {
            let scores = &mut scores[..self.pages];
            if let Some(cap) = scoring.cap {
                for scores in &mut *scores {
                    *scores = simd.to_lanes(soft_cap(simd, simd.load(scores), cap));
                }
            }
            if !scoring.offset_biases.is_empty() {
                for (key, score) in (self.start..).zip(scores.as_flattened_mut()) {
                    *score += scoring.bias(query.head, query.position, key);
                }
            }
        }
    }

    /// Turns scores into the weights of the values as they are stored.
    #[inline(always)]
    fn weigh<S: Simd, const ROWS: usize>(&self, simd: S, tile: &mut [Query<'_, N>; ROWS], scratch: &mut Scratch<N>) {
        let mut drops = [0.0; LANES];
        for (row, query) in tile.iter_mut().enumerate() {
            let scores = &mut scratch.scores[row][..self.pages];
            let within = |position: usize| position.saturating_sub(self.start).min(self.pages * PAGE_TOKENS);
            scores.as_flattened_mut()[..within(query.visible.start)].fill(f32::NEG_INFINITY);
            scores.as_flattened_mut()[within(query.visible.end)..].fill(f32::NEG_INFINITY);
            let mut highest = simd.splat(query.highest);
            for scores in scores {
                highest = simd.max(highest, simd.load(scores));
            }
            drops[row] = query.highest - simd.largest(highest);
            query.highest = simd.largest(highest);
        }
        scratch.decays = simd.to_lanes(simd.exp(simd.load(&drops)));

        for (row, query) in tile.iter_mut().enumerate() {
            let scores = &mut scratch.scores[row][..self.pages];
            let mut total = simd.mul(simd.load(&query.weights), simd.splat(scratch.decays[row]));
            let mut magnitude = simd.splat(0.0);
            for (scores, values) in scores.iter_mut().zip(&self.values) {
                let weights = simd.exp(simd.sub(simd.load(scores), simd.splat(query.highest)));
                let stepped = simd.mul(weights, simd.load(values.steps));
                (total, magnitude) = (simd.add(total, weights), simd.add(magnitude, stepped));
                *scores = simd.to_lanes(stepped);
            }
            query.weights = simd.to_lanes(total);
            // The weights add up to one magnitude, so their products with any values fit in 32 bits.
            scratch.steps[row] = N::Operand::count_steps(simd, scores, simd.sum(magnitude), &mut scratch.weights[row]);
        }
    }

    #[inline(always)]
    fn sum_values<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        tile: &mut [Query<'_, N>; ROWS],
        scratch: &Scratch<N>,
        ahead: &[Half<'_, N>],
    ) {
        let squares = tile[0].values.len();
        for first in (0..squares).step_by(S::ATTENTION_WIDTH) {
            let mut sums = [[N::zero(simd); ROWS]; MAX_TILE_WIDTH];
            for page in 0..self.pages.min(SPAN_PAGES) {
                let mut values = [&self.values[page].squares[first]; MAX_TILE_WIDTH];
                for across in 0..S::ATTENTION_WIDTH {
                    values[across] = &self.values[page].squares[(first + across).min(squares - 1)];
                    fetch(ahead, page, first + across);
                }
                for pair in 0..LANES / 2 {
                    for across in 0..S::ATTENTION_WIDTH {
                        let values = values[across][pair];
                        for row in 0..ROWS {
                            let weights = scratch.weights[row][page].as_chunks().0[pair];
                            sums[across][row] = N::add_products(simd, sums[across][row], &values, weights);
                        }
                    }
                }
            }
            for across in 0..S::ATTENTION_WIDTH {
                for row in 0..ROWS {
                    if let Some(values) = tile[row].values.get_mut(first + across) {
                        let earlier = simd.mul(simd.load(values), simd.splat(scratch.decays[row]));
                        let new = N::to_floats(simd, sums[across][row]);
                        *values = simd.to_lanes(simd.mul_add(new, simd.splat(scratch.steps[row]), earlier));
                    }
                }
            }
        }
    }
}

/// One square, if there is such a one.
#[inline(always)]
fn fetch<N: Number>(pages: &[Half<'_, N>], page: usize, square: usize) {
    if let Some((steps, square)) = pages.get(page).and_then(|half| Some((half.steps, half.squares.get(square)?))) {
        prefetch(steps.as_ptr().cast());
        for offset in (0..size_of_val(square)).step_by(CACHE_LINE) {
            prefetch(square.as_ptr().cast::<u8>().wrapping_add(offset));
        }
    }
}

fn fetch_all<N: Number>(half: &Half<'_, N>) {
    (0..half.squares.len()).for_each(|square| fetch(std::slice::from_ref(half), 0, square));
}
