//! What the fleet must do for one model.

use aloft_types::{Replication, Schedule, Slo, TokenPrices};

#[derive(Debug, Clone)]
pub struct Service {
    pub name: String,
    pub replication: Replication,
    /// Raises the least number of replicas at certain times.
    pub schedule: Schedule,
    pub slo: Slo,
    /// Those of a fallback that is paid by the token.
    pub fallback_prices: Option<TokenPrices>,
    /// New requests come to it. No machine is kept ready for any other version.
    pub is_current: bool,
}

impl Service {
    pub fn new(name: &str, replication: Replication, slo: Slo) -> Self {
        Self {
            name: name.into(),
            replication,
            schedule: Schedule::default(),
            slo,
            fallback_prices: None,
            is_current: true,
        }
    }
}
