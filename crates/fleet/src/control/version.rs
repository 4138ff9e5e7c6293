//! A model as workers load it. While a model is swapped, the fleet has both of its versions.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use aloft_checkpoint::Manifest;
use aloft_policy::Service;
use aloft_registry::Model;
use aloft_types::memory::MemoryShare;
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
    /// The gateway can turn its requests into tokens. Only a managed engine can do without that.
    knows_text: bool,
    /// The shortest that any of its replicas has.
    context: AtomicUsize,
}

impl Version {
    pub fn new(model: SizedModel, manifest: &Manifest, knows_text: bool) -> Self {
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
        let id = format!("{name}@{}", &blake3::hash(essence.to_string().as_bytes()).to_hex()[..8]);
        Self { slot: 0, id, context: model.context().into(), model, files: manifest.files.clone(), knows_text }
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
        })
    }
}

pub(super) fn service(model: &Model) -> Service {
    Service { name: model.name.clone(), replication: model.replication, slo: model.slo }
}
