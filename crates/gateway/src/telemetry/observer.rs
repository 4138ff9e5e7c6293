//! Passing on what the fleet and the ledger have to say.

use std::sync::Arc;
use std::time::Duration;

use aloft_fleet::Observer;
use aloft_ledger::Ledger;
use aloft_wire::admin::BootPhases;
use tokio::sync::watch;

use super::metrics::Metrics;
use super::notify::Notifier;

pub struct FleetObserver {
    pub metrics: Arc<Metrics>,
    pub notifier: Notifier,
}

impl Observer for FleetObserver {
    fn count_decision(&self, action: &str) {
        self.metrics.count_decision(action);
    }

    fn count_tick(&self, time: Duration) {
        self.metrics.count_tick(time);
    }

    fn count_boot(&self, pool: &str, phases: BootPhases) {
        self.metrics.count_boot(pool, phases);
    }

    fn notify(&self, text: &str) {
        self.notifier.send(text);
    }
}

pub async fn announce_ledger_failures(mut failure: watch::Receiver<Option<String>>, notifier: Notifier) {
    while failure.changed().await.is_ok() {
        let error = failure.borrow_and_update().clone();
        if let Some(error) = error {
            tracing::error!(error, "the ledger cannot be written");
            notifier.send(&format!("The ledger cannot be written, so requests are refused until it can: {error}"));
        } else {
            notifier.send("The ledger can be written again, and the rows that were waiting are in it.");
        }
    }
}

pub async fn announce_outages(ledger: Ledger, notifier: Notifier) {
    let mut outage = ledger.outage();
    while let Ok(Some(problem)) = outage.wait_for(Option::is_some).await.map(|problem| problem.clone()) {
        notifier.send(&format!(
            "The database is away. Requests are still served, and their rows wait on the gateway's disk; \
             no machine is launched until it is back. The cause: {problem}"
        ));
        if outage.wait_for(Option::is_none).await.is_ok() {
            ledger.caught_up().await;
            notifier.send("The database is back, and has the rows that were waiting.");
        }
    }
}
