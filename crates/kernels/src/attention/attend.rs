//! The attention of one task's queries: scores, softmax, then the weighted sum of values.
//!
//! Every sum runs in dimension or position order within its own lane, and a position that a query
//! may not see adds exactly zero. So a query's result is the same whichever queries share its tile.

use std::ops::Range;

use aloft_types::model::{PAGE_TOKENS, PageId};

use super::Task;
use super::cache::Square;
use crate::memory::Divided;
use crate::simd::{
    CACHE_LINE, Element, Kernel, LANES, Lanes, MAX_TILE_ROWS, MAX_TILE_WIDTH, Simd, prefetch, with_const_rows,
};

/// How many pages ahead of the one being summed its values are fetched.
const VALUES_AHEAD: usize = 3;

pub struct Attend<'a, E> {
    pub task: Task<'a>,
    pub cache: &'a [Square<E>],
    pub output: &'a Divided<'a, f32>,
}

#[derive(Clone, Default)]
struct Query {
    row: usize,
    head: usize,
    /// Counted from the first page that its run sees.
    visible: Range<usize>,
}

impl<E: Element> Kernel for Attend<'_, E> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Task { geometry, plan, how, run, kv_head, .. } = self.task;
        let visible = |position: usize| how.reach.of(position, run.length);
        let skipped = visible(run.positions.start).start / PAGE_TOKENS;
        let pages = &plan.pages(run)[skipped..visible(run.positions.end - 1).end.div_ceil(PAGE_TOKENS)];
        let (group, squares) = (geometry.heads.group(), geometry.heads.squares());
        let count = run.positions.len() * group;
        let tile_rows = count.min(S::ATTENTION_ROWS);
        let mut rotated = vec![[0.0; LANES]; squares * (tile_rows + 1)];
        let mut scores = vec![[0.0; LANES]; pages.len().next_multiple_of(S::ATTENTION_WIDTH) * tile_rows];

        for first in (0..count).step_by(tile_rows) {
            let rows = tile_rows.min(count - first);
            let mut queries: [Query; MAX_TILE_ROWS] = Default::default();
            let (head, vectors) = rotated.split_at_mut(squares);
            for index in 0..rows {
                let (token, member) = ((first + index) / group, (first + index) % group);
                let Range { start, end } = visible(run.positions.start + token);
                let query = Query {
                    row: run.first_row + token,
                    head: kv_head * group + member,
                    visible: start - skipped * PAGE_TOKENS..end - skipped * PAGE_TOKENS,
                };
                self.task.rotate(query.row, query.head, head.as_flattened_mut());
                for square in 0..squares {
                    vectors[square * rows + index] = head[square];
                }
                queries[index] = query;
            }
            // Later tiles find the pages in the CPU's cache.
            let cold = first == 0;
            with_const_rows!(rows, ROWS => {
                let (vectors, scores) = (&mut vectors.as_chunks_mut::<ROWS>().0[..squares], scores.as_chunks_mut().0);
                self.score(simd, pages, vectors, scores, cold);
                let scores = &mut scores[..pages.len()];
                let totals = exponentiate(simd, &queries, scores);
                self.sum_values(simd, pages, queries[ROWS - 1].visible.end, scores, vectors, cold);
                self.write(simd, &queries, vectors, totals);
            });
        }
    }
}

