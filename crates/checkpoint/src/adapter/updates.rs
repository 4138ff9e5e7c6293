//! What an adapter's tensors do to a model's matrices.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use aloft_types::arithmetic::BLOCK;
use aloft_types::{Precision, Task};

use super::config::{Rules, unsupported};
use crate::architecture::HEAD;
use crate::tensors::{Entry, Files, Storage, is_skipped};
use crate::{Architecture, Body, Error, Linear, NameAndShape, Role, Tensors};

const MAX_RANK: usize = 1_024;
/// No model has a tensor of this name.
const DOWN: &str = "down.";

pub struct Updates {
    pub tensors: Tensors,
    /// By the [name](Linear::name) of the matrix that they add to.
    pub by_matrix: BTreeMap<String, Vec<LowRank>>,
    /// It takes the place of the base's output matrix.
    pub head: Option<Linear>,
    /// The tensors that aloft's engine has no place for, by their names in the file.
    pub(super) unused: BTreeSet<String>,
}

/// `scale × up × down` is added to some rows of a matrix.
pub struct LowRank {
    pub first_row: usize,
    pub down: NameAndShape,
    pub up: NameAndShape,
    pub scale: f32,
}

impl Updates {
    /// `path` is the file that has the `entries`.
    pub(super) fn new(
        path: &Path,
        (files, entries): (Files, Vec<(String, Entry)>),
        rules: &Rules<'_>,
        base: &Architecture,
    ) -> Result<Self, Error> {
        // BERT's pooler plays no part in an embedding.
        let is_idle = |name: &str| is_skipped(name) || (base.task() == Task::Embed && name.contains(".pooler.dense."));
        let mut unused: BTreeSet<String> =
            entries.iter().map(|(name, _)| name.clone()).filter(|name| !is_idle(name)).collect();
        // Each `up` gets its matrix's own name, so that its rows are taken apart and put in order as that matrix's are.
        let (mut downs, mut renamed) = (HashMap::new(), Vec::new());
        for (index, (name, entry)) in entries.into_iter().enumerate() {
            let own_name = match part_of(&name) {
                Some((module, "lora_A")) => downs.entry(module.to_owned()).or_insert(format!("{DOWN}{index}")).clone(),
                Some((module, "lora_B")) => format!("{module}.weight"),
                _ if is_saved_head(&name) => "saved.weight".into(),
                _ => continue,
            };
            renamed.push((own_name, entry));
        }
        let tensors = Tensors::new(path, files, renamed, &Storage { scheme: None, ..base.storage.clone() })?;

        let mut by_matrix = BTreeMap::<_, Vec<_>>::new();
        for (matrix, linear) in adaptable(base) {
            let mut first_row = 0;
            for (name, shape) in linear.weights() {
                let rows = first_row..first_row + shape[0];
                first_row = rows.end;
                let Some(stored) = tensors.stored_name(&name) else { continue };
                let module = part_of(stored).map_or(stored, |(module, _)| module);
                let fail = |problem: String| Error::file(path, problem);
                let down = downs.get(module).ok_or_else(|| fail(format!("it has no `lora_A` for `{module}`")))?;
                let rank = match (tensors.shape(&name), tensors.shape(down)) {
                    (Some(&[outputs, rank]), Some(&[same, inputs]))
                        if [outputs, inputs] == shape[..] && rank == same =>
                    {
                        rank
                    }
                    (up, down) => {
                        return Err(fail(other_base(module, [up, down].map(Option::unwrap_or_default), &shape)));
                    }
                };
                if !(1..=MAX_RANK).contains(&rank) {
                    return Err(fail(format!("`{module}` has a rank of {rank}; it must be from 1 to {MAX_RANK}")));
                }
                let scale = rules.scale(module, rank).map_err(fail)?;
                [stored, tensors.stored_name(down).unwrap_or_default()]
                    .into_iter()
                    .for_each(|name| _ = unused.remove(name));
                let (down, up) = ((down.clone(), vec![rank, shape[1]]), (name, vec![shape[0], rank]));
                by_matrix.entry(matrix.clone()).or_default().push(LowRank { first_row: rows.start, down, up, scale });
            }
        }

        let saved = tensors.stored_name("saved.weight").filter(|_| matches!(base.body, Body::Decoder(_)));
        let head = saved.map(|name| {
            unused.remove(name);
            match tensors.shape("saved.weight") {
                Some(shape) if shape == [base.vocabulary, base.hidden] => Ok(head_named("saved", base)),
                shape => Err(Error::file(path, format!(
                    "its `{HEAD}` has shape {:?}, and the base's has {:?}, so it was made for another base or vocabulary",
                    shape.unwrap_or_default(),
                    [base.vocabulary, base.hidden]
                ))),
            }
        });
        Ok(Self { head: head.transpose()?, tensors, by_matrix, unused })
    }

