//! Which of the gateways on a shared database is the active one.
//!
//! No two clocks are compared. The holder raises a counter, and a rival takes over once it has itself watched that
//! counter stand still. A rival that loses sight of the database starts its watch again, so an outage changes nothing.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::sql::{Row, Sql, sql};
use crate::store::Pool;
use crate::{Error, Ledger};

const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// Polls in a row that must find no renewal: 8 s.
const STALE_POLLS: u32 = 16;
/// From the sending of a renewal. It is well under the time that a rival waits.
const VALID_FOR: Duration = Duration::from_secs(5);
const STATEMENT_LIMIT: Duration = Duration::from_secs(2);

/// One contender's handle on the lease.
pub struct Lease {
    pool: Pool,
    name: String,
    url: Option<String>,
    /// The latest beat, and for how many polls it has stood still.
    watched: Option<(i64, u32)>,
}

/// What came of one poll of the lease.
pub enum Claim {
    Won(Leadership),
    /// Another has it, and has been seen to renew it.
    Held,
    Undecided,
}

/// The right to act for the deployment. The default is that of a gateway with a ledger of its own, and never ends.
#[derive(Clone, Default)]
pub struct Leadership(Option<Arc<HeldLease>>);

/// A term that this gateway has won.
struct HeldLease {
    pool: Pool,
    name: String,
    term: u64,
    /// `None` once it has ended.
    valid_until: watch::Sender<Option<Instant>>,
}

impl Ledger {
    /// `name` is this process's alone, and `url` is where commands reach it. `None` for a ledger that is not shared.
    pub fn lease(&self, name: String, url: Option<String>) -> Option<Lease> {
        Some(Lease { pool: self.store.private_line()?, name, url, watched: None })
    }

    /// Where the lease's holder said that it listens.
    pub async fn active_url(&self) -> Result<Option<String>, Error> {
        self.store.reader().await?.value(sql!("SELECT url FROM lease")).await
    }
}

impl Lease {
    /// Takes the lease if it is free or abandoned. Every call but the first waits half a second.
    pub async fn claim(&mut self) -> Result<Claim, Error> {
        let watched = self.watched.take();
        if watched.is_some() {
            sleep(POLL_INTERVAL).await;
        }
        let look = async {
            let state = |row: &mut Row| Ok((row.take::<Option<String>>()?, row.take::<u64>()?, row.take()?));
            // This lock holds up nobody, but fails on a read-only connection, over which no lease could be renewed or won.
            self.pool.session().await?.read(sql!("SELECT holder, term, beat FROM lease FOR KEY SHARE"), state).await
        };
        let (holder, term, beat) = promptly(look).await?.pop().ok_or(sqlx::Error::RowNotFound)?;
        let still = watched.filter(|(before, _)| *before == beat).map_or(0, |(_, still)| still + 1);
        // It is ours already if the answer to our last claim was lost.
        if holder.is_none_or(|holder| holder == self.name) || still >= STALE_POLLS {
            let take = "UPDATE lease SET holder = ?, url = ?, term = term + 1, beat = beat + 1 WHERE beat = ?";
            let sent = Instant::now();
            if change(&self.pool, sql!(take, &self.name, self.url.as_ref(), beat)).await? {
                let valid_until = watch::Sender::new(Some(sent + VALID_FOR));
                let held = Arc::new(HeldLease {
                    pool: self.pool.clone(),
                    name: self.name.clone(),
                    term: term + 1,
                    valid_until,
                });
                tokio::spawn(Arc::clone(&held).renew());
                return Ok(Claim::Won(Leadership(Some(held))));
            }
        }
        self.watched = Some((beat, still));
        Ok(if watched.is_some() && still == 0 { Claim::Held } else { Claim::Undecided })
    }
}

impl HeldLease {
    async fn renew(self: Arc<Self>) {
        while self.valid_until.borrow().is_some() {
            let sent = Instant::now();
            if let Ok(is_ours) =
                change(&self.pool, sql!("UPDATE lease SET beat = beat + 1 WHERE holder = ?", &self.name)).await
            {
                self.valid_until.send_modify(|until| *until = until.and(is_ours.then_some(sent + VALID_FOR)));
            }
            sleep(RENEWAL_INTERVAL).await;
        }
    }
}

impl Leadership {
    /// Counts the holders so far. `None` where there is no lease.
    pub fn term(&self) -> Option<u64> {
        self.0.as_ref().map(|held| held.term)
    }

    /// Whether no other gateway can be active now. It is not, while the database is away.
    pub fn is_valid(&self) -> bool {
        self.0.as_ref().is_none_or(|held| held.valid_until.borrow().is_some_and(|until| Instant::now() < until))
    }

    pub async fn wait_until_valid(&self) {
        if let Some(held) = &self.0 {
            let _ =
                held.valid_until.subscribe().wait_for(|until| until.is_some_and(|until| Instant::now() < until)).await;
        }
    }

    /// Completes when the lease has been lost or given up.
    pub async fn ended(&self) {
        match &self.0 {
            Some(held) => _ = held.valid_until.subscribe().wait_for(Option::is_none).await,
            None => std::future::pending().await,
        }
    }

    /// Ends it, and lets a standby take over at once.
    pub async fn give_up(&self) {
        if let Some(held) = self.0.as_ref().filter(|held| held.valid_until.send_replace(None).is_some()) {
            // If this fails, the lease runs out instead.
            let release = "UPDATE lease SET holder = NULL, url = NULL, beat = beat + 1 WHERE holder = ?";
            let _ = change(&held.pool, sql!(release, &held.name)).await;
        }
    }
}

async fn change(pool: &Pool, sql: Sql<'_>) -> Result<bool, Error> {
    promptly(async { Ok(pool.session().await?.run(sql).await? > 0) }).await
}

async fn promptly<T>(work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    timeout(STATEMENT_LIMIT, work).await.unwrap_or(Err(Error::Silent(STATEMENT_LIMIT)))
}
