//! Limits how many reports run at once, and for how long.

use std::time::Duration;

use crate::{Error, Ledger};

/// With the wait for a turn. SQLite's log cannot start over while a report reads it.
const TIME_LIMIT: Duration = Duration::from_secs(60);

pub async fn take<T>(ledger: &Ledger, report: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let in_turn = async {
        let _turn = ledger.report_turns.acquire().await;
        report.await
    };
    tokio::time::timeout(TIME_LIMIT, in_turn).await.map_err(|_| Error::ReportTooSlow(TIME_LIMIT))?
}
