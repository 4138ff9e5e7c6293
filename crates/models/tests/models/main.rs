mod adapters;
mod families;
mod gpu;
mod isas;
mod transformers;

use aloft_checkpoint::{Allotment, Checkpoint, Footprint};
use aloft_kernels::Isa;
use aloft_models::Compute;
use aloft_types::model::{Chunk, LoadedAdapter, Model, PAGE_TOKENS, States};
use aloft_types::{BatchLimits, Kernels, KvPrecision, Precision, TokenId};

const KV_PAGES: usize = 48;
const MOST_SEQUENCES: usize = 3;

fn isas() -> Vec<Kernels> {
    Isa::available().into_iter().map(Isa::kernels).collect()
}

fn memory(checkpoint: &Checkpoint, precision: Precision) -> Allotment {
    // A GPU records a graph for each size of batch, which is slow in the emulator.
    let batch = BatchLimits { sequences: 2, ..BatchLimits::default() };
    let footprint = Footprint::of(&checkpoint.architecture, precision, KvPrecision::Auto, batch);
    let kv_pages = KV_PAGES + MOST_SEQUENCES * 2 * footprint.kv_layout.state_pages;
    Allotment { footprint, batch, kv_pages, context: KV_PAGES * PAGE_TOKENS }
}

fn load(checkpoint: &Checkpoint, kernels: Kernels, precision: Precision, threads: usize) -> Box<dyn Model> {
    Compute::new(kernels, threads).unwrap().load(checkpoint, precision, &memory(checkpoint, precision)).unwrap()
}

/// The logits at every position of every sequence. `seed` picks the pages, and how the sequences are
/// cut into chunks and mixed into steps.
fn all_logits(model: &mut dyn Model, sequences: &[Vec<TokenId>], seed: u64) -> Vec<Vec<Vec<f32>>> {
    adapted_logits(model, sequences, &[], seed)
}

/// Likewise, where the first few sequences each have an adapter.
fn adapted_logits(
    model: &mut dyn Model,
    sequences: &[Vec<TokenId>],
    adapters: &[LoadedAdapter],
    seed: u64,
) -> Vec<Vec<Vec<f32>>> {
    let mut random = fastrand::Rng::with_seed(seed);
    let layout = model.kv_layout();
    let (table_pages, state_pages) = (KV_PAGES * layout.tables(), MOST_SEQUENCES * 2 * layout.state_pages);
    let mut pages: Vec<u32> = (0..(table_pages + state_pages) as u32).collect();
    random.shuffle(&mut pages);
    let tables: Vec<&[u32]> = pages[..table_pages].chunks(table_pages / sequences.len()).collect();
    let state = |index: usize| &pages[table_pages + index * layout.state_pages..][..layout.state_pages];
    let mut states = Vec::from_iter((0..sequences.len()).map(|index| [state(2 * index), state(2 * index + 1)]));
    let mut logits = vec![Vec::new(); sequences.len()];
    while logits.iter().zip(sequences).any(|(done, tokens)| done.len() < tokens.len()) {
        let (mut chunks, mut owners) = (Vec::new(), Vec::new());
        for (index, tokens) in sequences.iter().enumerate() {
            let start = logits[index].len();
            let count = random.choice([0, 1, 1, 2, 5, 16, 41]).unwrap().min(tokens.len() - start);
            if count > 0 {
                states[index].reverse();
                let states = States { before: states[index][0], after: states[index][1], snapshots: &[] };
                chunks.push(Chunk {
                    tokens: &tokens[start..start + count],
                    start,
                    pages: tables[index],
                    logits: count,
                    states,
                    adapter: adapters.get(index),
                });
            }
            owners.extend([index].repeat(count));
        }
        let mut owners = owners.into_iter();
        if !chunks.is_empty() {
            model
                .forward(&chunks, &mut |row| logits[owners.next().unwrap()].push(row.to_vec()), &mut || false)
                .unwrap();
        }
    }
    logits
}

/// The root mean square of the difference, as a share of that of `expected`.
fn relative_error(actual: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(actual.len(), expected.len());
    let difference: f32 = actual.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    (difference / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
}
