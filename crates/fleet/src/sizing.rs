//! Checking that a registry's models fit its pools, and choosing the contexts that it leaves unset.
//!
//! A model is sized beside those that are always loaded, and no others. So one that loads on demand never costs another
//! any context.

use std::sync::Arc;

use aloft_checkpoint::{Allotment, Architecture, Demand, DoesNotFit, check_fit};
use aloft_policy::memory::{Resident, share};
use aloft_registry::{Model, Registry};
use aloft_types::Pool;
use aloft_types::memory::{DeviceSize, MemoryNeeds, MemoryShare};
use aloft_types::model::PAGE_TOKENS;

/// For each of a registry's models, in order.
pub struct Sizing {
    pub models: Vec<SizedModel>,
}

#[derive(Clone)]
pub struct SizedModel {
    pub settings: Model,
    pub architecture: Architecture,
    pub needs: Arc<MemoryNeeds>,
}

/// Shares one device among some models.
pub fn allot(demands: &[Demand<'_>], device: DeviceSize) -> Result<Vec<Allotment>, DoesNotFit> {
    check_fit(demands, device.memory_bytes)?;
    let needs = demands.iter().map(Demand::needs).collect::<Result<Vec<_>, _>>()?;
    let shares = share_idle(needs.iter(), device);
    Ok(demands.iter().zip(shares).map(|(demand, share)| demand.allotment(share)).collect())
}

impl Sizing {
    /// `architectures` are those of the registry's models, in order. A model with no `context` gets the
    /// longest that all its pools of known memory hold, since any request may have to move between them.
    pub fn new(registry: &Registry, architectures: Vec<Architecture>) -> Result<Self, DoesNotFit> {
        let models = registry.models.iter().cloned().zip(architectures);
        let models = models.map(|(settings, architecture)| SizedModel::new(settings, architecture));
        let sizing = Self { models: models.collect::<Result<_, _>>()? };
        sizing.check_each_fits(&registry.pools)?;
        sizing.check_single_machines(&registry.pools)?;
        let contexts = sizing.contexts(&registry.pools);
        let models = sizing.models.into_iter().zip(contexts).map(|(model, context)| model.with_context(context));
        Ok(Self { models: models.collect::<Result<_, _>>()? })
    }

    /// What a model gets on a device of this pool, beside the models that are always loaded.
    pub fn allotment(&self, index: usize, pool: &Pool, device: DeviceSize) -> Result<Allotment, DoesNotFit> {
        let model = &self.models[index];
        model.check_fit(pool, device.memory_bytes)?;
        let residents = self.beside_pinned(index, pool, device.memory_bytes);
        let shares = share_idle(residents.iter().map(|&other| &*self.models[other].needs), device);
        Ok(model.demand().allotment(shares[0]))
    }

    /// A model that loads on demand, and fits beside this one only while this one's sequences are short of its context.
    pub fn displaced_by_long_sequences(&self, index: usize, pool: &Pool) -> Option<&str> {
        let memory_bytes = pool.hardware.memory_bytes?;
        let needs = &self.models[index].needs;
        let residents = self.beside_pinned(index, pool, memory_bytes);
        let least_bytes: u64 = residents.iter().map(|&other| self.models[other].needs.least_bytes(0)).sum();
        let is_displaced = |&(other, model): &(usize, &SizedModel)| {
            let together = least_bytes + model.needs.least_bytes(0);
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
                if together().map(|model| model.needs.least_bytes(0)).sum::<u64>() > memory_bytes {
                    let demands: Vec<_> = together().map(|model| model.demand()).collect();
                    let take_turns = ", or `min_replicas = 0` for all of them, so that they take turns";
                    check_fit(&demands, memory_bytes)
                        .map_err(|error| in_pool(pool, DoesNotFit { remedy: error.remedy + take_turns, ..error }))?;
                }
            }
        }
        Ok(())
    }

    fn contexts(&self, pools: &[Pool]) -> Vec<usize> {
        let longest = |model: &SizedModel| {
            let asked = model.settings.context.unwrap_or(model.architecture.max_context);
            asked.min(model.needs.context_pages * PAGE_TOKENS)
        };
        let mut contexts: Vec<usize> = self.models.iter().map(longest).collect();
        for (pool, memory_bytes) in of_known_memory(pools) {
            // Contexts come first: a GPU's larger batches take only what they leave.
            let device = DeviceSize { memory_bytes, is_gpu: false };
            for index in (0..self.models.len()).filter(|&index| self.models[index].may_fit(pool)) {
                let residents = self.beside_pinned(index, pool, memory_bytes);
                let shares = share_idle(residents.iter().map(|&other| &*self.models[other].needs), device);
                let affected = if self.models[index].is_pinned() { residents.len() } else { 1 };
                for (&model, share) in residents.iter().zip(shares).take(affected) {
                    contexts[model] = contexts[model].min(share.kv_pages * PAGE_TOKENS);
                }
            }
        }
        contexts
    }

    /// A model, followed by as many of those that are always loaded as fit beside it.
    fn beside_pinned(&self, first: usize, pool: &Pool, memory_bytes: u64) -> Vec<usize> {
        let mut residents = vec![first];
        let mut bytes = self.models[first].needs.least_bytes(0);
        for (index, other) in self.models.iter().enumerate() {
            let with_it = bytes + other.needs.least_bytes(0);
            if index != first && other.is_pinned() && other.settings.may_run_on(pool) && with_it <= memory_bytes {
                residents.push(index);
                bytes = with_it;
            }
        }
        residents
    }
}

