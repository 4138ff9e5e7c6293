//! A guess at which adapters a replica has loaded. A wrong guess costs only time.

use std::collections::VecDeque;
use std::sync::Arc;

use aloft_types::protocol::Adapter;

/// The one that was wanted last comes first.
#[derive(Default)]
pub(super) struct RecentAdapters(VecDeque<Arc<Adapter>>);

impl RecentAdapters {
    pub fn has(&self, adapter: &Adapter) -> bool {
        self.0.iter().any(|own| own.id == adapter.id)
    }

    pub fn remember(&mut self, adapter: &Arc<Adapter>) {
        self.0.retain(|own| own.id != adapter.id);
        self.0.push_front(Arc::clone(adapter));
        let mut bytes = 0;
        self.0.retain(|own| {
            bytes += own.bytes;
            bytes <= adapter.budget_bytes
        });
    }
}
