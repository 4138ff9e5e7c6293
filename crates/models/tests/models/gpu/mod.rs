//! The CUDA kernels and the backend on them, in the emulator.

mod kernels;
mod models;
mod steps;

use std::sync::Arc;

use aloft_checkpoint::Checkpoint;
use aloft_emulator::Emulator;
use aloft_engine::Engine;
use aloft_kernels::{Cpu, Isa};
use aloft_models::gpu::Operation;
use aloft_models::load_on_gpu;
use aloft_types::model::Model;
use aloft_types::protocol::{Report, Sequence};
use aloft_types::{Kernels, Precision, TokenId};

use crate::{all_logits, load, memory, relative_error};

fn cpu() -> Arc<Cpu> {
    Arc::new(Cpu::new(Isa::available()[0], 1).unwrap())
}

fn emulated(
    emulator: &Emulator,
    avoided: &[Operation],
    checkpoint: &Checkpoint,
    precision: Precision,
) -> Box<dyn Model> {
    load_on_gpu(emulator.gpu(), &cpu(), avoided, checkpoint, precision, &memory(checkpoint, precision)).unwrap()
}

fn sequences(lengths: &[usize], vocabulary: usize) -> Vec<Vec<TokenId>> {
    let mut random = fastrand::Rng::with_seed(4);
    lengths.iter().map(|&length| (0..length).map(|_| random.u32(..vocabulary as u32)).collect()).collect()
}

/// The worst position's, from the CPU's logits at `precision`. Where a router all but ties, rounding
/// picks another expert, so a mixture is let off a tenth of its positions.
fn error_from_cpu(model: &mut dyn Model, checkpoint: &Checkpoint, precision: Precision) -> f32 {
    let sequences = sequences(&[40, 3, 18], checkpoint.architecture.vocabulary);
    let expected = all_logits(&mut *load(checkpoint, Kernels::Auto, precision, 1), &sequences, 0).concat();
    let actual = all_logits(model, &sequences, 1).concat();
    let mut errors = Vec::from_iter(actual.iter().zip(&expected).map(|(own, cpus)| relative_error(own, cpus).abs()));
    errors.sort_by(|a, b| b.total_cmp(a));
    let is_mixture = checkpoint.architecture.stack.layers.iter().any(|layer| layer.feed_forward.experts().is_some());
    errors[if is_mixture { errors.len() / 10 } else { 0 }]
}

fn run(engine: &mut Engine, sequences: impl IntoIterator<Item = Sequence>) -> Report {
    let mut report = Report::new();
    sequences.into_iter().for_each(|sequence| engine.start(sequence, None, &mut report));
    while engine.urgency().is_some() {
        engine.step(&mut |more| report.extend(more), &mut |_| false);
    }
    report
}