impl<E: Element> Attend<'_, E> {
    /// The keys and values of `pages[index]`, or of the last page when past the end.
    #[inline(always)]
    fn slot(&self, pages: &[PageId], index: usize) -> (&[Square<E>], &[Square<E>]) {
        let Task { geometry, how, kv_head, .. } = self.task;
        let slot = geometry.slot(pages[index.min(pages.len() - 1)], how.layer, kv_head);
        self.cache[slot..][..geometry.slot_squares()].split_at(geometry.heads.squares())
    }

    /// Fills `scores[page][row]` with the scaled products of each query and the page's keys.
    #[inline(always)]
    fn score<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        pages: &[PageId],
        queries: &[[Lanes; ROWS]],
        scores: &mut [[Lanes; ROWS]],
        cold: bool,
    ) {
        let scale = simd.splat(self.task.how.scale);
        for first in (0..pages.len()).step_by(S::ATTENTION_WIDTH) {
            let mut keys = [&self.cache[..0]; MAX_TILE_WIDTH];
            let mut next_keys = keys;
            for page in 0..S::ATTENTION_WIDTH {
                keys[page] = &self.slot(pages, first + page).0[..queries.len()];
                next_keys[page] = self.slot(pages, first + page + S::ATTENTION_WIDTH).0;
            }
            let mut sums = [[simd.splat(0.0); ROWS]; MAX_TILE_WIDTH];
            for square in 0..queries.len() {
                if cold {
                    for page in 0..S::ATTENTION_WIDTH {
                        fetch(&next_keys[page][square]);
                    }
                }
                for dimension in 0..LANES {
                    for page in 0..S::ATTENTION_WIDTH {
                        let key = E::widen(simd, &keys[page][square][dimension]);
                        for row in 0..ROWS {
                            let query = simd.splat(queries[square][row][dimension]);
                            sums[page][row] = simd.mul_add(query, key, sums[page][row]);
                        }
                    }
                }
            }
            for page in 0..S::ATTENTION_WIDTH {
                for row in 0..ROWS {
                    scores[first + page][row] = simd.to_lanes(simd.mul(sums[page][row], scale));
                }
            }
        }
    }

    /// Fills `results[square][row]` with the weighted sum of the first `positions` values.
    #[inline(always)]
    fn sum_values<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        pages: &[PageId],
        positions: usize,
        weights: &[[Lanes; ROWS]],
        results: &mut [[Lanes; ROWS]],
        cold: bool,
    ) {
        for first in (0..results.len()).step_by(S::ATTENTION_WIDTH) {
            let mut sums = [[simd.splat(0.0); ROWS]; MAX_TILE_WIDTH];
            for page in 0..weights.len() {
                let (values, next_values) = (self.slot(pages, page).1, self.slot(pages, page + VALUES_AHEAD).1);
                let mut squares = [&values[0]; MAX_TILE_WIDTH];
                for across in 0..S::ATTENTION_WIDTH {
                    let square = (first + across).min(values.len() - 1);
                    squares[across] = &values[square];
                    if cold {
                        fetch(&next_values[square]);
                    }
                }
                // Past the last query's reach lies whatever the page held before.
                for lane in 0..PAGE_TOKENS.min(positions - page * PAGE_TOKENS) {
                    for across in 0..S::ATTENTION_WIDTH {
                        let value = E::widen(simd, &squares[across][lane]);
                        for row in 0..ROWS {
                            let weight = simd.splat(weights[page][row][lane]);
                            sums[across][row] = simd.mul_add(weight, value, sums[across][row]);
                        }
                    }
                }
            }
            for across in 0..S::ATTENTION_WIDTH {
                if let Some(result) = results.get_mut(first + across) {
                    for row in 0..ROWS {
                        result[row] = simd.to_lanes(sums[across][row]);
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn write<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        queries: &[Query; MAX_TILE_ROWS],
        sums: &[[Lanes; ROWS]],
        totals: [f32; ROWS],
    ) {
        let heads = self.task.geometry.heads;
        for row in 0..ROWS {
            let offset = (queries[row].row * heads.query + queries[row].head) * heads.dim;
            // SAFETY: this is one head of one row, and only this task has that pair.
            let (vectors, tail) = unsafe { self.output.part(offset, heads.dim) }.as_chunks_mut();
            for square in 0..sums.len() {
                let result = simd.to_lanes(simd.mul(simd.load(&sums[square][row]), simd.splat(totals[row].recip())));
                match vectors.get_mut(square) {
                    Some(vector) => *vector = result,
                    None => tail.copy_from_slice(&result[..tail.len()]),
                }
            }
        }
    }
}

/// Turns scores into softmax's numerators, zero out of each query's reach, and returns their sums.
#[inline(always)]
fn exponentiate<S: Simd, const ROWS: usize>(
    simd: S,
    queries: &[Query; MAX_TILE_ROWS],
    scores: &mut [[Lanes; ROWS]],
) -> [f32; ROWS] {
    // A run lies within one page, so only the last page and the first two have positions to hide.
    let last = scores.len() - 1;
    for row in 0..ROWS {
        let Range { start, end } = queries[row].visible;
        scores[last][row][end - last * PAGE_TOKENS..].fill(f32::NEG_INFINITY);
        for hidden in 0..start {
            scores[hidden / PAGE_TOKENS][row][hidden % PAGE_TOKENS] = f32::NEG_INFINITY;
        }
    }
    let mut highest = [simd.splat(f32::NEG_INFINITY); ROWS];
    for page in scores.iter() {
        for row in 0..ROWS {
            highest[row] = simd.max(highest[row], simd.load(&page[row]));
        }
    }
    for row in 0..ROWS {
        highest[row] = simd.splat(simd.largest(highest[row]));
    }
    let mut sums = [simd.splat(0.0); ROWS];
    for page in scores.iter_mut() {
        for row in 0..ROWS {
            let weights = simd.exp(simd.sub(simd.load(&page[row]), highest[row]));
            page[row] = simd.to_lanes(weights);
            sums[row] = simd.add(sums[row], weights);
        }
    }
    let mut totals = [0.0; ROWS];
    for row in 0..ROWS {
        totals[row] = simd.sum(sums[row]);
    }
    totals
}

#[inline(always)]
fn fetch<E>(square: &Square<E>) {
    for offset in (0..size_of::<Square<E>>()).step_by(CACHE_LINE) {
        prefetch(square.as_ptr().cast::<u8>().wrapping_add(offset));
    }
}
