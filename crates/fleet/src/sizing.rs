//! How a machine's memory is divided among the models that may run on it.
//!
//! A model's share depends on the machine and the registry, not on what else is loaded at the time. So a
//! model can come and go without another being resized.

use aloft_checkpoint::{Allotment, Architecture, Demand, DoesNotFit, Task, allot};
use aloft_policy::fleet::{MachineCapacity, Room};
use aloft_registry::{Model, Registry};
use aloft_types::model::PAGE_TOKENS;
use aloft_types::{Device, Pool};

/// For each model. `None` where it may not run.
pub type Fits = Vec<Option<Result<Allotment, DoesNotFit>>>;

/// What sizing needs to know of each of a machine's devices.
#[derive(Debug, Clone, Copy)]
pub struct DeviceSize {
    pub memory_bytes: u64,
    pub is_gpu: bool,
}

impl DeviceSize {
    /// That of a pool's next machine, from its settings and the latest of its machines that was `seen`.
    pub fn expected(pool: &Pool, seen: Option<Self>) -> Option<Self> {
        let memory_bytes = pool.hardware.memory_bytes.or(seen.map(|seen| seen.memory_bytes))?;
        let is_gpu = match pool.hardware.device {
            Device::Auto => seen.is_some_and(|seen| seen.is_gpu),
            named => matches!(named, Device::Cuda(_)),
        };
        Some(Self { memory_bytes, is_gpu })
    }
}

#[derive(Default)]
pub struct Sizing {
    /// Each has its `context` set.
    models: Vec<(Model, Architecture)>,
}

impl Sizing {
    /// `architectures` are those of the registry's models, in order. A model with no `context` gets the
    /// longest that all its pools of known memory hold, since any request may have to move between them.
    pub fn new(registry: &Registry, architectures: Vec<Architecture>) -> Result<Self, DoesNotFit> {
        let mut sizing = Self { models: registry.models.iter().cloned().zip(architectures).collect() };
        let known = || registry.pools.iter().filter_map(|pool| Some((pool, pool.hardware.memory_bytes?)));
        // Contexts come first: a GPU's larger batches take only what they leave.
        let least = |(pool, memory_bytes)| sizing.on(pool, DeviceSize { memory_bytes, is_gpu: false }, &[]);
        let fits: Vec<Fits> = known().map(least).collect();
        let fits_of = |model: usize| fits.iter().filter_map(move |fits| fits[model].as_ref());
        let may_fit_elsewhere = |model: &Model| {
            registry.pools.iter().any(|pool| pool.hardware.memory_bytes.is_none() && model.may_run_on(pool))
        };

        let mut contexts = Vec::new();
        for (index, (model, _)) in sizing.models.iter().enumerate() {
            let anywhere = allot(&[sizing.demand(index)], u64::MAX)?[0].context;
            let fitted = fits_of(index).flatten().map(|allotment| allotment.context).min();
            // It must fit some pool, and every one that it names.
            let must_fit = model.pools.is_some() || (fitted.is_none() && !may_fit_elsewhere(model));
            if let Some(error) = fits_of(index).find_map(|fit| fit.as_ref().err()).filter(|_| must_fit) {
                return Err(error.clone());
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
                let take_turns = ", or `min_replicas = 0` for all of them, so that they take turns";
                together.map_err(|error| in_pool(pool, DoesNotFit { remedy: error.remedy + take_turns, ..error }))?;
            }
        }
        sizing.models.iter_mut().zip(contexts).for_each(|((model, _), context)| model.context = Some(context));
        Ok(sizing)
    }

    pub fn context(&self, model: usize) -> usize {
        self.models[model].0.context.unwrap_or_default()
    }

    /// `index` is a place that is taken, or the one after the last. The model must have its `context`.
    pub fn put(&mut self, index: usize, model: Model, architecture: Architecture) {
        self.models.splice(index..self.models.len().min(index + 1), [(model, architecture)]);
    }

