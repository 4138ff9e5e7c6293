//! Checking that a registry's models fit its pools, and choosing the contexts that it leaves unset.
//!
//! A model is sized beside those that are always loaded, and no others. So one that loads on demand never costs another
//! any context.

use std::sync::Arc;

use aloft_checkpoint::{Allotment, Architecture, Demand, DoesNotFit, check_fit};
use aloft_policy::memory::{Resident, share};
use aloft_registry::Registry;
use aloft_types::Pool;
use aloft_types::memory::{DeviceSize, MemoryNeeds, MemoryShare};
use bytesize::ByteSize;

use crate::sized_model::{Description, SizedModel, in_pool};

/// For each of a registry's models, in order.
pub struct Sizing {
    pub models: Vec<SizedModel>,
}

/// Shares one device among some models.
pub fn allot(demands: &[Demand<'_>], device: DeviceSize) -> Result<Vec<Allotment>, DoesNotFit> {
    check_fit(demands, device.memory_bytes)?;
    let needs = demands.iter().map(Demand::needs).collect::<Result<Vec<_>, _>>()?;
    let shares = share_idle(needs.iter(), device);
    Ok(demands.iter().zip(shares).map(|(demand, share)| demand.allotment(share)).collect())
}

impl Sizing {
    /// `descriptions` are those of the registry's models, in order. A model with no `context` gets the
    /// longest that all its pools of known memory hold, since any request may have to move between them.
    pub fn new(registry: &Registry, descriptions: Vec<Description>) -> Result<Self, DoesNotFit> {
        Self::with_drafts(registry, descriptions.into_iter().map(|description| (description, None)).collect())
    }

    /// Likewise, where each description comes with that of the model's draft.
    pub fn with_drafts(
        registry: &Registry,
        descriptions: Vec<(Description, Option<Arc<Architecture>>)>,
    ) -> Result<Self, DoesNotFit> {
        let models = registry.models.iter().cloned().zip(descriptions);
        let models = models.map(|(settings, description)| SizedModel::new(settings, description, None));
        let sizing = Self { models: models.collect::<Result<_, _>>()? };
        sizing.check_each_fits(&registry.pools)?;
        sizing.check_single_machines(&registry.pools)?;
        let contexts = sizing.contexts(&registry.pools);
        let models = sizing.models.into_iter().zip(contexts).map(|(model, context)| model.with_context(context));
        Self { models: models.collect::<Result<_, _>>()? }.share_out_to_engines(&registry.pools)
    }

    /// What a model gets on a device of this pool, beside the models that are always loaded.
    pub fn allotment(&self, index: usize, pool: &Pool, device: DeviceSize) -> Result<Allotment, DoesNotFit> {
        let model = &self.models[index];
        model.check_fit(pool, device.memory_bytes)?;
        let residents = self.beside_pinned(index, pool, device.memory_bytes);
        let on_device = |&other: &usize| self.models[other].needs_in(pool).on_device(device.memory_bytes);
        let needs: Vec<MemoryNeeds> = residents.iter().map(on_device).collect();
        let share = share_idle(needs.iter(), device)[0];
        Ok(match model.demand() {
            Some(demand) => demand.allotment(share),
            None => Allotment::of_engine(&needs[0], model.context()),
        })
    }

    /// A model that loads on demand, and fits beside this one only while this one's sequences are short of its context.
    pub fn displaced_by_long_sequences(&self, index: usize, pool: &Pool) -> Option<&str> {
        let memory_bytes = pool.hardware.memory_bytes?;
        let needs = self.models[index].needs_in(pool);
        let residents = self.beside_pinned(index, pool, memory_bytes);
        let least_bytes: u64 = residents.iter().map(|&other| self.models[other].needs_in(pool).least_bytes(0)).sum();
        let is_displaced = |&(other, model): &(usize, &SizedModel)| {
            let together = least_bytes + model.needs_in(pool).least_bytes(0);
            let is_guest = other != index && !model.is_pinned() && model.settings.may_run_on(pool);
            is_guest
                && together <= memory_bytes
                && together + needs.context_bytes() - needs.least_bytes(0) > memory_bytes
        };
        self.models.iter().enumerate().find(is_displaced).map(|(_, model)| &*model.settings.name)
    }

    /// A model must fit some pool, and every one that it names.
    fn check_each_fits(&self, pools: &[Pool]) -> Result<(), DoesNotFit> {
        for model in &self.models {
            if model.settings.pools.is_some() || !pools.iter().any(|pool| model.may_fit(pool)) {
                for (pool, memory_bytes) in of_known_memory(pools).filter(|(pool, _)| model.settings.may_run_on(pool)) {
                    model.check_fit(pool, memory_bytes)?;
                }
            }
        }
        Ok(())
    }

    /// A model with one machine to run on must fit beside those that are always there.
    fn check_single_machines(&self, pools: &[Pool]) -> Result<(), DoesNotFit> {
        for (pool, memory_bytes) in of_known_memory(pools).filter(|(pool, _)| pool.max_machines == 1) {
            let is_confined = |model: &&SizedModel| {
                model.may_fit(pool) && pools.iter().filter(|other| model.may_fit(other)).count() == 1
            };
            let confined: Vec<&SizedModel> = self.models.iter().filter(is_confined).collect();
            for guest in &confined {
                let together =
                    || confined.iter().filter(|model| model.is_pinned() || model.settings.name == guest.settings.name);
                if together().map(|model| model.needs_in(pool).least_bytes(0)).sum::<u64>() > memory_bytes {
                    check_together(&together().copied().collect::<Vec<_>>(), pool, memory_bytes)?;
                }
            }
        }
        Ok(())
    }

    /// Lets each managed engine grow into its part of what its neighbours leave. Those are the models that are always
    /// loaded, and the largest of those that take turns, in the most crowded of its pools.
    fn share_out_to_engines(mut self, pools: &[Pool]) -> Result<Self, DoesNotFit> {
        let together_in = |pool: &Pool| {
            let (mut pinned_bytes, mut largest_guest_bytes) = (0, 0);
            for model in self.models.iter().filter(|model| model.may_fit(pool)) {
                let bytes = model.needs_in(pool).context_bytes();
                if model.is_pinned() {
                    pinned_bytes += bytes;
                } else {
                    largest_guest_bytes = bytes.max(largest_guest_bytes);
                }
            }
            pinned_bytes + largest_guest_bytes
        };
        let together: Vec<u64> = pools.iter().map(together_in).collect();
        for model in self.models.iter_mut().filter(|model| model.settings.engine.is_some()) {
            let own_pools = pools.iter().zip(&together).filter(|(pool, _)| model.may_fit(pool));
            let together_bytes = own_pools.map(|(_, bytes)| *bytes).max();
            *model = SizedModel::new(model.settings.clone(), (model.description.clone(), None), together_bytes)?;
        }
        Ok(self)
    }

    fn contexts(&self, pools: &[Pool]) -> Vec<usize> {
        let longest = |model: &SizedModel| {
            let asked = model.settings.context.unwrap_or(model.description.max_context());
            asked.min(model.needs.longest_sequence(model.needs.context_pages))
        };
        let mut contexts: Vec<usize> = self.models.iter().map(longest).collect();
        for (pool, memory_bytes) in of_known_memory(pools) {
            // Contexts come first: a GPU's larger batches take only what they leave.
            let device = DeviceSize { memory_bytes, is_gpu: false };
            for index in (0..self.models.len()).filter(|&index| self.models[index].may_fit(pool)) {
                let residents = self.beside_pinned(index, pool, memory_bytes);
                let shares = share_idle(residents.iter().map(|&other| &**self.models[other].needs_in(pool)), device);
                let affected = if self.models[index].is_pinned() { residents.len() } else { 1 };
                for (&model, share) in residents.iter().zip(shares).take(affected) {
                    contexts[model] = contexts[model].min(self.models[model].needs.longest_sequence(share.kv_pages));
                }
            }
        }
        contexts
    }

    /// A model, followed by as many of those that are always loaded as fit beside it.
    fn beside_pinned(&self, first: usize, pool: &Pool, memory_bytes: u64) -> Vec<usize> {
        let mut residents = vec![first];
        let mut bytes = self.models[first].needs_in(pool).least_bytes(0);
        for (index, other) in self.models.iter().enumerate() {
            let with_it = bytes + other.needs_in(pool).least_bytes(0);
            if index != first && other.is_pinned() && other.settings.may_run_on(pool) && with_it <= memory_bytes {
                residents.push(index);
                bytes = with_it;
            }
        }
        residents
    }
}

/// The error for some models that do not fit one machine together.
fn check_together(models: &[&SizedModel], pool: &Pool, memory_bytes: u64) -> Result<(), DoesNotFit> {
    let take_turns = ", or `min_replicas = 0` for all of them, so that they take turns";
    let outcome = match models.iter().map(|model| model.demand()).collect::<Option<Vec<_>>>() {
        Some(demands) => check_fit(&demands, memory_bytes),
        None => {
            let need = |model: &&SizedModel| {
                format!("`{}` needs {}", model.settings.name, ByteSize(model.needs_in(pool).least_bytes(0)))
            };
            let needs: Vec<String> = models.iter().map(need).collect();
            Err(DoesNotFit {
                problem: format!("its memory is {}, but {}", ByteSize(memory_bytes), needs.join(", and ")),
                remedy: "set a larger `memory` for the pool, or a shorter `context` for the models".into(),
            })
        }
    };
    outcome.map_err(|error| in_pool(pool, DoesNotFit { remedy: error.remedy + take_turns, ..error }))
}

fn share_idle<'a>(needs: impl Iterator<Item = &'a MemoryNeeds>, device: DeviceSize) -> Vec<MemoryShare> {
    share(&needs.map(|needs| Resident { needs, longest_sequence: 0 }).collect::<Vec<_>>(), device)
}

fn of_known_memory(pools: &[Pool]) -> impl Iterator<Item = (&Pool, u64)> {
    pools.iter().filter_map(|pool| Some((pool, pool.hardware.memory_bytes?)))
}