    pub(super) fn refuse_unused(&self, path: &Path, base: &Architecture) -> Result<(), Error> {
        let is_past_the_end = |name: &&String| name.contains(&format!(".layers.{}.", base.stack.layers.len()));
        let problem = match (self.unused.iter().find(is_past_the_end), self.unused.first()) {
            (Some(name), _) => format!("it has the tensor `{name:.256}`, so it was made for a base with more layers"),
            (None, Some(name)) => unsupported(&format!("it has the tensor `{name:.256}`")),
            (None, None) if self.by_matrix.is_empty() && self.head.is_none() => "it changes nothing in the base".into(),
            (None, None) => return Ok(()),
        };
        Err(Error::file(path, problem))
    }

    /// The most that it takes on any device, beside a base at this precision. The kernels pad rows and give each a scale.
    pub fn bytes(&self, precision: Precision) -> u64 {
        let padded =
            |(_, shape): &NameAndShape| shape[0].next_multiple_of(BLOCK / 2) * (shape[1].next_multiple_of(2) + 2);
        let low_rank: usize = self.by_matrix.values().flatten().map(|own| padded(&own.down) + padded(&own.up)).sum();
        let head = self
            .head
            .as_ref()
            .map_or(0, |head| head.rows().next_multiple_of(BLOCK) * head.inputs.next_multiple_of(BLOCK));
        (low_rank + head) as u64 * if precision == Precision::F32 { 4 } else { 2 }
    }

    /// Training that has diverged saves such numbers.
    pub(super) fn check_numbers(&self, path: &Path) -> Result<(), Error> {
        let low_rank = self.by_matrix.values().flatten().flat_map(|own| [own.down.clone(), own.up.clone()]);
        for (name, shape) in low_rank.chain(self.head.iter().flat_map(Linear::weights)) {
            if !self.tensors.get(&name, &shape)?.values(0..shape[0])?.iter().all(|value| value.is_finite()) {
                let stored = self.tensors.stored_name(&name).unwrap_or(&name);
                return Err(Error::file(path, format!("`{stored}` has values that are not numbers")));
            }
        }
        Ok(())
    }
}

/// The module that a tensor belongs to, and which of its two it is.
pub(super) fn part_of(name: &str) -> Option<(&str, &str)> {
    let name = name.strip_prefix("base_model.model.").unwrap_or(name);
    name.strip_suffix(".weight")?.rsplit_once('.').filter(|(_, part)| ["lora_A", "lora_B"].contains(part))
}

/// PEFT saves it for `modules_to_save`, and also beside an update to it.
pub(super) fn is_saved_head(name: &str) -> bool {
    ["weight", "base_layer.weight"].iter().any(|end| name.ends_with(&format!(".{HEAD}.{end}")))
}

/// The matrices that multiply all of a step's rows, each with the name that a backend knows it by. Experts and their
/// routers are not among them.
fn adaptable(base: &Architecture) -> Vec<(String, Linear)> {
    // A GGUF file has put these in another order.
    let is_reordered =
        base.stack.linear_attentions().any(|own| own.heads.is_tiled && own.heads.keys < own.heads.values);
    let is_adaptable = |linear: &&Linear| {
        let name = linear.name();
        let is_routed = name.contains(".experts.") || name.ends_with(".mlp.gate");
        !(is_routed || name.contains("embed_tokens") || (is_reordered && name.contains(".linear_attn.")))
    };
    let in_layers = base.stack.linears().into_iter().filter(is_adaptable).map(|own| (own.name().into(), own.clone()));
    let head = if let Body::Decoder(decoder) = &base.body {
        Some(decoder.head.as_ref().unwrap_or(&base.embedding))
    } else {
        None
    };
    in_layers.chain(head.map(|head| (head.name().into(), head_named(HEAD, base)))).collect()
}

fn head_named(name: &str, base: &Architecture) -> Linear {
    Linear::new([(name.into(), base.vocabulary)], base.hidden, false).in_role(Role::Logits)
}

fn other_base(module: &str, [up, down]: [&[usize]; 2], matrix: &[usize]) -> String {
    format!(
        "its `{module}` has the shapes {up:?} and {down:?}, and the base's has {matrix:?}, so it was made for another base"
    )
}
