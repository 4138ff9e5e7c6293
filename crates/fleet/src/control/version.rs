//! A model as workers load it. While a model is swapped, the fleet has both of its versions.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use aloft_checkpoint::Manifest;
use aloft_policy::Service;
use aloft_registry::Model;
use aloft_types::memory::{MemoryNeeds, MemoryShare};
use aloft_types::protocol::{Files, Replica};
use aloft_types::{EngineLaunch, Named, Pool};

use crate::sized_model::SizedModel;

/// It keeps its place in the fleet for as long as anyone holds it.
pub struct Version {
    /// Its place in the routing table, which it is given when it is registered.
    pub slot: usize,
    /// Differs between two versions that a worker would load differently.
    pub id: String,
    pub model: SizedModel,
    pub files: Files,
    pub draft: Option<Files>,
    /// The gateway can turn its requests into tokens. Only a managed engine can do without that.
    knows_text: bool,
    /// The shortest that any of its replicas has.
    context: AtomicUsize,
    /// Adapters come and go by reloads that leave the version loaded.
    adapter_bytes: AtomicU64,
}

impl Version {
    pub fn new(model: SizedModel, manifest: &Manifest, draft: Option<&Manifest>, knows_text: bool) -> Self {
        let Model { name, precision, kv_precision, context, kv_cache_bytes, batch, pools, engine, .. } =
            &model.settings;
        let mut essence = serde_json::json!([
            manifest.identity,
            manifest.files.source.to_string(),
            precision.name(),
            kv_precision.name(),
            context,
            kv_cache_bytes,
            model.needs.least_pages,
            batch.tokens,
            batch.sequences,
            pools,
        ]);
        if let Some((engine, needs)) = engine.as_ref().zip(model.needs.engine) {
            essence = serde_json::json!([essence, engine.settings, engine.by_pool, needs.together_bytes, knows_text]);
        }
        if draft.is_some() || model.settings.adapter_slots.is_some() {
            essence = serde_json::json!([essence, draft.map(|draft| &draft.identity), model.settings.adapter_slots]);
        }
        let id = format!("{name}@{}", &blake3::hash(essence.to_string().as_bytes()).to_hex()[..8]);
        Self {
            slot: 0,
            id,
            context: model.context().into(),
            adapter_bytes: model.settings.adapter_bytes.unwrap_or(0).into(),
            model,
            files: manifest.files.clone(),
            draft: draft.map(|draft| draft.files.clone()),
            knows_text,
        }
    }

    /// A managed engine sets its room aside as it starts.
    pub(super) fn set_adapter_bytes(&self, settings: &Model) {
        if settings.engine.is_none() {
            self.adapter_bytes.store(settings.adapter_bytes.unwrap_or(0), Relaxed);
        }
    }

    pub(super) fn needs_in(&self, pool: &Pool) -> Arc<MemoryNeeds> {
        let (needs, first) = (self.model.needs_in(pool), self.model.settings.adapter_bytes.unwrap_or(0));
        match self.adapter_bytes.load(Relaxed) {
            now if now == first => Arc::clone(needs),
            now => {
                Arc::new(MemoryNeeds { weights_bytes: needs.weights_bytes - first + now, ..MemoryNeeds::clone(needs) })
            }
        }
    }

    pub fn context(&self) -> usize {
        self.context.load(Relaxed)
    }

    /// A request may move to any replica, so the shortest context that an engine reports holds for all.
    pub(super) fn shorten_context(&self, context: usize) {
        self.context.fetch_min(context, Relaxed);
    }

    pub(super) fn replica(&self, pool: &Pool, share: MemoryShare) -> Replica {
        Replica {
            model: self.id.clone(),
            files: self.files.clone(),
            precision: self.model.settings.precision,
            kv_precision: self.model.settings.kv_precision,
            batch: share.batch.limits,
            context: self.model.context(),
            kv_pages: share.kv_pages,
            engine: self.launch(pool, share).map(Box::new),
            draft: self.draft.clone(),
            adapter_bytes: self.adapter_bytes.load(Relaxed),
        }
    }

    fn launch(&self, pool: &Pool, share: MemoryShare) -> Option<EngineLaunch> {
        let (settings, needs) = (&self.model.settings, self.model.needs_in(pool));
        Some(EngineLaunch {
            settings: settings.engine.as_ref()?.in_pool(&pool.name).clone(),
            task: self.model.description.task(),
            takes_tokens: self.knows_text,
            memory_bytes: needs.bytes(share),
            kv_bytes: share.kv_pages as u64 * needs.kv_page_bytes,
            is_kv_fixed: settings.kv_cache_bytes.is_some(),
            is_context_fixed: settings.context.is_some(),
            batch: settings.batch,
            adapter_slots: settings.adapter_slots,
        })
    }
}

pub(super) fn service(model: &Model) -> Service {
    Service {
        schedule: model.schedule.clone(),
        fallback_prices: model.fallback_prices,
        ..Service::new(&model.name, model.replication, model.slo)
    }
}
