//! One model's settings and what is known of its files, and the memory that follows from them.

use std::collections::BTreeMap;
use std::sync::Arc;

use aloft_checkpoint::{Architecture, Demand, DoesNotFit, EngineDemand, Outline, check_fit};
use aloft_registry::Model;
use aloft_types::memory::MemoryNeeds;
use aloft_types::{EngineSettings, Pool, Task};

/// What a model's config says of it.
#[derive(Clone)]
pub enum Description {
    /// For aloft's own engine.
    Architecture(Box<Architecture>),
    /// For a managed engine.
    Outline(Outline),
}

#[derive(Clone)]
pub struct SizedModel {
    pub settings: Model,
    pub description: Description,
    /// That of its draft model.
    pub draft: Option<Arc<Architecture>>,
    pub needs: Arc<MemoryNeeds>,
    /// For the pools that change its engine's settings.
    needs_by_pool: BTreeMap<String, Arc<MemoryNeeds>>,
}

impl From<Architecture> for Description {
    fn from(architecture: Architecture) -> Self {
        Self::Architecture(Box::new(architecture))
    }
}

impl Description {
    pub fn task(&self) -> Task {
        match self {
            Self::Architecture(architecture) => architecture.task(),
            Self::Outline(outline) => outline.task,
        }
    }

    pub fn max_context(&self) -> usize {
        match self {
            Self::Architecture(architecture) => architecture.max_context,
            Self::Outline(outline) => outline.max_context,
        }
    }
}

impl SizedModel {
    /// `together_bytes` is for a managed engine: see [`MemoryNeeds::on_device`].
    pub(crate) fn new(
        settings: Model,
        (description, draft): (Description, Option<Arc<Architecture>>),
        together_bytes: Option<u64>,
    ) -> Result<Self, DoesNotFit> {
        let mut needs_by_pool = BTreeMap::new();
        let needs = match &description {
            Description::Architecture(architecture) => demand(&settings, architecture, draft.as_deref()).needs()?,
            Description::Outline(outline) => {
                let engine = settings.engine.as_ref().expect("only a model with an engine is outlined");
                for (pool, changed) in &engine.by_pool {
                    let needs = engine_demand(&settings, outline, changed).needs(together_bytes)?;
                    needs_by_pool.insert(pool.clone(), Arc::new(needs));
                }
                engine_demand(&settings, outline, &engine.settings).needs(together_bytes)?
            }
        };
        Ok(Self { settings, description, draft, needs: Arc::new(needs), needs_by_pool })
    }

    /// A managed engine may shorten this to fit, unless the operator set it.
    pub fn context(&self) -> usize {
        self.settings.context.unwrap_or(self.description.max_context())
    }

    pub fn needs_in(&self, pool: &Pool) -> &Arc<MemoryNeeds> {
        self.needs_by_pool.get(&pool.name).unwrap_or(&self.needs)
    }

    /// Whether it fits by itself in `memory_bytes`. If not, the error says what would.
    pub fn check_fit(&self, pool: &Pool, memory_bytes: u64) -> Result<(), DoesNotFit> {
        let outcome = match (&self.description, &self.settings.engine) {
            (Description::Outline(outline), Some(engine)) => {
                engine_demand(&self.settings, outline, engine.in_pool(&pool.name)).check_fit(memory_bytes)
            }
            _ => check_fit(self.demand().as_slice(), memory_bytes),
        };
        outcome.map_err(|error| in_pool(pool, error))
    }

    /// A decoder whose context the operator left unset can still run in less, for as long as no sequence needs more.
    /// That lets it share a machine on which two whole contexts would not fit. A managed engine is left as it is.
    pub(crate) fn with_context(self, context: usize) -> Result<Self, DoesNotFit> {
        if self.settings.engine.is_some() {
            return Ok(self);
        }
        let mut sized =
            Self::new(Model { context: Some(context), ..self.settings }, (self.description, self.draft), None)?;
        let needs = Arc::make_mut(&mut sized.needs);
        if !needs.is_encoder {
            needs.least_pages = needs.least_pages.min(self.needs.least_pages);
        }
        Ok(sized)
    }

    pub(crate) fn is_pinned(&self) -> bool {
        self.settings.replication.min > 0
    }

    /// A pool of unknown memory is taken to hold anything.
    pub(crate) fn may_fit(&self, pool: &Pool) -> bool {
        self.settings.may_run_on(pool)
            && pool.hardware.memory_bytes.is_none_or(|bytes| self.needs_in(pool).least_bytes(0) <= bytes)
    }

    /// `None` for a managed engine.
    pub(crate) fn demand(&self) -> Option<Demand<'_>> {
        match &self.description {
            Description::Architecture(architecture) => {
                Some(demand(&self.settings, architecture, self.draft.as_deref()))
            }
            Description::Outline(_) => None,
        }
    }
}

pub fn engine_demand<'a>(settings: &'a Model, outline: &'a Outline, engine: &EngineSettings) -> EngineDemand<'a> {
    EngineDemand {
        name: &settings.name,
        outline,
        kind: engine.kind,
        gpus: engine.gpus,
        precision: settings.precision,
        kv_precision: settings.kv_precision,
        context: settings.context,
        kv_bytes: settings.kv_cache_bytes,
        batch: settings.batch,
        adapter_bytes: settings.adapter_bytes.unwrap_or(0),
    }
}

pub(crate) fn in_pool(pool: &Pool, error: DoesNotFit) -> DoesNotFit {
    DoesNotFit { problem: format!("pool `{}`: {}", pool.name, error.problem), ..error }
}

fn demand<'a>(settings: &'a Model, architecture: &'a Architecture, draft: Option<&'a Architecture>) -> Demand<'a> {
    Demand {
        name: &settings.name,
        architecture,
        draft: draft.zip(settings.draft.as_ref().map(|source| settings.precision.of_draft(source))),
        precision: settings.precision,
        kv_precision: settings.kv_precision,
        context: settings.context,
        kv_bytes: settings.kv_cache_bytes,
        batch: settings.batch,
        adapter_bytes: settings.adapter_bytes.unwrap_or(0),
    }
}