impl SizedModel {
    pub fn context(&self) -> usize {
        self.settings.context.unwrap_or(self.architecture.max_context)
    }

    /// Whether it fits by itself in `memory_bytes`. If not, the error says what would.
    pub fn check_fit(&self, pool: &Pool, memory_bytes: u64) -> Result<(), DoesNotFit> {
        check_fit(&[self.demand()], memory_bytes).map_err(|error| in_pool(pool, error))
    }

    fn new(settings: Model, architecture: Architecture) -> Result<Self, DoesNotFit> {
        let needs = Arc::new(demand(&settings, &architecture).needs()?);
        Ok(Self { settings, architecture, needs })
    }

    /// A decoder whose context the operator left unset can still run in less, for as long as no sequence needs more.
    /// That lets it share a machine on which two whole contexts would not fit.
    fn with_context(self, context: usize) -> Result<Self, DoesNotFit> {
        let mut sized = Self::new(Model { context: Some(context), ..self.settings }, self.architecture)?;
        let needs = Arc::make_mut(&mut sized.needs);
        if !needs.is_encoder {
            needs.least_pages = needs.least_pages.min(self.needs.least_pages);
        }
        Ok(sized)
    }

    fn is_pinned(&self) -> bool {
        self.settings.replication.min > 0
    }

    /// A pool of unknown memory is taken to hold anything.
    fn may_fit(&self, pool: &Pool) -> bool {
        self.settings.may_run_on(pool)
            && pool.hardware.memory_bytes.is_none_or(|bytes| self.needs.least_bytes(0) <= bytes)
    }

    fn demand(&self) -> Demand<'_> {
        demand(&self.settings, &self.architecture)
    }
}

fn demand<'a>(settings: &'a Model, architecture: &'a Architecture) -> Demand<'a> {
    Demand {
        name: &settings.name,
        architecture,
        precision: settings.precision,
        kv_precision: settings.kv_precision,
        context: settings.context,
        kv_bytes: settings.kv_cache_bytes,
        batch: settings.batch,
    }
}

fn share_idle<'a>(needs: impl Iterator<Item = &'a MemoryNeeds>, device: DeviceSize) -> Vec<MemoryShare> {
    share(&needs.map(|needs| Resident { needs, longest_sequence: 0 }).collect::<Vec<_>>(), device)
}

fn of_known_memory(pools: &[Pool]) -> impl Iterator<Item = (&Pool, u64)> {
    pools.iter().filter_map(|pool| Some((pool, pool.hardware.memory_bytes?)))
}

fn in_pool(pool: &Pool, error: DoesNotFit) -> DoesNotFit {
    DoesNotFit { problem: format!("pool `{}`: {}", pool.name, error.problem), ..error }
}
