//! All the settings of one file.

use std::collections::BTreeMap;
use std::time::Duration;

use aloft_types::{Pool, Workload};

use crate::pools::default_pools;
use crate::{
    Adapter, Batches, Entries, Fleet, Model, Responses, ReviewPeriod, SecretUrl, Server, SharedStorage, Split, Tracing,
    Upstream,
};

#[derive(Debug, Clone, PartialEq)]
pub struct Registry {
    pub server: Server,
    pub cache: Cache,
    /// Those that workers run, in the file's order. No name or alias stands twice in these four lists.
    pub models: Vec<Model>,
    pub adapters: Vec<Adapter>,
    pub upstreams: Vec<Upstream>,
    pub splits: Vec<Split>,
    /// At least one, of which at most one is embedded.
    pub pools: Vec<Pool>,
    pub fleet: Fleet,
    /// One of them is [`Workload::DEFAULT`].
    pub workloads: Vec<Workload>,
    /// How long the ledger keeps each request's own row.
    pub retention: Duration,
    /// Whether a request is answered once it is in the journal. The default depends on the database.
    pub journal: Option<bool>,
    pub shared_storage: SharedStorage,
    /// Where notifications go.
    pub webhook: Option<SecretUrl>,
    /// By workload, for those that have their own.
    pub workload_webhooks: BTreeMap<String, SecretUrl>,
    pub review: Option<ReviewPeriod>,
    pub tracing: Option<Tracing>,
    pub responses: Responses,
    pub batches: Batches,
    pub entries: Entries,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Cache {
    pub bytes: u64,
    pub ttl: Duration,
}

impl Registry {
    /// One model, and every default.
    pub fn single(model: Model) -> Self {
        Self { models: vec![model], ..Self::default() }
    }
}

/// Every default, and no model.
impl Default for Registry {
    fn default() -> Self {
        Self {
            server: Server::default(),
            cache: Cache::default(),
            models: Vec::new(),
            adapters: Vec::new(),
            upstreams: Vec::new(),
            splits: Vec::new(),
            pools: default_pools(),
            fleet: Fleet::default(),
            workloads: vec![Workload::new(Workload::DEFAULT)],
            retention: Duration::from_secs(30 * 24 * 3600),
            journal: None,
            shared_storage: SharedStorage::default(),
            webhook: None,
            workload_webhooks: BTreeMap::new(),
            review: None,
            entries: Entries::default(),
            tracing: None,
            responses: Responses::default(),
            batches: Batches::default(),
        }
    }
}

impl Default for Cache {
    fn default() -> Self {
        Self { bytes: 256 << 20, ttl: Duration::from_secs(3600) }
    }
}
