//! The adapters whose files a worker may ask for: those of the catalog, and those that a request still has.

use std::path::PathBuf;
use std::sync::{Arc, Weak};

use aloft_types::protocol::Adapter;
use parking_lot::Mutex;

#[derive(Default)]
pub struct AdapterFiles(Mutex<Vec<Weak<Adapter>>>);

impl AdapterFiles {
    pub fn add(&self, adapter: &Arc<Adapter>) {
        let mut all = self.0.lock();
        if all.len() == all.capacity() {
            all.retain(|known| known.strong_count() > 0);
        }
        all.push(Arc::downgrade(adapter));
    }

    pub fn path_of(&self, digest: &str) -> Option<PathBuf> {
        self.0.lock().iter().rev().find_map(|adapter| adapter.upgrade()?.files.path_of(digest))
    }
}
