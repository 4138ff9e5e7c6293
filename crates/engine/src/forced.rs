//! Runs a model that no engine has, over tokens that are all given.

use aloft_scheduler::{Arrival, Scheduler};
use aloft_types::model::{Model, ModelError};
use aloft_types::protocol::SequenceId;
use aloft_types::{BatchLimits, TokenId};

#[derive(Clone, Copy)]
pub struct Forced<'a> {
    pub prompt: &'a [TokenId],
    /// Logits are wanted at every position from this one on.
    pub logits_from: usize,
    /// These follow the prompt, one in each step.
    pub decoded: &'a [TokenId],
}

/// The sequences share steps, and no pages. `on_layer` is called as the passes make progress.
pub fn run_forced(
    model: &mut dyn Model,
    (limits, kv_pages): (BatchLimits, usize),
    sequences: &[Forced<'_>],
    emit: &mut dyn FnMut(&[f32]),
    on_layer: &dyn Fn(),
) -> Result<(), ModelError> {
    let mut scheduler = crate::engine::scheduler_for(model, limits, kv_pages);
    for (index, &Forced { prompt, logits_from, decoded }) in sequences.iter().enumerate() {
        if prompt.len() + decoded.len() > scheduler.longest_sequence() {
            return Err(format!("the KV cache cannot hold {} tokens", prompt.len() + decoded.len()).into());
        }
        let arrival = Arrival::new(SequenceId(index as u64), index.to_string().into(), prompt.to_vec());
        scheduler.add(Arrival { logits_from, ..arrival });
    }
    let mut never_interrupt = || {
        on_layer();
        false
    };
    while scheduler.urgency().is_some() {
        let plan = scheduler.plan();
        model.forward(&scheduler.chunks(&plan), emit, &mut never_interrupt)?;
        for planned in plan {
            go_on(&mut scheduler, planned.id, planned.positions.end, &sequences[planned.id.0 as usize]);
        }
    }
    Ok(())
}

fn go_on(scheduler: &mut Scheduler, id: SequenceId, computed: usize, sequence: &Forced<'_>) {
    let Some(decoded) = computed.checked_sub(sequence.prompt.len()) else { return };
    match sequence.decoded.get(decoded) {
        Some(&token) => scheduler.push(id, token),
        None => scheduler.remove(id),
    }
}
