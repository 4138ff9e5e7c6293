//! A model as workers load it. While a model is swapped, the fleet has both of its versions.

use aloft_checkpoint::Manifest;
use aloft_policy::Service;
use aloft_registry::Model;
use aloft_types::Named;
use aloft_types::memory::MemoryShare;
use aloft_types::protocol::{Files, Replica};

use crate::sizing::SizedModel;

/// It keeps its place in the fleet for as long as anyone holds it.
pub struct Version {
    /// Its place in the routing table, which it is given when it is registered.
    pub slot: usize,
    /// Differs between two versions that a worker would load differently.
    pub id: String,
    pub model: SizedModel,
    pub files: Files,
}

impl Version {
    pub fn new(model: SizedModel, manifest: &Manifest) -> Self {
        let Model { name, precision, kv_precision, context, kv_cache_bytes, batch, pools, .. } = &model.settings;
        let essence = serde_json::json!([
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
        let id = format!("{name}@{}", &blake3::hash(essence.to_string().as_bytes()).to_hex()[..8]);
        Self { slot: 0, id, model, files: manifest.files.clone() }
    }

    pub(super) fn replica(&self, share: MemoryShare) -> Replica {
        Replica {
            model: self.id.clone(),
            files: self.files.clone(),
            precision: self.model.settings.precision,
            kv_precision: self.model.settings.kv_precision,
            batch: share.batch.limits,
            context: self.model.context(),
            kv_pages: share.kv_pages,
        }
    }
}

pub(super) fn service(model: &Model) -> Service {
    Service { name: model.name.clone(), replication: model.replication, slo: model.slo }
}
