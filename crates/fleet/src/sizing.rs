//! How a machine's memory is divided among the models that may run on it.
//!
//! A model's share depends on the machine alone, not on what else is loaded at the time. So a model can
//! come and go without another being resized.

use aloft_checkpoint::{Allotment, Architecture, Demand, Misfit, allot};
use aloft_policy::fleet::{Room, Shape};
use aloft_registry::{Model, Registry};
use aloft_types::Pool;
use aloft_types::model::PAGE_TOKENS;

/// For each model. `None` where it may not run.
pub type Fits = Vec<Option<Result<Allotment, Misfit>>>;

pub struct Sizing {
    /// Each has its `context` set.
    models: Vec<(Model, Architecture)>,
}

impl Sizing {
    /// `architectures` are those of the registry's models, in order. A model with no `context` gets the
    /// longest that all its pools of known memory hold, since any request may have to move between them.
    pub fn new(registry: &Registry, architectures: Vec<Architecture>) -> Result<Self, Misfit> {
        let mut sizing = Self { models: registry.models.iter().cloned().zip(architectures).collect() };
        let known = || registry.pools.iter().filter_map(|pool| Some((pool, pool.hardware.memory_bytes?)));
        let fits: Vec<Fits> = known().map(|(pool, memory)| sizing.on(pool, memory)).collect();
        let fits_of = |model: usize| fits.iter().filter_map(move |fits| fits[model].as_ref());
        let may_fit_elsewhere = |model: &Model| {
            registry.pools.iter().any(|pool| pool.hardware.memory_bytes.is_none() && model.may_run_on(pool))
        };

        let mut contexts = Vec::new();
        for (index, (model, _)) in sizing.models.iter().enumerate() {
            let anywhere = allot(&[sizing.demand(index)], u64::MAX)?[0].context;
            let fitted = fits_of(index).flatten().map(|allotment| allotment.context).min();
            if let Some(Err(misfit)) = fits_of(index).next().filter(|_| fitted.is_none() && !may_fit_elsewhere(model)) {
                return Err(misfit.clone());
            }
            contexts.push(fitted.unwrap_or(anywhere));
        }
        // A model with one machine to run on must fit beside those that are always there.
        for ((pool, memory), fits) in known().zip(&fits).filter(|((pool, _), _)| pool.max_machines == 1) {
            let is_confined = |&model: &usize| {
                matches!(fits[model], Some(Ok(_)))
                    && fits_of(model).flatten().count() == 1
                    && !may_fit_elsewhere(&sizing.models[model].0)
            };
            let confined = || (0..sizing.models.len()).filter(is_confined);
            for guest in confined() {
                let company = confined().filter(|&model| model == guest || sizing.is_pinned(model));
                let together = allot(&company.map(|model| sizing.demand(model)).collect::<Vec<_>>(), memory);
                together.map_err(|misfit| in_pool(pool, misfit))?;
            }
        }
        sizing.models.iter_mut().zip(contexts).for_each(|((model, _), context)| model.context = Some(context));
        Ok(sizing)
    }

    pub fn context(&self, model: usize) -> usize {
        self.models[model].0.context.unwrap_or_default()
    }

    /// Each model is sized beside as many others as fit with it, those that are always loaded first.
    /// It gets the least that any such company leaves it, so every one of them fits.
    pub fn on(&self, pool: &Pool, memory_bytes: u64) -> Fits {
        let together = |company: &[usize]| {
            allot(&company.iter().map(|&model| self.demand(model)).collect::<Vec<_>>(), memory_bytes)
        };
        let alone = |model: usize| together(&[model]).map(|alone| alone[0]).map_err(|misfit| in_pool(pool, misfit));
        let mut fits: Fits =
            (0..self.models.len()).map(|model| self.models[model].0.may_run_on(pool).then(|| alone(model))).collect();
        let mut fitting: Vec<usize> = (0..fits.len()).filter(|&model| matches!(fits[model], Some(Ok(_)))).collect();
        fitting.sort_by_key(|&model| !self.is_pinned(model));

        for &host in &fitting {
            let mut company = vec![host];
            for &guest in fitting.iter().filter(|&&guest| guest != host) {
                company.push(guest);
                if together(&company).is_err() {
                    company.pop();
                }
            }
            for (&model, allotment) in company.iter().zip(together(&company).unwrap_or_default()) {
                if let Some(Ok(least)) = &mut fits[model]
                    && allotment.kv_pages < least.kv_pages
                {
                    *least = allotment;
                }
            }
        }
        fits
    }

    /// A machine whose memory is not known yet is taken to hold anything.
    pub fn shape(&self, pool: &Pool, memory_bytes: Option<u64>) -> Shape {
        let rooms = match memory_bytes {
            Some(memory) => {
                let room = |fit: Allotment| Room { bytes: fit.total_bytes(), kv_tokens: fit.kv_pages * PAGE_TOKENS };
                self.on(pool, memory).into_iter().map(|fit| fit?.ok().map(room)).collect()
            }
            None => {
                let boundless = Room { bytes: 0, kv_tokens: usize::MAX };
                self.models.iter().map(|(model, _)| model.may_run_on(pool).then_some(boundless)).collect()
            }
        };
        Shape { memory_bytes: memory_bytes.unwrap_or_default(), rooms }
    }

    fn is_pinned(&self, model: usize) -> bool {
        self.models[model].0.replication.min > 0
    }

    fn demand(&self, model: usize) -> Demand<'_> {
        let (Model { name, precision, context, kv_cache_bytes, batch, .. }, architecture) = &self.models[model];
        Demand {
            name,
            architecture,
            precision: *precision,
            context: *context,
            kv_bytes: *kv_cache_bytes,
            batch: *batch,
        }
    }
}

fn in_pool(pool: &Pool, misfit: Misfit) -> Misfit {
    Misfit { problem: format!("pool `{}`: {}", pool.name, misfit.problem), ..misfit }
}