    /// The model keeps its place, and is given no memory.
    pub fn vacate(&mut self, index: usize) {
        self.models[index].0.pools = Some(Vec::new());
    }

    /// Each model is sized beside as many others as fit with it, those that are always loaded first.
    /// It gets the least that any such company leaves it, so every one of them fits, and so do those `held` now.
    pub fn on(&self, pool: &Pool, DeviceSize { memory_bytes, is_gpu }: DeviceSize, held: &[usize]) -> Fits {
        let demand = |&model: &usize| Demand { is_on_gpu: is_gpu, ..self.demand(model) };
        let together = |company: &[usize]| allot(&company.iter().map(demand).collect::<Vec<_>>(), memory_bytes);
        let alone = |model: usize| together(&[model]).map(|alone| alone[0]).map_err(|error| in_pool(pool, error));
        let mut fits: Fits =
            (0..self.models.len()).map(|model| self.models[model].0.may_run_on(pool).then(|| alone(model))).collect();
        let mut fitting: Vec<usize> = (0..fits.len()).filter(|&model| matches!(fits[model], Some(Ok(_)))).collect();
        fitting.sort_by_key(|&model| !self.is_pinned(model));

        let mut companies = vec![held.iter().copied().filter(|model| fitting.contains(model)).collect()];
        for &host in &fitting {
            let mut company = vec![host];
            for &guest in fitting.iter().filter(|&&guest| guest != host) {
                company.push(guest);
                if together(&company).is_err() {
                    company.pop();
                }
            }
            companies.push(company);
        }
        for company in companies {
            for (&model, allotment) in company.iter().zip(together(&company).unwrap_or_default()) {
                if let Some(Ok(least)) = &mut fits[model]
                    && allotment.total_bytes() < least.total_bytes()
                {
                    *least = allotment;
                }
            }
        }
        fits
    }

    pub fn shape(&self, devices: usize, memory_bytes: u64, fits: &Fits) -> MachineCapacity {
        let room = |(fit, (_, architecture)): (&Option<Result<Allotment, DoesNotFit>>, &(Model, Architecture))| {
            let fit = fit.as_ref()?.as_ref().ok()?;
            // An encoder's inputs hold no memory while they wait.
            let kv_tokens = if architecture.task() == Task::Generate { fit.kv_pages * PAGE_TOKENS } else { usize::MAX };
            Some(Room { bytes: fit.total_bytes(), kv_tokens, seats: fit.batch.sequences })
        };
        MachineCapacity { devices, memory_bytes, rooms: fits.iter().zip(&self.models).map(room).collect() }
    }

    /// That of a machine that has yet to join. One whose memory is not known is taken to hold anything.
    pub fn expected_shape(&self, pool: &Pool, device: Option<DeviceSize>) -> MachineCapacity {
        let boundless = |(model, _): &(Model, _)| {
            let seats = model.batch.least().sequences;
            model.may_run_on(pool).then_some(Room { bytes: 0, kv_tokens: usize::MAX, seats })
        };
        device.map_or_else(
            || MachineCapacity { devices: 1, memory_bytes: 0, rooms: self.models.iter().map(boundless).collect() },
            |device| self.shape(1, device.memory_bytes, &self.on(pool, device, &[])),
        )
    }

    fn is_pinned(&self, model: usize) -> bool {
        self.models[model].0.replication.min > 0
    }

    fn demand(&self, model: usize) -> Demand<'_> {
        let (Model { name, precision, kv_precision, context, kv_cache_bytes, batch, .. }, architecture) =
            &self.models[model];
        Demand {
            name,
            architecture,
            precision: *precision,
            kv_precision: *kv_precision,
            context: *context,
            kv_bytes: *kv_cache_bytes,
            batch: *batch,
            is_on_gpu: false,
        }
    }
}

fn in_pool(pool: &Pool, error: DoesNotFit) -> DoesNotFit {
    DoesNotFit { problem: format!("pool `{}`: {}", pool.name, error.problem), ..error }
}
