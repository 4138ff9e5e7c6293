//! How a worker gets a model's files, and loads them.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use aloft_checkpoint::{Adapter, Allotment, Checkpoint, Footprint, Hub, Mirror, ModelCache};
use aloft_kernels::PackedFile;
use aloft_models::Compute;
use aloft_types::model::Model;
use aloft_types::protocol::{Files, LoadTimes, Replica};
use aloft_types::{Named, Source};
use anyhow::Result;
use bytesize::ByteSize;

/// A smaller model packs in less time than anyone would notice.
const LEAST_PACKED_BYTES: u64 = 512 << 20;

/// Where a worker's models come from.
pub struct ModelFiles {
    /// For a worker that is not in the gateway's process.
    pub mirror: Option<Mirror>,
    pub cache: ModelCache,
}

impl ModelFiles {
    pub fn locate_adapter(&self, files: &Files) -> Result<PathBuf> {
        Ok(Adapter::locate(&Files { source: self.mirrored(files)?, ..files.clone() }, &Hub::from_env())?)
    }

    pub fn locate_for_engine(&self, files: &Files) -> Result<Source> {
        Ok(Checkpoint::locate_for_engine(&self.mirrored(files)?, &Hub::from_env())?)
    }

    pub fn load(&self, replica: &Replica, compute: &Compute, times: &mut LoadTimes) -> Result<Box<dyn Model>> {
        let Replica { model, files, precision, kv_precision, batch, context, kv_pages, .. } = replica;
        let started = Instant::now();
        let (checkpoint, arrivals) = Checkpoint::open_while_arriving(files, self.mirror.as_ref(), &Hub::from_env())?;
        let footprint = Footprint::of(&checkpoint.architecture, *precision, *kv_precision, *batch);
        let memory = Allotment { footprint, batch: *batch, kv_pages: *kv_pages, context: *context };
        // A machine that has only just downloaded a model may never load it again.
        let packed = self.packed_file(replica, compute, footprint.weights, arrivals.is_empty());
        let weights = compute.load_with(&checkpoint, *precision, &memory, packed.clone())?;
        times.download += arrivals.finish()?.saturating_duration_since(started);

        let was_packed = matches!(packed.as_deref(), Some(PackedFile::Kept(_)));
        if let Some(packed) = packed {
            std::thread::spawn(move || {
                packed.keep().inspect_err(|error| tracing::warn!(%error, "cannot keep the packed weights"))
            });
        }
        tracing::info!(
            model,
            precision = precision.name(),
            kernels = compute.kernels().name(),
            weights = %ByteSize(footprint.weights),
            context,
            kv_cache_tokens = footprint.kv_layout.tokens_held(*kv_pages, *context),
            batch_tokens = batch.tokens,
            batch_sequences = batch.sequences,
            was_packed,
            "loaded",
        );
        Ok(weights)
    }

    fn mirrored(&self, files: &Files) -> Result<Source> {
        Ok(self.mirror.as_ref().map_or(Ok(files.source.clone()), |mirror| mirror.locate(files))?)
    }

    /// Another build may pack the same weights differently, so the program's own size and time are part of the name.
    fn packed_file(&self, replica: &Replica, compute: &Compute, bytes: u64, may_make: bool) -> Option<Arc<PackedFile>> {
        (compute.keeps_packed_weights() && bytes >= LEAST_PACKED_BYTES).then_some(())?;
        let program = std::env::current_exe().ok()?.metadata().ok()?;
        let build = (program.len(), program.mtime(), program.mtime_nsec());
        let key = format!("{:?}", (&replica.files, replica.precision, compute.kernels(), build));
        let (folder, has_room) = self.cache.entry(&key, bytes).ok()?;
        PackedFile::open(folder.join("weights.packed"), may_make && has_room).map(Arc::new)
    }
}
